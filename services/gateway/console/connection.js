// Outlasts a gateway that is away.

import { call, hasCode, unreachable } from './api.js';

/** @import {Replies} from './types.js' */

// NEWER_FORMAT lasts only while the stores are being upgraded.
const OUTAGES = ['UNAVAILABLE', 'NEWER_FORMAT'];
const FIRST_WAIT_MS = 250;
const LONGEST_WAIT_MS = 4000;

/** Fires `change` when `isReconnecting` may have. */
export const connection = new EventTarget();
/** @type {Set<unknown>} */
const failing = new Set();
export const isReconnecting = () => failing.size > 0;

/** @param {unknown} attempt @param {boolean} fails */
function report(attempt, fails) {
  if (fails) failing.add(attempt);
  else failing.delete(attempt);
  connection.dispatchEvent(new Event('change'));
}

/**
 * Repeats `attempt` until it ends with anything but an outage. It calls `connected` once it has got through.
 * @template T
 * @param {(connected: () => void) => Promise<T>} attempt @param {AbortSignal} signal
 */
async function persist(attempt, signal) {
  let wait = FIRST_WAIT_MS;
  const connected = () => {
    wait = FIRST_WAIT_MS;
    report(attempt, false);
  };
  try {
    for (;;) {
      try {
        return await attempt(connected);
      } catch (error) {
        signal.throwIfAborted();
        if (!OUTAGES.some((code) => hasCode(error, code))) throw error;
      }
      // One failure is not worth a banner.
      if (wait > FIRST_WAIT_MS) report(attempt, true);
      await new Promise((resolve) => setTimeout(resolve, wait));
      wait = Math.min(wait * 2, LONGEST_WAIT_MS);
    }
  } finally {
    report(attempt, false);
  }
}

/**
 * A call that is safe to repeat, made until the gateway answers.
 * @template {keyof Replies} Rpc
 * @param {Rpc} rpc @param {object} request @param {AbortSignal} signal
 */
export const ask = (rpc, request, signal) => persist(() => call(rpc, request, signal), signal);

/**
 * @template Message
 * @typedef {object} Follower
 * @property {(signal: AbortSignal) => Promise<(take: (message: Message) => void) => Promise<void>>} open
 * @property {(message: Message) => void} take
 * @property {() => boolean} [isOver]
 */

/**
 * Keeps a stream open until `isOver`. A hidden tab lets go of it, since all tabs share six connections to a host.
 * @template Message
 * @param {Follower<Message>} follower @param {AbortSignal} signal
 */
export function follow({ open, take, isOver }, signal) {
  return persist(async (connected) => {
    if (document.hidden) {
      connected();
      await new Promise((resolve) => document.addEventListener('visibilitychange', resolve, { once: true }));
    }
    const attempt = new AbortController();
    const attemptSignal = AbortSignal.any([signal, attempt.signal]);
    document.addEventListener('visibilitychange', () => attempt.abort(), { signal: attemptSignal });
    try {
      const read = await open(attemptSignal);
      connected();
      await read(take);
      if (!isOver?.()) throw unreachable();
    } finally {
      attempt.abort();
    }
  }, signal);
}
