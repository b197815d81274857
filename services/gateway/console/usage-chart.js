// Stacked bars by day. Widths are percentages and heights are pixels, so the text keeps its size on any screen.

import { fill, h, svg } from './dom.js';
import { added, figure, isEmpty, leftOut, PER_DOLLAR } from './usage-sums.js';

/**
 * @import {Measure, Sum} from './usage-sums.js'
 * @typedef {{label: string, colour: string, byDay: Sum[]}} Layer
 */

const HEIGHT = 260;
const BASELINE = 236;
const PLOT_HEIGHT = 216;
const GAP_MARK = 16;
const MAX_STEPS = 6;
const MAX_DATES = 4;
// Of a day's width.
const BAR_WIDTH = 0.76;

const shortDate = new Intl.DateTimeFormat('en', { month: 'short', day: 'numeric', timeZone: 'UTC' });
const longDate = new Intl.DateTimeFormat('en', { weekday: 'short', month: 'short', day: 'numeric', timeZone: 'UTC' });
const compact = new Intl.NumberFormat('en', { notation: 'compact', maximumSignificantDigits: 3 });

/** A layer's name after its colour. @param {Layer} layer */
export const layerName = ({ label, colour }) =>
  h('span', { class: 'layer-name', 'data-colour': colour }, h('bdi', '', label));

/** Round values from zero to at least `highest`. @param {number} highest */
function ticksTo(highest) {
  const least = Math.max(1, highest / MAX_STEPS);
  const power = 10 ** Math.floor(Math.log10(least));
  const step = power * ([1, 2, 5].find((factor) => factor * power >= least) ?? 10);
  return Array.from({ length: Math.ceil(highest / step) + 1 }, (_, index) => index * step);
}

/** @param {string[]} days @param {number[]} ticks @param {(value: number) => number} yOf @param {Measure} measure */
function axes(days, ticks, yOf, measure) {
  const values = ticks.flatMap((tick) => {
    const y = yOf(tick);
    const text = measure === 'cost' ? `$${compact.format(tick / PER_DOLLAR)}` : compact.format(tick);
    // Without a scale, a zero would pass for the value.
    const label = ticks.length > 1 && svg('text', { class: 'value', x: -8, y }, text);
    return [svg('line', { x2: '100%', y1: y, y2: y }), label];
  });
  const stride = Math.ceil(days.length / MAX_DATES);
  const dates = days.map((day, index) => {
    const place = { x: `${((index + 0.5) * 100) / days.length}%`, y: HEIGHT - 6 };
    return (days.length - 1 - index) % stride === 0 && svg('text', place, shortDate.format(new Date(day)));
  });
  return svg('g', { class: 'axes', 'aria-hidden': 'true' }, ...values, ...dates);
}

/** @param {string} title @param {string[]} days @param {Layer[]} layers @param {Measure} measure */
export function usageChart(title, days, layers, measure) {
  const totals = days.map((_, day) => added(layers.map(({ byDay }) => byDay[day])));
  const ticks = ticksTo(Math.max(...totals.map((total) => total[measure])));
  const yOf = (/** @type {number} */ value) => BASELINE - (PLOT_HEIGHT * value) / (ticks.at(-1) || 1);
  const across = (/** @type {number} */ count) => `${(count * 100) / days.length}%`;
  const columns = days.map((_, day) => column(day));
  // The legend, with the selected day's figures. A screen reader has those from the day's label.
  const readout = h('div', { class: 'readout', 'aria-hidden': 'true' });
  let selected = 0;

  /** @param {number} day */
  function headline(day) {
    const amount = figure(totals[day], measure);
    const words = amount === 'unknown' ? `${measure} unknown` : measure === 'tokens' ? `${amount} tokens` : amount;
    return `${longDate.format(new Date(days[day]))}: ${isEmpty(totals[day]) ? 'no usage' : words}`;
  }

  /** @param {number} day */
  function column(day) {
    const used = layers.filter(({ byDay }) => !isEmpty(byDay[day]));
    const parts = used.map(({ label, byDay }) => `${label}: ${figure(byDay[day], measure)}`);
    const place = { x: across(day + (1 - BAR_WIDTH) / 2), width: across(BAR_WIDTH) };
    let stacked = 0;
    const bars = used.map(({ colour, byDay }) => {
      const bottom = yOf(stacked);
      stacked += byDay[day][measure];
      return svg('rect', { 'data-colour': colour, ...place, y: yOf(stacked), height: bottom - yOf(stacked) });
    });
    const [x, y] = [across(day + 0.5), yOf(stacked)];
    return svg(
      'g',
      {
        role: 'option',
        tabindex: -1,
        'aria-selected': 'false',
        'aria-label': [headline(day), ...parts].join('; '),
        onfocus: () => select(day),
        onpointermove: () => select(day),
      },
      svg('rect', { class: 'lane', x: across(day), width: across(1), height: BASELINE }),
      ...bars,
      leftOut(totals[day], measure) > 0 && svg('line', { class: 'gap', x1: x, x2: x, y1: y, y2: y - GAP_MARK }),
    );
  }

  /** @param {number} day */
  function select(day) {
    if (columns[day].ariaSelected === 'true') return;
    Object.assign(columns[selected], { tabIndex: -1, ariaSelected: 'false' });
    Object.assign(columns[day], { tabIndex: 0, ariaSelected: 'true' });
    selected = day;
    const entries = layers.map((layer) => {
      const sum = layer.byDay[day];
      return h('p', '', layerName(layer), h('span', 'muted', isEmpty(sum) ? '–' : figure(sum, measure)));
    });
    fill(readout, h('strong', '', headline(day)), ...entries);
  }

  /** @param {KeyboardEvent} event */
  function onkeydown(event) {
    const day = { ArrowLeft: selected - 1, ArrowRight: selected + 1, Home: 0, End: days.length - 1 }[event.key];
    if (day === undefined || event.altKey || event.metaKey) return;
    event.preventDefault();
    if (!columns[day]) return;
    // The pointer may have selected another day than the one that has the focus.
    select(day);
    columns[day].focus();
  }

  const lastUsed = totals.findLastIndex((total) => !isEmpty(total));
  select(Math.max(0, lastUsed));
  const list = { role: 'listbox', 'aria-label': title, 'aria-orientation': 'horizontal', onkeydown };
  const hasGaps = totals.some((total) => leftOut(total, measure));
  return h(
    'section',
    'card stack usage-chart',
    h('h2', '', title),
    h('div', 'plot', svg('svg', { height: HEIGHT, ...list }, axes(days, ticks, yOf, measure), ...columns)),
    readout,
    hasGaps && h('p', 'facts', `A dotted line marks a day with calls of unknown ${measure}, which its bar leaves out.`),
  );
}
