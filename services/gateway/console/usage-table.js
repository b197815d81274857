import { h } from './dom.js';
import { number } from './format.js';
import { layerName } from './usage-chart.js';
import { added, figure } from './usage-sums.js';

/** @import {Sum} from './usage-sums.js' */

/** @type {Record<string, (sum: Sum) => string>} */
const FIGURES = {
  Cost: (sum) => figure(sum, 'cost'),
  Tokens: (sum) => figure(sum, 'tokens'),
  Calls: (sum) => number(sum.calls),
};

/** @param {Sum} total */
export function usageTotals(total) {
  const entries = Object.entries(FIGURES).map(([name, of]) => h('div', '', h('dt', '', name), h('dd', '', of(total))));
  return h('dl', 'totals', ...entries);
}

/** @param {string} heading What the layers are. @param {import('./usage-chart.js').Layer[]} layers */
export function usageTable(heading, layers) {
  const headings = [heading, ...Object.keys(FIGURES)].map((name) => h('th', { scope: 'col' }, name));
  const rows = layers.map((layer) => {
    const cells = Object.values(FIGURES).map((of) => h('td', '', of(added(layer.byDay))));
    return h('tr', '', h('th', { scope: 'row' }, layerName(layer)), ...cells);
  });
  return h(
    'div',
    'card list usage-table',
    h(
      'table',
      { 'aria-label': `Usage by ${heading.toLowerCase()}` },
      h('thead', 'list-heading', h('tr', '', ...headings)),
      h('tbody', '', ...rows),
    ),
  );
}
