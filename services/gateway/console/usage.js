import { number } from './format.js';

/**
 * An unknown figure is NaN, so that every sum that includes it is unknown too.
 * @typedef {{input: number, output: number, cost: number}} Spend
 */

/** @type {Spend} */
export const NOTHING = { input: 0, output: 0, cost: 0 };

/** @param {import('./types.js').Usage | undefined} usage @returns {Spend} */
export function spendOf(usage) {
  return { input: Number(usage?.inputTokens), output: Number(usage?.outputTokens), cost: Number(usage?.costUsd) };
}

/** @param {Spend} a @param {Spend} b @returns {Spend} */
export function plus(a, b, sign = 1) {
  return { input: a.input + sign * b.input, output: a.output + sign * b.output, cost: a.cost + sign * b.cost };
}

/** @param {Spend} a @param {Spend} b @returns {Spend} */
export function larger(a, b) {
  return { input: Math.max(a.input, b.input), output: Math.max(a.output, b.output), cost: Math.max(a.cost, b.cost) };
}

/** @param {number} count */
export const tokenCount = (count) => (Number.isNaN(count) ? 'unknown' : number(count));

/** @param {Spend | undefined} spend Absent until the first step reports. */
export const tokens = (spend) => (spend ? tokenCount(spend.input + spend.output) : '–');

/** @param {Spend | undefined} spend */
export function cost(spend) {
  if (!spend) return '–';
  if (Number.isNaN(spend.cost)) return 'unknown';
  if (spend.cost > 0 && spend.cost < 0.0001) return '<$0.0001';
  return `$${spend.cost.toFixed(spend.cost > 0 && spend.cost < 1 ? 4 : 2)}`;
}

/** @param {Spend} spend */
export function spendInWords(spend) {
  const tokenWords = Number.isNaN(spend.input + spend.output) ? 'tokens unknown' : `${tokens(spend)} tokens`;
  return `${tokenWords} · ${Number.isNaN(spend.cost) ? 'cost unknown' : cost(spend)}`;
}
