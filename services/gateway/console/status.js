// States and outcomes in the console's words.

/**
 * @typedef {'queued' | 'running' | 'waiting' | 'done' | 'failed' | 'cancelled'} State
 * @typedef {{state: State, label: string}} Status
 */

/** @type {Record<string, Status>} */
export const RUN_STATES = {
  RUN_STATE_QUEUED: { state: 'queued', label: 'Queued' },
  RUN_STATE_RUNNING: { state: 'running', label: 'Running' },
  RUN_STATE_PAUSED: { state: 'waiting', label: 'Paused' },
  RUN_STATE_DONE: { state: 'done', label: 'Done' },
};

/** @type {Record<string, Status>} */
export const ENDINGS = {
  FINISH_REASON_STOP: { state: 'done', label: 'Done' },
  FINISH_REASON_LENGTH: { state: 'done', label: 'Cut short' },
  FINISH_REASON_ERROR: { state: 'failed', label: 'Failed' },
  FINISH_REASON_ABORTED: { state: 'cancelled', label: 'Cancelled' },
  FINISH_REASON_CONTENT_FILTER: { state: 'failed', label: 'Filtered' },
  FINISH_REASON_MAX_STEPS: { state: 'failed', label: 'Out of steps' },
  FINISH_REASON_BUDGET_EXCEEDED: { state: 'failed', label: 'Over budget' },
  FINISH_REASON_GUARDRAIL: { state: 'failed', label: 'Blocked' },
  FINISH_REASON_OUTPUT_INVALID: { state: 'failed', label: 'Invalid output' },
};

/** @type {Record<string, Status>} */
const VERDICTS = {
  APPROVAL_STATE_APPROVED: { state: 'done', label: 'Approved' },
  APPROVAL_STATE_REJECTED: { state: 'failed', label: 'Rejected' },
  APPROVAL_STATE_EXPIRED: { state: 'cancelled', label: 'Expired' },
};

/** @param {string | undefined} finishReason @returns {Status} */
export const ending = (finishReason) => ENDINGS[finishReason ?? ''] ?? ENDINGS.FINISH_REASON_ERROR;

/** @param {import('./types.js').Run} run */
export function runStatus(run) {
  return run.state === 'RUN_STATE_DONE'
    ? ending(run.finishReason)
    : (RUN_STATES[run.state] ?? RUN_STATES.RUN_STATE_RUNNING);
}

/** @param {import('./types.js').Approval} approval */
export const isPending = (approval) => approval.state === 'APPROVAL_STATE_PENDING';

/** @param {import('./types.js').Approval} approval */
export const takesAnswer = ({ kind }) => kind === 'APPROVAL_KIND_QUESTION' || kind === 'APPROVAL_KIND_CALLER';

/** @param {import('./types.js').Approval} settled @returns {Status} */
export function verdict(settled) {
  const { state } = settled;
  if (takesAnswer(settled) && state === 'APPROVAL_STATE_APPROVED') return { state: 'done', label: 'Answered' };
  return VERDICTS[state] ?? { state: 'cancelled', label: 'Withdrawn' };
}
