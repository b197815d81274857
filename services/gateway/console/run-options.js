import { h } from './dom.js';
import { labelled } from './widgets.js';

/** @typedef {{user: string, metadata: string, requestId: string}} Typed */

/** @param {string} text One `KEY=VALUE` to a line. */
function parseMetadata(text) {
  const lines = text.split('\n').filter((line) => line.trim());
  return Object.fromEntries(
    lines.map((line) => {
      const split = line.indexOf('=');
      if (split < 1) throw new Error(`Write each line of the metadata as KEY=VALUE, unlike “${line}”.`);
      return [line.slice(0, split).trim(), line.slice(split + 1).trim()];
    }),
  );
}

/**
 * What a chat's next run is started with, beside its message. It outlasts a reload, as the draft does.
 * @param {string} sessionId
 */
export function runOptions(sessionId) {
  const storedItem = `retinue.options.${sessionId}`;
  /** @type {Partial<Typed>} */
  const stored = JSON.parse(sessionStorage.getItem(storedItem) ?? '{}');
  const user = h('input', { value: stored.user, dir: 'auto', placeholder: 'The session keeps its first' });
  const metadata = h('textarea', { rows: 1, dir: 'auto', placeholder: 'plan=gold' }, stored.metadata);
  const requestId = h('input', { value: stored.requestId, placeholder: 'Random' });
  const element = h(
    'details',
    { class: 'run-options', open: Object.values(stored).some(Boolean), oninput: store },
    h('summary', 'muted', 'Run options'),
    h('div', '', labelled('User', user), labelled('Metadata', metadata), labelled('Request id', requestId)),
  );

  function store() {
    const typed = { user: user.value, metadata: metadata.value, requestId: requestId.value };
    sessionStorage.setItem(storedItem, JSON.stringify(typed));
  }

  /** Throws if the metadata cannot be read. @param {string} usualRequestId */
  const fields = (usualRequestId) => ({
    user: user.value.trim(),
    metadata: parseMetadata(metadata.value),
    requestId: requestId.value.trim() || usualRequestId,
  });

  /** A request id stands for one message. */
  function noteSent() {
    requestId.value = '';
    store();
  }

  return { element, fields, noteSent };
}
