// Reads usage by day for the largest few of a dimension, in a bounded number of requests.

import { ask } from './connection.js';
import { added, remainder, sumOf, ZERO } from './usage-sums.js';

/**
 * @import {Dimension} from './types.js'
 * @import {Measure, Sum} from './usage-sums.js'
 * @typedef {{days: string[], dimension: Dimension}} Selection
 * @typedef {Selection & {groups: {name: string, sum: Sum}[], total: Sum, isComplete: boolean}} Survey
 * @typedef {{name?: string, byDay: Sum[]}} Series The one without a name is all the others.
 */

// As many as there are colours.
const TOP = 5;
const PAGE_SIZE = 1000;

/** @param {string[]} days @param {string[]} groupBy */
const requestFor = (days, ...groupBy) => ({
  firstDay: days[0],
  lastDay: days.at(-1),
  groupBy: groupBy.map((name) => `USAGE_DIMENSION_${name.toUpperCase()}`),
});

/**
 * What the agents, users or the like that used most have used in all, the largest first.
 * @param {Selection} selection @param {Measure} measure @param {AbortSignal} signal @returns {Promise<Survey>}
 */
export async function readSurvey({ days, dimension }, measure, signal) {
  const request = { ...requestFor(days, dimension), order: `USAGE_ORDER_${measure.toUpperCase()}`, pageSize: PAGE_SIZE };
  const { rows = [], total, nextPageToken } = await ask('GetUsage', request, signal);
  const groups = rows.map((row) => ({ name: row[dimension] ?? '', sum: sumOf(row.totals) }));
  return { days, dimension, groups, total: sumOf(total), isComplete: !nextPageToken };
}

/** @param {Selection} selection @param {string | undefined} name Absent for all. @param {AbortSignal} signal */
async function readDays({ days, dimension }, name, signal) {
  const isAll = name === undefined;
  // An empty name filters nothing, but it sorts first, so its days are all on the first page too.
  const request = isAll ? requestFor(days, 'day') : { ...requestFor(days, dimension, 'day'), [dimension]: name };
  const { rows = [] } = await ask('GetUsage', { ...request, pageSize: days.length }, signal);
  const own = rows.filter((row) => isAll || (row[dimension] ?? '') === name);
  const sums = new Map(own.map(({ day, totals }) => [day, sumOf(totals)]));
  return days.map((day) => sums.get(day) ?? ZERO);
}

/**
 * The largest groups, and then the others. Those are the rest of each day's total, so they include any that the survey
 * did not reach.
 * @param {Survey} survey @param {AbortSignal} signal @returns {Promise<Series[]>}
 */
export async function readSeries(survey, signal) {
  const largest = survey.groups.slice(0, TOP);
  const hasOthers = survey.groups.length > TOP;
  const [top, all] = await Promise.all([
    Promise.all(largest.map(async ({ name }) => ({ name, byDay: await readDays(survey, name, signal) }))),
    hasOthers && readDays(survey, undefined, signal),
  ]);
  if (!all) return top;
  return [...top, { byDay: all.map((whole, day) => remainder(whole, added(top.map(({ byDay }) => byDay[day])))) }];
}
