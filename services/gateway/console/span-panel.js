import { fill, h, setText } from './dom.js';
import { fileChips } from './files.js';
import { duration } from './format.js';
import { parseObject } from './json.js';
import { outageList } from './outage-list.js';
import { callDetails, transcript } from './transcript.js';
import { cost, tokenCount } from './usage.js';
import { textBlock } from './widgets.js';

/**
 * Everything about the selected row of a run.
 * @param {import('./span.js').Span} span @param {import('./run-model.js').RunModel} model
 */
export function spanPanel(span, model) {
  const [title, facts, usage, body] = [h('h2'), h('p', 'muted'), h('p', 'muted'), h('div', 'stack')];
  const activity = h('p', { class: 'activity', dir: 'auto' });
  const story = transcript(span, model.run.id);
  const files = fileChips(model.run.id);
  const outages = outageList(waits, model);
  let shownPhase = '';

  function waits() {
    if (span.kind === 'agent') return span.openWaits.values();
    return span.outage ? [span.outage] : [];
  }

  function brief() {
    if (!span.parent) return [];
    const prompt = parseObject(span.argumentsJson)?.prompt;
    const hasOwnStory = span.begun && !span.remote && typeof prompt === 'string';
    return hasOwnStory ? [h('h4', '', 'Prompt'), textBlock(prompt, 'prose output')] : callDetails(span);
  }

  function draw() {
    const { spend } = span;
    setText(title, span.name);
    setText(facts, [span.model, duration((span.end ?? model.now) - span.start)].filter(Boolean).join(' · '));
    const counts = spend && `${tokenCount(spend.input, spend)} in, ${tokenCount(spend.output, spend)} out`;
    setText(usage, spend ? `Tokens ${counts} · Cost ${cost(spend)}` : '');
    const isSaidAbove = span.isWriting || (span.outage && !span.ownApprovals && !span.awaitsPerson);
    setText(activity, span.outcome || isSaidAbove ? '' : span.activity);
    outages.draw();
    story.draw(model.changed);
    files.draw(span.files);
    const phase = `${span.state} ${span.result !== undefined}`;
    if (phase !== shownPhase) fill(body, ...brief());
    shownPhase = phase;
  }

  draw();
  const header = h('header', '', title, facts, usage);
  return { parts: [header, outages.element, body, story.element, files.element, activity], draw };
}
