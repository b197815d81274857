import { counted, dollars, number } from './format.js';

/**
 * An unknown figure is NaN, so that every sum that includes it is unknown too.
 * @typedef {{input: number, output: number, cost: number, estimatedCalls: number}} Spend
 */

/** @type {Spend} */
export const NOTHING = { input: 0, output: 0, cost: 0, estimatedCalls: 0 };

/** @param {import('./types.js').Usage | undefined} usage @returns {Spend} */
export function spendOf(usage) {
  return {
    input: Number(usage?.inputTokens),
    output: Number(usage?.outputTokens),
    cost: Number(usage?.costUsd),
    estimatedCalls: usage?.estimatedCalls ?? 0,
  };
}

/** @param {Spend} a @param {Spend} b @param {(a: number, b: number) => number} merge @returns {Spend} */
function combine(a, b, merge) {
  return {
    input: merge(a.input, b.input),
    output: merge(a.output, b.output),
    cost: merge(a.cost, b.cost),
    estimatedCalls: merge(a.estimatedCalls, b.estimatedCalls),
  };
}

/** @param {Spend} a @param {Spend} b */
export const plus = (a, b, sign = 1) => combine(a, b, (x, y) => x + sign * y);

/** @param {Spend} a @param {Spend} b */
export const larger = (a, b) => combine(a, b, Math.max);

/** @param {string} figure @param {Spend} spend */
const marked = (figure, spend) => (spend.estimatedCalls ? `≈${figure}` : figure);

/** What the mark on the figures means; empty if they have none. @param {{estimatedCalls: number} | undefined} spend */
export function estimateNote(spend) {
  if (!spend?.estimatedCalls) return '';
  return `≈ Includes an estimate for ${counted(spend.estimatedCalls, 'model call')} that did not finish`;
}

/** @param {number} count @param {Spend} spend What it is a part of. */
export const tokenCount = (count, spend) => (Number.isNaN(count) ? 'unknown' : marked(number(count), spend));

/** @param {Spend | undefined} spend Absent until the first step reports. */
export const tokens = (spend) => (spend ? tokenCount(spend.input + spend.output, spend) : '–');

/** @param {Spend | undefined} spend */
export function cost(spend) {
  if (!spend) return '–';
  if (Number.isNaN(spend.cost)) return 'unknown';
  return marked(dollars(spend.cost), spend);
}

/** @param {Spend} spend */
export function spendInWords(spend) {
  const tokenWords = Number.isNaN(spend.input + spend.output) ? 'tokens unknown' : `${tokens(spend)} tokens`;
  return `${tokenWords} · ${Number.isNaN(spend.cost) ? 'cost unknown' : cost(spend)}`;
}
