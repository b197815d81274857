// Waits for something that is away: a provider, a tool, an extension or the store.

import { clock, duration } from './format.js';

/**
 * @import {Span} from './span.js'
 * @typedef {{kind?: string, name?: string}} Dependency
 * @typedef {object} Wait One agent's wait for one thing.
 * @property {Span} branch
 * @property {string} subject What is away, in words.
 * @property {string} reason Text from outside.
 * @property {number} since When the outage began, which may have been in an earlier wait.
 * @property {number} until When the agent gives up.
 * @property {number} from
 * @property {number} [to]
 */

/** @type {Record<string, string>} */
const KINDS = {
  WAIT_KIND_PROVIDER: 'the model',
  WAIT_KIND_TOOL: 'the tool',
  WAIT_KIND_EXTENSION: 'the extension',
  WAIT_KIND_TOOL_LIST: 'the tool list of',
  WAIT_KIND_MEMORY: 'the memory slot',
};

/** It also tells one outage from another. @param {Dependency} dependency */
export const subjectOf = ({ kind = '', name = '' }) => (KINDS[kind] ? `${KINDS[kind]} ${name}` : name);

/** @param {Wait} wait */
export const waitInWords = ({ subject, since, until }) =>
  `Waiting for ${subject} since ${clock(since)}; gives up at ${clock(until)}`;

/** @param {Wait} wait @param {number} to @param {boolean} answered */
export function endedWaitInWords({ subject, reason, from }, to, answered) {
  const outcome = answered ? 'until it answered' : 'without an answer';
  return `Waited ${duration(to - from)} for ${subject}, ${outcome}${reason && `: ${reason}`}`;
}
