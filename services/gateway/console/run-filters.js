// What the list of runs is narrowed by. A filter is kept as the address has it: all text, and empty for any.

import { h } from './dom.js';
import { ENDINGS, RUN_STATES } from './status.js';
import { labelled, select } from './widgets.js';

/** @typedef {Record<string, string>} Filter */

/** @param {string} finishReason */
const inAddress = (finishReason) => finishReason.replace('FINISH_REASON_', '').toLowerCase();

/**
 * A field in the reader's time zone. The address has UTC, so that it means the same to whoever it is shared with.
 * @param {string} time
 */
function timeField(time) {
  const date = new Date(time);
  const local = new Date(date.getTime() - date.getTimezoneOffset() * 60_000);
  const value = Number.isNaN(local.getTime()) ? '' : local.toISOString().slice(0, 'YYYY-MM-DDThh:mm'.length);
  return h('input', { type: 'datetime-local', max: '9999-12-31T23:59', value });
}

/** @param {HTMLInputElement} field */
const timeOf = ({ value }) => (value ? new Date(value).toISOString() : '');

/** @param {string} pair */
function metadataOf(pair) {
  if (!pair) return {};
  const split = pair.indexOf('=');
  if (split < 1) throw new SyntaxError('Write the metadata as KEY=VALUE, such as plan=gold.');
  return { [pair.slice(0, split).trim()]: pair.slice(split + 1).trim() };
}

/**
 * The fields of `ListRuns`. Throws a `SyntaxError` if the metadata cannot be read.
 * @param {Filter} filter
 */
export function requestOf(filter) {
  return {
    agent: filter.agent,
    state: `RUN_STATE_${filter.state.toUpperCase() || 'UNSPECIFIED'}`,
    finishReason: `FINISH_REASON_${filter.finish.toUpperCase() || 'UNSPECIFIED'}`,
    user: filter.user,
    sessionId: filter.session,
    metadata: metadataOf(filter.metadata),
    since: filter.since || undefined,
    until: filter.until || undefined,
  };
}

/** @param {URLSearchParams} query @param {string[]} agents @param {() => void} onchange */
export function runFilters(query, agents, onchange) {
  const given = (/** @type {string} */ name) => query.get(name) ?? '';
  const search = (/** @type {string} */ name, /** @type {string} */ placeholder) =>
    h('input', { type: 'search', dir: 'auto', placeholder, value: given(name) });
  const names = new Set([...agents, given('agent')].filter(Boolean));
  const agent = select([['', 'All agents'], ...[...names].map((name) => [name, name])], given('agent'));
  const state = select(
    [['', 'All states'], ...Object.values(RUN_STATES).map(({ label }) => [label.toLowerCase(), label])],
    given('state'),
  );
  const finish = select(
    [['', 'All reasons'], ...Object.entries(ENDINGS).map(([reason, { label }]) => [inAddress(reason), label])],
    given('finish'),
  );
  const user = search('user', 'All users');
  const session = search('session', 'All sessions');
  const metadata = search('metadata', 'KEY=VALUE');
  const since = timeField(given('since'));
  const until = timeField(given('until'));
  const element = h(
    'div',
    { class: 'filters', role: 'search', onchange },
    labelled('Agent', agent),
    labelled('State', state),
    labelled('Finish reason', finish),
    labelled('User', user),
    labelled('Session', session),
    labelled('Metadata', metadata),
    labelled('Since', since),
    labelled('Until', until),
  );

  /** @returns {Filter} */
  const read = () => ({
    agent: agent.value,
    state: state.value,
    finish: finish.value,
    user: user.value,
    session: session.value.trim(),
    metadata: metadata.value.trim(),
    since: timeOf(since),
    until: timeOf(until),
  });

  return { element, read };
}
