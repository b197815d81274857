// Sums of many model calls. Unlike a run's figures, they keep what is known, and count the calls that they leave out.

import { counted, dollars, number } from './format.js';

/**
 * @typedef {'cost' | 'tokens'} Measure
 * @typedef {typeof ZERO} Sum
 */

// A cost is kept in whole billionths of a dollar, so that subtracting leaves no dust.
export const PER_DOLLAR = 1e9;
export const ZERO = { cost: 0, tokens: 0, calls: 0, estimatedCalls: 0, withoutCost: 0, withoutTokens: 0 };
const FIELDS = /** @type {(keyof Sum)[]} */ (Object.keys(ZERO));

/** @param {import('./types.js').UsageTotals} [totals] @returns {Sum} */
export function sumOf(totals = {}) {
  const estimatedCalls = Number(totals.estimatedCalls ?? 0);
  return {
    cost: Math.round((totals.costUsd ?? 0) * PER_DOLLAR),
    tokens: Number(totals.inputTokens ?? 0) + Number(totals.outputTokens ?? 0),
    calls: Number(totals.modelCalls ?? 0) + estimatedCalls,
    estimatedCalls,
    withoutCost: Number(totals.callsWithoutCost ?? 0),
    withoutTokens: Number(totals.callsWithoutTokens ?? 0),
  };
}

/** @param {Sum[]} sums */
export function added(sums) {
  const total = { ...ZERO };
  for (const sum of sums) for (const field of FIELDS) total[field] += sum[field];
  return total;
}

/**
 * Never below zero, though a part that was read later than the whole may have outgrown it.
 * @param {Sum} whole @param {Sum} part
 */
export function remainder(whole, part) {
  const rest = { ...ZERO };
  for (const field of FIELDS) rest[field] = Math.max(0, whole[field] - part[field]);
  return rest;
}

/** @param {Sum} sum */
export const isEmpty = (sum) => FIELDS.every((field) => !sum[field]);

/** How many calls a figure leaves out. @param {Sum} sum @param {Measure} measure */
export const leftOut = (sum, measure) => (measure === 'cost' ? sum.withoutCost : sum.withoutTokens);

/** @param {Sum} sum @param {Measure} measure */
export function figure(sum, measure) {
  const text = measure === 'cost' ? dollars(sum.cost / PER_DOLLAR) : number(sum.tokens);
  if (!leftOut(sum, measure)) return sum.estimatedCalls ? `≈${text}` : text;
  // Neither "at least nothing" nor "at least less than" says anything.
  return !sum[measure] || text.startsWith('<') ? 'unknown' : `≥${text}`;
}

/** What a figure leaves out; empty if nothing. @param {Sum} sum @param {Measure} measure */
export function gapNote(sum, measure) {
  if (!leftOut(sum, measure)) return '';
  const calls = `${number(leftOut(sum, measure))} of ${counted(sum.calls, 'model call')}`;
  const gap =
    measure === 'cost'
      ? `The cost of ${calls} is unknown, for lack of a price or of tokens.`
      : `No tokens were reported for ${calls}.`;
  return sum[measure] ? `${gap} A figure with ≥ is a lower bound.` : gap;
}
