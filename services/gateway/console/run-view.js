import { approvalList } from './approval-list.js';
import { call } from './api.js';
import { ask } from './connection.js';
import { every, fill, h, setText } from './dom.js';
import { duration, number } from './format.js';
import { href } from './routes.js';
import { RunModel } from './run-model.js';
import { cancelRun, inputReader, watchRun } from './run-watch.js';
import { spanPanel } from './span-panel.js';
import { taskTree } from './task-tree.js';
import { cost, spendOf, tokens } from './usage.js';
import { button, linkButton, pageHeader, pill, textBlock, timeAgo } from './widgets.js';

const CLOCK_MS = 200;
const TOTAL_MS = 2000;

/** @param {string} runId */
function cancelControl(runId) {
  /** @type {HTMLDialogElement} */
  const dialog = h(
    'dialog',
    { class: 'card', 'aria-label': 'Cancel this run?' },
    h('h2', '', 'Cancel this run?'),
    h('p', 'muted', 'Every task stops and its approvals are withdrawn. What tools have already done stays done.'),
    h(
      'div',
      'actions',
      button('Keep running', () => dialog.close()),
      button('Stop every task', confirm, 'danger'),
    ),
  );
  function confirm() {
    dialog.close();
    cancelRun(runId);
  }
  return h(
    'div',
    '',
    button('Cancel run', () => dialog.showModal(), 'danger'),
    dialog,
  );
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
  return {
    element: h('dl', 'totals', ...figures.map(({ label, value }) => h('div', '', h('dt', '', label), value))),
    draw: () => figures.forEach(({ read, value }) => setText(value, read())),
  };
}

/** @param {HTMLElement} page @param {import('./types.js').Visit} visit */
export async function runView(page, { path: [runId], signal }) {
  const { run } = await ask('GetRun', { runId }, signal);
  const model = new RunModel(run);
  model.lead.storedSpend = spendOf(run.usage);
  const status = h('span', { role: 'status' });
  const input = h('div', 'run-input');
  const readInput = inputReader(model, (text) => fill(input, h('h4', '', 'Message'), textBlock(text)), signal);
  const cancel = cancelControl(runId);
  const figures = totals(model);
  const approvals = approvalList(() => model.approvals, { atOnce: 2, signal });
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

  function draw() {
    if (status.textContent !== model.status.label) fill(status, pill(model.status));
    if (model.isOver || run.finishedAt) cancel.remove();
    readInput();
    for (const part of [figures, approvals, tree, panel]) part.draw();
  }

  async function refreshTotal() {
    // The watch meets the same failure and shows it.
    const reply = await call('GetRun', { runId }, signal).catch(() => undefined);
    if (reply) model.lead.storedSpend = spendOf(reply.run.usage);
  }

  const header = pageHeader(
    h('span', 'run-title', run.agent, status),
    h('span', 'facts', h('code', '', run.id), h('span', '', 'Started ', timeAgo(run.createdAt))),
    !!run.sessionId && linkButton('Open chat', href('chat', run.agent, run.sessionId)),
    cancel,
  );
  page.classList.add('wide');
  fill(
    page,
    header,
    h('div', 'card run-summary', input, figures.element),
    approvals.element,
    h('div', 'run-body', tree.element, details),
  );
  const isLive = () => !model.isOver && !document.hidden;
  every(CLOCK_MS, () => isLive() && draw(), signal);
  every(TOTAL_MS, () => isLive() && refreshTotal(), signal);
  draw();
  await watchRun({ model, draw }, signal);
}
