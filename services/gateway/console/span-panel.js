import { fill, h, setText } from './dom.js';
import { duration } from './format.js';
import { parseObject } from './json.js';
import { callDetails, transcript } from './transcript.js';
import { cost, tokenCount } from './usage.js';
import { textBlock } from './widgets.js';

/**
 * Everything about the selected row of a run.
 * @param {import('./span.js').Span} span @param {import('./run-model.js').RunModel} model
 */
export function spanPanel(span, model) {
  const [title, facts, body] = [h('h2'), h('p', 'muted'), h('div', 'stack')];
  const activity = h('p', { class: 'activity', dir: 'auto' });
  const story = transcript(span);
  let shownPhase = '';

  function factLine() {
    const { spend } = span;
    const figures = spend ? [`Tokens in ${tokenCount(spend.input)}`, `out ${tokenCount(spend.output)}`, `cost ${cost(spend)}`] : [];
    return [span.model, duration((span.end ?? model.now) - span.start), figures.join(', ')].filter(Boolean).join(' · ');
  }

  function brief() {
    if (!span.begun && span.parent) return callDetails(span);
    const prompt = parseObject(span.argumentsJson)?.prompt;
    if (span.remote || (span.parent && typeof prompt !== 'string')) return callDetails(span);
    return typeof prompt === 'string' ? [h('h4', '', 'Prompt'), textBlock(prompt, 'prose output')] : [];
  }

  function draw() {
    setText(title, span.name);
    setText(facts, factLine());
    setText(activity, span.outcome || (span.speech && !span.openCalls.size) ? '' : span.activity);
    story.draw(model.changed);
    const phase = `${span.state} ${span.result !== undefined}`;
    if (phase !== shownPhase) fill(body, ...brief());
    shownPhase = phase;
  }

  draw();
  return { parts: [h('header', '', title, facts), body, story.element, activity], draw };
}
