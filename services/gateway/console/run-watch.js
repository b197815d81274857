import { call, open } from './api.js';
import { ask, follow } from './connection.js';
import { oncePerFrame } from './dom.js';
import { me } from './identity.js';
import { inbox } from './inbox.js';
import { messageOf, toast } from './widgets.js';

/**
 * @import {RunModel} from './run-model.js'
 * @import {Message, Run, RunEvent} from './types.js'
 * @typedef {{model: RunModel, draw: () => void}} Display
 * @typedef {Required<import('./connection.js').Follower<{event: RunEvent}>>} RunFollower
 */

const REVIEW_REFRESH_MS = 5000;

/** @param {Display} display @returns {RunFollower} */
function followerOf({ model, draw }) {
  const redraw = oncePerFrame(() => {
    draw();
    model.changed.clear();
  });
  return {
    open: (signal) => open('WatchRun', { runId: model.run.id, afterEvent: model.lastEvent }, signal),
    take({ event }) {
      model.take(event);
      redraw();
    },
    isOver: () => model.isOver,
  };
}

/**
 * Feeds a display until its run is over, and draws at most once a frame.
 * @param {Display} display @param {AbortSignal} signal
 */
export const watchRun = (display, signal) => follow(followerOf(display), signal);

/**
 * Resolves when one of a run's approvals has left the inbox, or else after a while.
 * @param {RunModel} model @param {AbortSignal} signal @returns {Promise<void>}
 */
function timeToLookAgain(model, signal) {
  return new Promise((resolve) => {
    const timer = setTimeout(end, REVIEW_REFRESH_MS);
    inbox.addEventListener('change', check, { signal });
    function check() {
      if ([...model.approvals.keys()].some((id) => !inbox.pending.has(id))) end();
    }
    function end() {
      clearTimeout(timer);
      inbox.removeEventListener('change', check);
      resolve();
    }
  });
}

/**
 * `watchRun` for a reviewer, whose stream ends after the events so far until they have decided an approval.
 * @param {Display} display @param {AbortSignal} signal
 */
export async function reviewRun(display, signal) {
  const { model } = display;
  const follower = { ...followerOf(display), isOver: () => model.isOver || !model.deciders.has(me.principal) };
  while (!model.isOver && !signal.aborted) {
    // Begun first, so that a decision during the read is not missed.
    const due = timeToLookAgain(model, signal);
    await follow(follower, signal);
    await due;
  }
}

/**
 * Starts a run and watches it in one call. A watch that began after the start could miss the first words.
 * @param {{agent: string, requestId: string}} request @param {(run: Run) => Display} started @param {AbortSignal} signal
 */
export function streamRun(request, started, signal) {
  /** @type {RunFollower | undefined} */
  let follower;
  return follow(
    {
      open: (attempt) => follower?.open(attempt) ?? open('StreamRun', request, attempt),
      take(message) {
        const { runId, time = '' } = message.event;
        follower ??= followerOf(
          started({ id: runId, agent: request.agent, state: 'RUN_STATE_RUNNING', createdAt: time }),
        );
        follower.take(message);
      },
      isOver: () => !!follower?.isOver(),
    },
    signal,
  );
}

/**
 * Gives a function that reads the user's message once the lead has begun. Until then, the conversation's last
 * message is an earlier run's.
 * @param {RunModel} model @param {(message: Message) => void} show @param {AbortSignal} signal
 */
export function inputReader(model, show, signal) {
  let asked = false;
  return async () => {
    if (asked || !model.lead.begun) return;
    asked = true;
    // The watch meets the same failure and shows it.
    const reply = await ask('GetRun', { runId: model.run.id, includeMessages: true }, signal).catch(() => undefined);
    const message = reply?.run.messages?.findLast(({ role }) => role === 'ROLE_USER');
    if (message?.content || message?.files) show(message);
  };
}

/** @param {string} runId */
export function cancelRun(runId) {
  return call('CancelRun', { runId }).catch((error) => toast(`The run was not cancelled. ${messageOf(error)}`));
}
