import { ask } from './connection.js';
import { fill, h, svg } from './dom.js';
import { clipped } from './format.js';
import { edgePath, layOut, NODE } from './graph-layout.js';
import { hasScope } from './identity.js';
import { href, runsHref } from './routes.js';
import { emptyState, linkButton, pageHeader, textBlock } from './widgets.js';

/**
 * @import {Agent, Visit} from './types.js'
 * @import {Edge} from './graph-layout.js'
 */

const UPRIGHT_BELOW_PX = 520;

/** @param {Agent} agent */
const modelOf = ({ remote, model = '' }) => (remote ? 'remote' : model);

/** @param {Agent} agent @returns {Edge[]} */
function edgesOf({ name: from, subagents = [], handoffs = [] }) {
  return [
    ...subagents.map((to) => /** @type {Edge} */ ({ from, to, kind: 'subagent' })),
    ...handoffs.map((to) => /** @type {Edge} */ ({ from, to, kind: 'handoff' })),
  ];
}

/** @param {Edge['kind']} kind */
function arrowhead(kind) {
  const shape = {
    id: `arrow-${kind}`,
    class: kind,
    viewBox: '0 0 8 8',
    refX: 8,
    refY: 4,
    markerWidth: 6,
    markerHeight: 6,
    orient: 'auto',
  };
  return svg('marker', shape, svg('path', { d: 'M0 0 8 4 0 8z' }));
}

/** @param {Agent[]} agents @param {number} availableWidth @param {(name: string) => void} choose */
function graph(agents, availableWidth, choose) {
  const names = new Set(agents.map(({ name }) => name));
  const edges = agents.flatMap(edgesOf).filter(({ to }) => names.has(to));
  // A narrow screen gets the same layout mirrored along its diagonal, so that teams run downwards.
  const upright = availableWidth < UPRIGHT_BELOW_PX;
  /** @param {import('./graph-layout.js').Size} size */
  const oriented = ({ width, height }) => (upright ? { width: height, height: width } : { width, height });
  const { places, ...size } = layOut([...names], edges, oriented(NODE), upright ? Infinity : availableWidth);
  /** @param {string} name */
  const placeOf = (name) => /** @type {import('./graph-layout.js').Place} */ (places.get(name));
  const lines = edges.map(({ from, to, kind }) =>
    svg(
      'path',
      {
        class: `edge ${kind}`,
        d: edgePath(placeOf(from), placeOf(to), kind, oriented(NODE)),
        'marker-end': `url(#arrow-${kind})`,
      },
      svg('title', '', `${from} ${kind === 'handoff' ? 'hands off' : 'delegates'} to ${to}`),
    ),
  );
  /** @param {string} [name] */
  const highlight = (name) =>
    edges.forEach(({ from, to }, index) =>
      lines[index].classList.toggle('faded', !!name && from !== name && to !== name),
    );

  const boxes = agents.map((agent) => {
    const { name } = agent;
    const { x, y } = placeOf(name);
    const transform = upright ? `translate(${y} ${x})` : `translate(${x} ${y})`;
    const box = svg(
      'g',
      { class: 'node', role: 'button', tabindex: 0, 'aria-label': name, transform, onclick: () => choose(name) },
      svg('rect', { ...NODE, rx: 10 }),
      agent.entry && svg('circle', { cx: NODE.width - 10, cy: 10, r: 4 }, svg('title', '', 'Entry')),
      svg('text', { x: 14, y: 23 }, clipped(name, 15)),
      svg('text', { x: 14, y: 39, class: 'model' }, clipped(modelOf(agent), 20)),
    );
    for (const type of ['pointerenter', 'focus']) box.addEventListener(type, () => highlight(name));
    for (const type of ['pointerleave', 'blur']) box.addEventListener(type, () => highlight());
    box.addEventListener('keydown', (event) => {
      if (event.key !== 'Enter' && event.key !== ' ') return;
      event.preventDefault();
      choose(name);
    });
    return box;
  });
  return svg(
    'svg',
    { ...oriented(size), role: 'group', 'aria-label': 'Agents and their links' },
    arrowhead('subagent'),
    arrowhead('handoff'),
    svg('g', { transform: upright && 'matrix(0 1 1 0 0 0)' }, ...lines),
    ...boxes,
  );
}

/** @param {Agent} agent */
function agentCard(agent) {
  const { name, description, tools, subagents, handoffs, remote, entry, startable } = agent;
  const lists = Object.entries({ 'Sub-agents': subagents, Handoffs: handoffs, Tools: tools }).map(
    ([label, items]) =>
      items && h('div', '', h('h4', '', label), h('div', 'chips', ...items.map((item) => h('code', '', item)))),
  );
  return h(
    'article',
    { class: 'card stack agent', tabindex: -1, 'aria-label': name },
    h('header', '', entry && h('span', 'entry', 'Entry'), h('h2', '', name), h('p', 'muted', modelOf(agent))),
    !!description && textBlock(description),
    ...lists,
    !remote &&
      h(
        'div',
        'actions',
        startable && linkButton('Chat', href('chat', name)),
        hasScope('run', 'inspect') && linkButton('Runs', runsHref({ agent: name }), 'quiet'),
      ),
  );
}

/** @param {HTMLElement} page @param {Visit} visit */
export async function agentsView(page, { signal }) {
  const { agents = [] } = await ask('ListAgents', {}, signal);
  const legend = h(
    'p',
    'legend',
    h('span', 'entry', 'Entry'),
    h('span', 'subagent', 'Sub-agent'),
    h('span', 'handoff', 'Handoff'),
  );
  fill(page, pageHeader('Agents', 'Who delegates to whom, and who can take a conversation over.', legend));
  if (!agents.length) {
    page.append(emptyState('agents', 'No agents', 'None is configured, or this key may start none.'));
    return;
  }
  const cards = new Map(agents.map((agent) => [agent.name, agentCard(agent)]));
  const frame = h('div', 'card graph');
  page.append(frame, h('div', 'tiles', ...cards.values()));
  let drawnWidth = 0;
  function draw() {
    if (frame.clientWidth === drawnWidth) return;
    drawnWidth = frame.clientWidth;
    fill(
      frame,
      graph(agents, drawnWidth, (name) => cards.get(name)?.focus()),
    );
  }
  window.addEventListener('resize', draw, { signal });
  draw();
}
