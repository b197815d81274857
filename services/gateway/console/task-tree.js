// A run's spans as a tree beside their timeline. Only the rows on screen exist.

import { arrange, h, oncePerFrame, setText } from './dom.js';
import { duration } from './format.js';
import { icon, setIcon } from './icons.js';
import { cost, tokens } from './usage.js';

/**
 * @import {RunModel} from './run-model.js'
 * @import {Span} from './span.js'
 */

const ROW_HEIGHT = 54;
const SPARE_ROWS = 4;
const PAGE_ROWS = 10;
let rowsMade = 0;

/** @param {Span} span @param {RunModel} model @param {(span: Span) => void} select */
function treeRow(span, model, select) {
  const fold = h('span', { class: 'fold', onclick: () => span.setExpanded(!span.expanded) }, icon('chevron'));
  const [mark, name, description, tokenFigure, costFigure, bar, held] = [
    'mark',
    'name',
    'muted',
    '',
    '',
    'bar',
    'bar held',
  ].map((style) => h('span', style));
  const activity = h('div', { class: 'activity', dir: 'auto' });
  const track = h('div', 'track', bar, held);
  /** @type {HTMLElement[]} */
  const gaps = [];
  description.dir = 'auto';
  const element = h(
    'div',
    {
      class: 'tree-row',
      role: 'treeitem',
      id: `row-${++rowsMade}`,
      'aria-level': span.depth + 1,
      onclick: () => select(span),
    },
    h('div', 'label', fold, mark, h('div', 'lines', h('div', 'title', name, description), activity)),
    h('div', 'spend', tokenFigure, costFigure),
    track,
  );
  element.style.setProperty('--depth', String(Math.min(span.depth, 8)));

  /** @param {HTMLElement} piece @param {number} from @param {number} to */
  function place(piece, from, to) {
    const whole = Math.max(model.now - model.lead.start, 1);
    piece.style.left = `${(100 * (from - model.lead.start)) / whole}%`;
    piece.style.width = `${(100 * (to - from)) / whole}%`;
  }

  /** @param {boolean} selected */
  function draw(selected) {
    Object.assign(element.dataset, { state: span.state, kind: span.kind });
    element.ariaSelected = String(selected);
    element.ariaExpanded = span.children.length ? String(span.expanded) : null;
    element.ariaPosInSet = String(span.position + 1);
    element.ariaSetSize = String(span.parent?.children.length ?? 1);
    setIcon(mark, span.kind === 'handoff' ? 'handoff' : span.state);
    setText(name, span.name);
    setText(description, span.summary);
    setText(activity, span.activity);
    activity.classList.toggle('writing', span.isWriting);
    setText(tokenFigure, span.kind === 'agent' ? tokens(span.spend) : '');
    setText(costFigure, span.kind === 'agent' && span.spend ? cost(span.spend) : '');
    place(bar, span.start, span.end ?? model.now);
    track.title = duration((span.end ?? model.now) - span.start);
    held.hidden = !span.held;
    if (span.held) place(held, span.held.from, span.held.to ?? model.now);
    span.waits.forEach(({ subject, from, to = model.now }, index) => {
      gaps[index] ??= track.appendChild(h('span', 'bar away'));
      gaps[index].title = `Waited ${duration(to - from)} for ${subject}`;
      place(gaps[index], from, to);
    });
  }

  return { element, draw };
}

/** @param {RunModel} model @param {(span: Span) => void} onSelect @param {AbortSignal} signal */
export function taskTree(model, onSelect, signal) {
  const { lead } = model;
  let selected = lead;
  /** @type {Map<Span, ReturnType<typeof treeRow>>} */
  let rows = new Map();
  const redraw = oncePerFrame(draw);
  const canvas = h('div', { role: 'none' });
  const tree = h(
    'div',
    { class: 'tree', role: 'tree', tabindex: 0, 'aria-label': 'Tasks', onscroll: redraw, onkeydown },
    canvas,
  );
  const [middle, end] = [h('span'), h('span')];
  const heading = h(
    'div',
    'tree-row list-heading',
    h('span', '', 'Task'),
    h('span', 'spend', 'Tokens, cost'),
    h('div', 'axis', h('span', '', '0'), middle, end),
  );
  tree.style.setProperty('--row-height', `${ROW_HEIGHT}px`);
  window.addEventListener('resize', redraw, { signal });

  /** @param {Span} span */
  function select(span) {
    selected = span;
    draw();
    const top = span.rowNumber * ROW_HEIGHT;
    tree.scrollTop = Math.min(top, Math.max(tree.scrollTop, top + ROW_HEIGHT - tree.clientHeight));
    onSelect(span);
  }

  /** @param {KeyboardEvent} event */
  function onkeydown(event) {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    /** @type {Record<string, number>} */
    const moves = {
      ArrowDown: 1,
      ArrowUp: -1,
      PageDown: PAGE_ROWS,
      PageUp: -PAGE_ROWS,
      Home: -Infinity,
      End: Infinity,
    };
    const isOpen = selected.expanded && selected.children.length > 0;
    let next = selected;
    if (event.key in moves)
      next = lead.rowAt(Math.max(0, Math.min(selected.rowNumber + moves[event.key], lead.size - 1)));
    else if (event.key === 'ArrowRight' && isOpen) next = selected.children[0];
    else if (event.key === 'ArrowLeft' && !isOpen) next = selected.parent ?? selected;
    else if (event.key === 'ArrowRight' || event.key === 'ArrowLeft') selected.setExpanded(!isOpen);
    else return;
    event.preventDefault();
    select(next);
  }

  function draw() {
    canvas.style.height = `${lead.size * ROW_HEIGHT}px`;
    const first = Math.max(0, Math.floor(tree.scrollTop / ROW_HEIGHT) - SPARE_ROWS);
    const last = Math.min(lead.size, Math.ceil((tree.scrollTop + tree.clientHeight) / ROW_HEIGHT) + SPARE_ROWS);
    const shown = new Map();
    for (let number = first; number < last; number += 1) {
      const span = lead.rowAt(number);
      const row = rows.get(span) ?? treeRow(span, model, select);
      row.draw(span === selected);
      shown.set(span, row);
    }
    rows = shown;
    canvas.style.paddingTop = `${first * ROW_HEIGHT}px`;
    arrange(
      canvas,
      [...rows.values()].map(({ element }) => element),
    );
    tree.setAttribute('aria-activedescendant', rows.get(selected)?.element.id ?? '');
    setText(middle, duration((model.now - lead.start) / 2));
    setText(end, duration(model.now - lead.start));
  }

  return { element: h('section', 'card list', heading, tree), draw };
}
