// Small pieces that several views share.

import { hasCode } from './api.js';
import { fill, h } from './dom.js';
import { fromNow } from './format.js';
import { icon } from './icons.js';
import { members } from './json.js';
import { href } from './routes.js';

/** @import {Child} from './dom.js' */

const LONG_TEXT = 20_000;
const TOAST_MS = 4000;

/** @param {string} label @param {(event: Event) => unknown} onclick */
export const button = (label, onclick, style = '') =>
  h('button', { type: 'button', class: `button ${style}`, onclick }, label);

/** @param {string} label @param {string} target */
export const linkButton = (label, target, style = '') => h('a', { class: `button ${style}`, href: target }, label);

export const startLink = () => linkButton('Go to the start page', href());

/**
 * A button for what cannot be undone, which asks first.
 * @param {{label: string, question: string, consequence: string, no: string, yes: string}} wording
 * @param {() => unknown} act
 */
export function confirmedButton({ label, question, consequence, no, yes }, act) {
  /** @type {HTMLDialogElement} */
  const dialog = h(
    'dialog',
    { class: 'card', 'aria-label': question },
    h('h2', '', question),
    h('p', 'muted', consequence),
    h(
      'div',
      'actions',
      button(no, () => dialog.close()),
      button(yes, confirm, 'danger'),
    ),
  );
  function confirm() {
    dialog.close();
    act();
  }
  return h(
    'div',
    '',
    button(label, () => dialog.showModal(), 'danger'),
    dialog,
  );
}

/** @param {string} label @param {HTMLElement} control */
export const labelled = (label, control) => h('label', 'field', h('span', '', label), control);

/** @param {string[][]} options Values with their labels. @param {string} chosen */
export function select(options, chosen) {
  return h('select', '', ...options.map(([value, label]) => new Option(label, value, false, value === chosen)));
}

/** @param {Child} title @param {Child} subtitle @param {Child[]} actions */
export function pageHeader(title, subtitle, ...actions) {
  return h(
    'header',
    'page-header',
    h('div', '', h('h1', '', title), h('p', 'muted', subtitle)),
    h('div', 'actions', ...actions),
  );
}

/** @param {import('./status.js').Status} status */
export const pill = ({ state, label }) => h('span', { class: 'pill', 'data-state': state }, icon(state), label);

/** @param {import('./icons.js').IconName} picture @param {string} title @param {string} text @param {Child} [action] */
export function emptyState(picture, title, text, action) {
  return h('div', 'empty', icon(picture), h('h2', '', title), h('p', 'muted', text), action);
}

/** @param {unknown} error */
export const messageOf = (error) => (error instanceof Error ? error.message : String(error));

export const problemLine = () => h('p', { class: 'problem', role: 'alert' });

/** @param {unknown} error */
export function errorState(error) {
  if (hasCode(error, 'PERMISSION_DENIED')) {
    return emptyState('key', 'This key cannot open this page', messageOf(error), startLink());
  }
  if (hasCode(error, 'RUN_NOT_FOUND')) {
    return emptyState('runs', 'No such run', 'It was deleted, or this key may not read it.', startLink());
  }
  return emptyState(
    'failed',
    'This page could not be shown',
    messageOf(error),
    button('Try again', () => location.reload()),
  );
}

/** @param {string} time */
export function timeAgo(time) {
  return h('time', { datetime: time, title: new Date(time).toLocaleString() }, fromNow(time));
}

/**
 * Text from outside. Megabytes of it would stall the layout, so the rest waits for a click.
 * @param {string} text
 */
export function textBlock(text, style = 'prose') {
  const block = h('div', { class: style, dir: style === 'code' ? 'ltr' : 'auto' }, text.slice(0, LONG_TEXT));
  if (text.length > LONG_TEXT)
    block.append(
      '… ',
      button('Show all', () => fill(block, text), 'quiet'),
    );
  return block;
}

/** @param {string} json */
export function argumentList(json) {
  const found = members(json || '{}');
  if (!found) return textBlock(json, 'code');
  if (!found.length) return h('p', 'muted', 'No arguments');
  const list = h('dl', 'arguments');
  for (const { name, value, isText } of found) {
    list.append(h('dt', { dir: 'auto' }, name), h('dd', '', textBlock(value, isText ? 'prose' : 'code')));
  }
  return list;
}

export const toasts = h('div', { class: 'toasts', role: 'status' });

/** @param {string} text */
export function toast(text) {
  const note = h('p', '', text);
  fill(toasts, note);
  setTimeout(() => note.remove(), TOAST_MS);
}
