import { ask } from './connection.js';
import { h, setText } from './dom.js';
import { hasScope, owns } from './identity.js';
import { href } from './routes.js';
import { button, messageOf, problemLine } from './widgets.js';

/** @import {Run} from './types.js' */

const RETRYABLE = ['FINISH_REASON_ERROR', 'FINISH_REASON_ABORTED', 'FINISH_REASON_BUDGET_EXCEEDED'];

/** @param {Run} run */
const mayRetry = ({ finishReason = '', principal }) =>
  RETRYABLE.includes(finishReason) && (owns(principal) || (hasScope('admin') && hasScope('inspect')));

/**
 * A button that shows once the user may retry the run, and a line for a refusal.
 * @param {{run: Run}} model @param {(retry: Run) => void} started @param {AbortSignal} signal
 */
export function retryControl(model, started, signal) {
  const element = button('Retry', retry, 'retry');
  const problem = problemLine();
  element.title = 'Goes on from the last stored step, as a new run with a new budget';

  async function retry() {
    if (element.ariaDisabled) return;
    // Not `disabled`, which would drop the focus.
    element.ariaDisabled = 'true';
    setText(problem, '');
    try {
      // A run has one retry, so the call is safe to repeat.
      started((await ask('RetryRun', { runId: model.run.id }, signal)).run);
    } catch (error) {
      setText(problem, `The run was not retried: ${messageOf(error)}`);
    } finally {
      element.ariaDisabled = null;
    }
  }

  function draw() {
    element.hidden = !mayRetry(model.run);
  }

  return { element, problem, draw };
}

/** @param {string} runId */
export function retryOf(runId) {
  return h('span', '', 'Retry of ', h('a', { href: href('runs', runId) }, h('code', '', runId)));
}
