import { approvalList } from './approval-list.js';
import { ask } from './connection.js';
import { fill, h } from './dom.js';
import { hasScope, opensRun } from './identity.js';
import { inbox } from './inbox.js';
import { pagedList } from './paged-list.js';
import { href } from './routes.js';
import { isPending, verdict } from './status.js';
import { emptyState, errorState, linkButton, pageHeader, pill, timeAgo } from './widgets.js';

/** @import {Approval, Visit} from './types.js' */

/** @param {Approval} approval */
function settledRow(approval) {
  const { runId, toolName, agent, requestedBy, user, decision, contentErased, createdAt } = approval;
  const facts = h(
    'span',
    'facts',
    h('span', '', agent),
    requestedBy && h('span', '', `Requested by ${requestedBy}`),
    user && h('span', '', 'For ', h('bdi', '', user)),
    decision?.decidedBy && h('span', '', `Settled by ${decision.decidedBy}`),
    timeAgo(decision?.decidedAt ?? createdAt),
    contentErased && h('em', '', 'Its content was deleted with its run'),
  );
  const cells = [h('div', '', h('code', '', toolName), facts), pill(verdict(approval))];
  return opensRun(approval)
    ? h('a', { class: 'list-row settled', href: href('runs', runId) }, ...cells)
    : h('div', 'list-row settled', ...cells);
}

/** @param {HTMLElement} page @param {AbortSignal} signal */
async function historyView(page, signal) {
  const list = await pagedList({
    async read(pageToken) {
      const request = { includeSettled: true, newestFirst: true, pageToken };
      const { approvals = [], nextPageToken } = await ask('ListApprovals', request, signal);
      return { items: approvals.filter((approval) => !isPending(approval)), nextPageToken };
    },
    row: settledRow,
    placeholder: emptyState('approvals', 'Nothing has been settled', 'Decisions are kept here, even of deleted runs.'),
  });
  const back = linkButton('Pending', href('approvals'));
  fill(page, pageHeader('Settled approvals', 'Who decided what, newest run first.', back), list);
}

function placeholder() {
  if (inbox.isDenied)
    return emptyState('key', 'This key cannot see approvals', 'That takes the run, approve or inspect scope.');
  if (inbox.error) return errorState(inbox.error);
  if (!inbox.loaded || inbox.pending.size) return undefined;
  return emptyState(
    'approvals',
    'Nothing is waiting for you',
    'Gated calls and questions appear here as agents raise them.',
  );
}

/** @param {HTMLElement} page @param {Visit} visit */
export async function approvalsView(page, { path, signal }) {
  page.classList.add('narrow');
  if (path[0] === 'settled') return historyView(page, signal);
  const list = approvalList(() => inbox.pending, { atOnce: 20, linksToRun: true });
  const notice = h('div');
  const history = h('section', 'stack');
  /** @type {unknown} */
  let shownSettled;

  function draw() {
    list.draw();
    fill(notice, placeholder());
    if (shownSettled === inbox.settled || !inbox.settled.length) return;
    shownSettled = inbox.settled;
    fill(history, h('h2', '', 'Just settled'), h('div', 'card list', ...inbox.settled.map(settledRow)));
  }

  const subtitle = hasScope('approve', 'inspect')
    ? 'Calls and questions that wait for a person.'
    : 'Calls and questions of your runs that wait for a person.';
  const header = pageHeader('Approvals', subtitle, linkButton('History', href('approvals', 'settled')));
  fill(page, header, notice, list.element, history);
  inbox.addEventListener('change', draw, { signal });
  draw();
}
