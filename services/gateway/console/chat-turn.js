import { approvalList } from './approval-list.js';
import { every, fill, h, setText } from './dom.js';
import { fileChips } from './files.js';
import { forkOf } from './fork.js';
import { duration } from './format.js';
import { setIcon } from './icons.js';
import { outageList } from './outage-list.js';
import { retryControl, retryOf } from './retry.js';
import { href } from './routes.js';
import { RunModel } from './run-model.js';
import { inputReader } from './run-watch.js';
import { transcript } from './transcript.js';
import { estimateNote, spendInWords } from './usage.js';
import { textBlock } from './widgets.js';

/** @import {Message, Run} from './types.js' */

const CLOCK_MS = 1000;

/**
 * One run as a turn of a chat. It is drawn from events, which keep what handoffs and summaries drop from the messages.
 * @param {Run} run @param {(retry: Run) => void} retried @param {AbortSignal} signal
 * @param {Message} [sent] Its message, if this page has just sent it.
 */
export function chatTurn(run, retried, signal, sent) {
  const model = new RunModel(run);
  const { lead } = model;
  const bubble = h('div', 'bubble');
  const attached = fileChips(run.id);
  attached.element.classList.add('sent');
  const readInput = inputReader(model, showMessage, signal);
  const story = transcript(lead, run.id);
  const answered = fileChips(run.id);
  const outages = outageList(() => model.openWaits, model);
  const approvals = approvalList(() => model.approvals, { atOnce: 3 });
  const [mark, progress] = [h('span', 'mark'), h('span', { role: 'status' })];
  const retry = retryControl(model, retried, signal);
  const footer = h('footer', '', mark, progress, h('a', { href: href('runs', run.id) }, 'Open run'), retry.element);

  /** @param {Message} message */
  function showMessage({ content, files }) {
    fill(bubble, !!content && textBlock(content));
    attached.draw(files);
  }

  function opening() {
    if (run.retryOf) return [h('p', 'notice', retryOf(run.retryOf))];
    if (run.forkedFrom) return [h('p', 'notice', forkOf(run), ', which has the earlier turns.')];
    return [bubble, attached.element];
  }

  function progressInWords() {
    if (!lead.outcome) return lead.isWriting ? 'Writing' : lead.activity;
    return [lead.outcome.label, duration(model.now - lead.start), lead.spend && spendInWords(lead.spend)].join(' · ');
  }

  function draw() {
    // A retry has no message of its own. Only the stored message has the ids of its files.
    if (!run.retryOf && (!sent || sent.files?.length)) readInput();
    story.draw(model.changed);
    answered.draw(lead.files);
    outages.draw();
    approvals.draw();
    retry.draw();
    footer.dataset.state = model.status.state;
    setIcon(mark, model.status.state);
    setText(progress, progressInWords());
    progress.title = estimateNote(lead.spend);
  }

  // No event comes during a wait.
  if (!run.finishedAt) every(CLOCK_MS, outages.draw, signal);
  if (sent) showMessage(sent);
  draw();
  const parts = [story.element, answered.element, outages.element, approvals.element, footer, retry.problem];
  return { element: h('article', 'stack turn', ...opening(), ...parts), model, draw };
}
