// What one agent said and called, in order. Only what has changed is drawn again.

import { fill, h, setText } from './dom.js';
import { fileChips } from './files.js';
import { number } from './format.js';
import { icon, setIcon } from './icons.js';
import { indented } from './json.js';
import { argumentList, button, textBlock } from './widgets.js';

/** @import {Entry, Span, Speech} from './span.js' */

const CALLS_AT_FIRST = 8;
const MORE_CALLS = 50;

/** @param {Span} call */
export function callDetails(call) {
  const result = call.kind === 'agent' ? call.speech?.text || call.result : call.result;
  return [
    ...(call.inherited
      ? [h('p', 'muted', 'An earlier run started this task, and has its prompt.')]
      : [h('h4', '', 'Arguments'), argumentList(call.argumentsJson)]),
    !!call.decision && h('p', 'muted', call.decision),
    result !== undefined && h('h4', '', 'Result'),
    result !== undefined && textBlock(indented(result) || (call.files ? 'No text' : 'Empty'), 'prose output'),
    !!call.problem && textBlock(call.problem, 'prose problem'),
  ];
}

/** @param {Span} branch @param {string} runId */
export function transcript(branch, runId) {
  const element = h('div', 'stack transcript');
  /** @type {Map<Span | Entry, () => void>} */
  const painters = new Map();
  let drawnEntries = 0;
  let speaker = '';

  /** @param {Span | Entry} subject @param {() => void} paint */
  function keepPainted(subject, paint) {
    painters.set(subject, paint);
    paint();
  }

  /** @param {Span} call */
  function callRow(call) {
    const [mark, name, summary, activity] = [
      h('span', 'mark'),
      h('span', 'name'),
      h('bdi', 'muted'),
      h('bdi', 'activity'),
    ];
    const body = h('div', 'stack');
    const title = h('span', 'lines', h('span', 'title', name, summary), activity);
    const row = h('details', { class: 'call', ontoggle: paint }, h('summary', '', mark, title, icon('chevron')), body);
    const files = fileChips(runId);
    let shownPhase = '';
    function paint() {
      Object.assign(row.dataset, { state: call.state, kind: call.kind });
      setIcon(mark, call.kind === 'handoff' ? 'handoff' : call.state);
      setText(name, call.name);
      setText(summary, call.summary);
      setText(activity, call.activity);
      activity.classList.toggle('writing', call.isWriting);
      files.draw(call.files);
      if (!row.open || shownPhase === call.state) return;
      shownPhase = call.state;
      fill(body, ...callDetails(call));
    }
    keepPainted(call, paint);
    return h('div', 'call-row', row, files.element);
  }

  /** @param {Entry & {kind: 'calls'}} entry */
  function callGroup(entry) {
    const rows = h('div');
    let limit = CALLS_AT_FIRST;
    const more = button(
      '',
      () => {
        limit += MORE_CALLS;
        paint();
      },
      'quiet',
    );
    function paint() {
      rows.append(...entry.calls.slice(rows.childElementCount, limit).map(callRow));
      more.hidden = entry.calls.length <= limit;
      setText(more, `Show more (${number(entry.calls.length - limit)} left)`);
    }
    keepPainted(entry, paint);
    return h('div', 'calls', rows, more);
  }

  /** @param {Speech} entry */
  function speech(entry) {
    const text = h('div', { class: 'prose', dir: 'auto' });
    const isNewSpeaker = entry.kind === 'text' && entry.agent !== speaker;
    if (isNewSpeaker) speaker = entry.agent;
    const block =
      entry.kind === 'text'
        ? h('div', 'speech', isNewSpeaker && h('h4', '', entry.agent), text)
        : h('details', 'muted', h('summary', '', 'Reasoning'), text);
    keepPainted(entry, () => {
      block.hidden = !entry.text;
      setText(text, entry.text);
    });
    return block;
  }

  /** @param {Entry} entry */
  function entryElement(entry) {
    if (entry.kind === 'calls') return callGroup(entry);
    return 'agent' in entry ? speech(entry) : textBlock(entry.text, `prose ${entry.kind}`);
  }

  /** @param {Iterable<Span | Entry>} changed */
  function draw(changed) {
    for (const subject of changed) painters.get(subject)?.();
    while (drawnEntries < branch.transcript.length) element.append(entryElement(branch.transcript[drawnEntries++]));
  }

  return { element, draw };
}
