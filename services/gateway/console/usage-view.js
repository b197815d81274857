import { hasKey } from './api.js';
import { fill, h, setText } from './dom.js';
import { counted } from './format.js';
import { hasScope } from './identity.js';
import { href } from './routes.js';
import { usageChart } from './usage-chart.js';
import { readSeries, readSurvey } from './usage-report.js';
import { added, gapNote } from './usage-sums.js';
import { usageTable, usageTotals } from './usage-table.js';
import { estimateNote } from './usage.js';
import { emptyState, errorState, labelled, pageHeader, select } from './widgets.js';

/**
 * @import {Dimension, Visit} from './types.js'
 * @import {Series, Survey} from './usage-report.js'
 * @import {Measure} from './usage-sums.js'
 */

const DAY_MS = 86_400_000;
const SPANS = [
  ['7d', 'Last 7 days'],
  ['30d', 'Last 30 days'],
  ['month', 'This month'],
  ['90d', 'Last 90 days'],
];
const DIMENSIONS = { agent: 'Agent', model: 'Model', principal: 'Principal', user: 'User', tenant: 'Tenant' };
const MEASURES = { cost: 'Cost', tokens: 'Tokens' };

/** A span's days in UTC, the last of which is today. @param {string} span */
function daysOf(span) {
  const now = new Date();
  const length = span === 'month' ? now.getUTCDate() : parseInt(span);
  const dates = Array.from({ length }, (_, index) => new Date(now.getTime() - (length - 1 - index) * DAY_MS));
  return dates.map((date) => date.toISOString().slice(0, 'YYYY-MM-DD'.length));
}

/** @param {Survey} survey @param {Series[]} series @param {Measure} measure */
function report({ days, dimension, groups, isComplete }, series, measure) {
  const others = isComplete
    ? `Other (${counted(groups.length - series.length + 1, dimension)})`
    : `Other ${dimension}s`;
  const layers = series.map(({ name, byDay }, index) =>
    name === undefined
      ? { label: others, colour: 'other', byDay }
      : { label: name || `(no ${dimension})`, colour: String(index + 1), byDay },
  );
  const total = added(series.flatMap(({ byDay }) => byDay));
  const notes = [gapNote(total, 'cost'), gapNote(total, 'tokens'), estimateNote(total)];
  return [
    h('div', 'card stack', usageTotals(total), ...notes.map((note) => !!note && h('p', 'facts', note))),
    usageChart(`${MEASURES[measure]} by day`, days, layers, measure),
    usageTable(DIMENSIONS[dimension], layers),
  ];
}

/** @param {HTMLElement} page @param {Visit} visit */
export async function usageView(page, { query, signal }) {
  /** @param {string} name @param {string[][]} options @param {string} usual */
  function choice(name, options, usual) {
    const control = select(options, options.find(([value]) => value === query.get(name))?.[0] ?? usual);
    control.addEventListener('change', () => {
      query.set(name, control.value);
      // Not a navigation, which would take the focus from the control.
      history.replaceState(null, '', `${href('usage')}?${query}`);
      refresh();
    });
    return control;
  }

  // A credential sees only its own tenant.
  const dimensions = Object.entries(DIMENSIONS).filter(([name]) => name !== 'tenant' || !hasKey());
  const span = choice('span', SPANS, '30d');
  const by = choice('by', dimensions, 'agent');
  const show = choice('show', Object.entries(MEASURES), 'cost');
  const progress = h('p', { class: 'muted', role: 'status' });
  const results = h('div', 'stack usage-results');
  let reading = new AbortController();

  /** @param {AbortSignal} signal */
  async function read(signal) {
    const selection = { days: daysOf(span.value), dimension: /** @type {Dimension} */ (by.value) };
    // Where no cost is known, the order by cost is that by tokens.
    const survey = await readSurvey(selection, query.get('show') === 'tokens' ? 'tokens' : 'cost', signal);
    if (!survey.groups.length) return [emptyState('usage', 'No usage', 'No model was called on these days.')];
    if (query.get('show') !== show.value) show.value = survey.total.cost ? 'cost' : 'tokens';
    return report(survey, await readSeries(survey, signal), /** @type {Measure} */ (show.value));
  }

  async function refresh() {
    reading.abort();
    reading = new AbortController();
    const attempt = AbortSignal.any([signal, reading.signal]);
    results.ariaBusy = 'true';
    setText(progress, 'Loading…');
    const parts = await read(attempt).catch((error) => [h('div', { role: 'alert' }, errorState(error))]);
    if (attempt.aborted) return;
    fill(results, ...parts);
    results.ariaBusy = null;
    setText(progress, '');
  }

  const header = pageHeader(hasScope('inspect') ? 'Usage' : 'Your usage', 'What model calls have used. Days are UTC.');
  const controls = [labelled('Span', span), labelled('By', by), labelled('Show', show)];
  fill(page, header, h('div', 'usage-controls', ...controls, progress), results);
  await refresh();
}
