import { approvalList } from './approval-list.js';
import { call, hasCode } from './api.js';
import { ask } from './connection.js';
import { every, fill, h, setText } from './dom.js';
import { fileChips } from './files.js';
import { forkOf } from './fork.js';
import { duration, number } from './format.js';
import { hasScope, me, owns } from './identity.js';
import { outageList } from './outage-list.js';
import { retryControl, retryOf } from './retry.js';
import { href, runsHref } from './routes.js';
import { runFiles } from './run-files.js';
import { RunModel } from './run-model.js';
import { cancelRun, inputReader, reviewRun, watchRun } from './run-watch.js';
import { spanPanel } from './span-panel.js';
import { taskTree } from './task-tree.js';
import { cost, estimateNote, spendOf, tokens } from './usage.js';
import { confirmedButton, emptyState, linkButton, pageHeader, pill, textBlock, timeAgo } from './widgets.js';

const CLOCK_MS = 200;
const TOTAL_MS = 2000;
const CANCELLING = {
  label: 'Cancel run',
  question: 'Cancel this run?',
  consequence: 'Every task stops and its approvals are withdrawn. What tools have already done stays done.',
  no: 'Keep running',
  yes: 'Stop every task',
};

function closedToReviewer() {
  return emptyState(
    'approvals',
    'This run no longer waits for you',
    'Its approvals were settled without you, so this key can no longer read it.',
    linkButton('Go to approvals', href('approvals')),
  );
}

/** @param {import('./types.js').Run} retry */
function openRetry({ id }) {
  location.hash = href('runs', id);
}

/** @param {RunModel} model */
function totals(model) {
  const { lead } = model;
  const figures = Object.entries({
    Duration: () => duration(model.now - lead.start),
    'Tasks ended': () => (model.tasks ? `${number(model.endedTasks)} of ${number(model.tasks)}` : '–'),
    Tokens: () => tokens(lead.spend),
    Cost: () => cost(lead.spend),
  }).map(([label, read]) => ({ label, read, value: h('dd') }));
  const list = h('dl', 'totals', ...figures.map(({ label, value }) => h('div', '', h('dt', '', label), value)));
  const note = h('p', 'notice');
  return {
    element: h('div', 'run-figures', list, note),
    draw() {
      for (const { read, value } of figures) setText(value, read());
      setText(note, estimateNote(lead.spend));
    },
  };
}

/** @param {HTMLElement} page @param {import('./types.js').Visit} visit */
export async function runView(page, { path: [runId], signal }) {
  const { run } = await ask('GetRun', { runId }, signal);
  const model = new RunModel(run);
  model.lead.storedSpend = spendOf(run.usage);
  const status = h('span', { role: 'status' });
  const input = h('div', 'run-input');
  const readInput = inputReader(model, showMessage, signal);
  const cancel = confirmedButton(CANCELLING, () => cancelRun(runId));
  const retry = retryControl(model, openRetry, signal);
  const mayReview = hasScope('approve') && !hasScope('inspect');
  const isReviewer = mayReview && run.principal !== me.principal;
  const reviewNote = h('p', 'muted', 'This is the run as it stands. It is followed live once you have decided.');
  const figures = totals(model);
  const outages = outageList(() => model.openWaits, model);
  const approvals = approvalList(() => model.approvals, { atOnce: 2 });
  const files = runFiles(model, signal);
  let panel = spanPanel(model.lead, model);
  const details = h('section', { class: 'card stack panel', tabindex: 0, 'aria-label': 'Details' }, ...panel.parts);
  const tree = taskTree(
    model,
    (span) => {
      panel = spanPanel(span, model);
      fill(details, ...panel.parts);
    },
    signal,
  );

  /** @param {import('./types.js').Message} message */
  function showMessage(message) {
    const attached = fileChips(runId);
    attached.draw(message.files);
    fill(input, h('h4', '', 'Message'), !!message.content && textBlock(message.content), attached.element);
  }

  function draw() {
    if (status.textContent !== model.status.label) fill(status, pill(model.status));
    if (model.isOver || run.finishedAt) cancel.remove();
    reviewNote.hidden = !isReviewer || !model.approvals.size || model.deciders.has(me.principal);
    readInput();
    for (const part of [retry, figures, outages, approvals, tree, panel, files]) part.draw();
  }

  async function refreshTotal() {
    // The watch meets the same failure and shows it.
    const reply = await call('GetRun', { runId }, signal).catch(() => undefined);
    if (reply) model.lead.storedSpend = spendOf(reply.run.usage);
  }

  const header = pageHeader(
    h('span', 'run-title', run.agent, status),
    h(
      'span',
      'facts',
      h('code', '', run.id),
      h('span', '', 'Started ', timeAgo(run.createdAt), ' by ', h('strong', '', run.principal)),
      !!run.user && h('span', '', 'For ', h('a', { href: runsHref({ user: run.user }), dir: 'auto' }, run.user)),
      ...Object.entries(run.metadata ?? {}).map(([key, value]) => h('code', { dir: 'auto' }, `${key}=${value}`)),
      !!run.retryOf && retryOf(run.retryOf),
      !!run.forkedFrom && forkOf(run),
    ),
    !!run.sessionId && owns(run.principal) && linkButton('Open chat', href('chat', run.agent, run.sessionId)),
    (owns(run.principal) || hasScope('inspect')) && cancel,
    retry.element,
  );
  page.classList.add('wide');
  fill(
    page,
    header,
    retry.problem,
    reviewNote,
    h('div', 'card run-summary', input, figures.element),
    outages.element,
    approvals.element,
    h('div', 'run-body', tree.element, details),
    files.element,
  );
  let isClosed = false;
  const isLive = () => !model.isOver && !isClosed && !document.hidden;
  every(CLOCK_MS, () => isLive() && draw(), signal);
  every(TOTAL_MS, () => isLive() && refreshTotal(), signal);
  draw();
  try {
    await (mayReview ? reviewRun : watchRun)({ model, draw }, signal);
  } catch (error) {
    isClosed = true;
    if (!isReviewer || !hasCode(error, 'RUN_NOT_FOUND') || model.deciders.has(me.principal)) throw error;
    fill(page, closedToReviewer());
  }
}
