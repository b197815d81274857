import { approvalList } from './approval-list.js';
import { fill, h } from './dom.js';
import { inbox } from './inbox.js';
import { href } from './routes.js';
import { verdict } from './status.js';
import { emptyState, errorState, pageHeader, pill } from './widgets.js';

/** @param {import('./types.js').Approval} approval */
function settledRow(approval) {
  const { runId, toolName, agent, decision } = approval;
  const facts = h('span', 'facts', h('span', '', agent), h('span', '', `by ${decision?.decidedBy}`));
  return h(
    'a',
    { class: 'list-row', href: href('runs', runId) },
    pill(verdict(approval)),
    h('code', '', toolName),
    facts,
  );
}

function placeholder() {
  if (inbox.isDenied)
    return emptyState('key', 'This key cannot see approvals', 'Sign in with a key that has the approve scope.');
  if (inbox.error) return errorState(inbox.error);
  if (!inbox.loaded || inbox.pending.size) return undefined;
  return emptyState(
    'approvals',
    'Nothing is waiting for you',
    'Gated calls and questions appear here as agents raise them.',
  );
}

/** @param {HTMLElement} page @param {import('./types.js').Visit} visit */
export async function approvalsView(page, { signal }) {
  const list = approvalList(() => inbox.pending, { atOnce: 20, linksToRun: true, signal });
  const notice = h('div');
  const history = h('section', 'stack');
  /** @type {unknown} */
  let shownSettled;

  function draw() {
    fill(notice, placeholder());
    if (shownSettled === inbox.settled || !inbox.settled.length) return;
    shownSettled = inbox.settled;
    fill(history, h('h2', '', 'Just settled'), h('div', 'card list', ...inbox.settled.map(settledRow)));
  }

  page.classList.add('narrow');
  fill(page, pageHeader('Approvals', 'Calls and questions that wait for a person.'), notice, list.element, history);
  inbox.addEventListener('change', draw, { signal });
  list.draw();
  draw();
}
