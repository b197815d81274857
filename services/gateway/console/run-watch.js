import { call } from './api.js';
import { ask, follow } from './connection.js';
import { oncePerFrame } from './dom.js';
import { messageOf, toast } from './widgets.js';

/** @import {RunModel} from './run-model.js' */

/**
 * Feeds a model until its run is over, and draws at most once a frame.
 * @param {RunModel} model @param {() => void} draw @param {AbortSignal} signal
 */
export function watchRun(model, draw, signal) {
  const redraw = oncePerFrame(() => {
    draw();
    model.changed.clear();
  });
  draw();
  return follow('WatchRun', {
    request: () => ({ runId: model.run.id, afterEvent: model.lastEvent }),
    take({ event }) {
      model.take(event);
      redraw();
    },
    isOver: () => model.isOver,
  }, signal);
}

/**
 * Gives a function that reads the user's message once the lead has begun. No event carries it, and until then the
 * conversation's last message is an earlier run's.
 * @param {RunModel} model @param {(input: string) => void} show @param {AbortSignal} signal
 */
export function inputReader(model, show, signal) {
  let asked = false;
  return async () => {
    if (asked || !model.lead.begun) return;
    asked = true;
    // The watch meets the same failure and shows it.
    const reply = await ask('GetRun', { runId: model.run.id, includeMessages: true }, signal).catch(() => undefined);
    const input = reply?.run.messages?.findLast(({ role }) => role === 'ROLE_USER')?.content;
    if (input) show(input);
  };
}

/** @param {string} runId */
export function cancelRun(runId) {
  return call('CancelRun', { runId }).catch((error) => toast(`The run was not cancelled. ${messageOf(error)}`));
}
