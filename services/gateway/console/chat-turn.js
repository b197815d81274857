import { approvalList } from './approval-list.js';
import { every, fill, h, setText } from './dom.js';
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

/** @import {Run} from './types.js' */

const CLOCK_MS = 1000;

/**
 * One run as a turn of a chat. It is drawn from events, which keep what handoffs and summaries drop from the messages.
 * @param {Run} run @param {(retry: Run) => void} retried @param {AbortSignal} signal @param {string} [knownInput]
 */
export function chatTurn(run, retried, signal, knownInput) {
  const model = new RunModel(run);
  const { lead } = model;
  const bubble = h('div', 'bubble', !!knownInput && textBlock(knownInput));
  const readInput = inputReader(model, (text) => fill(bubble, textBlock(text)), signal);
  const story = transcript(lead);
  const outages = outageList(() => model.openWaits, model);
  const approvals = approvalList(() => model.approvals, { atOnce: 3 });
  const [mark, progress] = [h('span', 'mark'), h('span', { role: 'status' })];
  const retry = retryControl(model, retried, signal);
  const footer = h('footer', '', mark, progress, h('a', { href: href('runs', run.id) }, 'Open run'), retry.element);

  function progressInWords() {
    if (!lead.outcome) return lead.isWriting ? 'Writing' : lead.activity;
    return [lead.outcome.label, duration(model.now - lead.start), lead.spend && spendInWords(lead.spend)].join(' · ');
  }

  function draw() {
    // A retry has no message of its own.
    if (!knownInput && !run.retryOf) readInput();
    story.draw(model.changed);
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
  draw();
  const opening = run.retryOf ? h('p', 'notice', retryOf(run.retryOf)) : bubble;
  const parts = [opening, story.element, outages.element, approvals.element, footer, retry.problem];
  return { element: h('article', 'stack turn', ...parts), model, draw };
}
