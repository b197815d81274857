import { approvalList } from './approval-list.js';
import { fill, h, setText } from './dom.js';
import { duration } from './format.js';
import { setIcon } from './icons.js';
import { href } from './routes.js';
import { RunModel } from './run-model.js';
import { inputReader } from './run-watch.js';
import { transcript } from './transcript.js';
import { spendInWords } from './usage.js';
import { textBlock } from './widgets.js';

/**
 * One run as a turn of a chat. It is drawn from events, which keep what handoffs and summaries drop from the messages.
 * @param {import('./types.js').Run} run @param {AbortSignal} signal @param {string} [knownInput]
 */
export function chatTurn(run, signal, knownInput) {
  const model = new RunModel(run);
  const { lead } = model;
  const bubble = h('div', 'bubble', !!knownInput && textBlock(knownInput));
  const readInput = inputReader(model, (text) => fill(bubble, textBlock(text)), signal);
  const story = transcript(lead);
  const approvals = approvalList(() => model.approvals, { atOnce: 3 });
  const [mark, progress] = [h('span', 'mark'), h('span', { role: 'status' })];
  const footer = h('footer', '', mark, progress, h('a', { href: href('runs', run.id) }, 'Open run'));

  function progressInWords() {
    if (!lead.outcome) return lead.isWriting ? 'Writing' : lead.activity;
    return [lead.outcome.label, duration(model.now - lead.start), lead.spend && spendInWords(lead.spend)].join(' · ');
  }

  function draw() {
    if (!knownInput) readInput();
    story.draw(model.changed);
    approvals.draw();
    footer.dataset.state = model.status.state;
    setIcon(mark, model.status.state);
    setText(progress, progressInWords());
  }

  draw();
  return { element: h('article', 'stack turn', bubble, story.element, approvals.element, footer), model, draw };
}
