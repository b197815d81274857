// One pending approval, with the controls that its kind needs.

import { call } from './api.js';
import { fill, h } from './dom.js';
import { icon } from './icons.js';
import { obstacleTo, opensRun } from './identity.js';
import { indented, parseObject } from './json.js';
import { href } from './routes.js';
import { verdict } from './status.js';
import { argumentList, button, labelled, messageOf, problemLine, textBlock, timeAgo, toast } from './widgets.js';

/**
 * @import {Approval} from './types.js'
 * @import {Child} from './dom.js'
 * @typedef {{approved?: boolean, note?: string, argumentsJson?: string, answer?: string, result?: string}} Decision
 */

/** @param {Approval} approval @returns {Child[]} */
function headline({ kind, agent, toolName }) {
  const tool = h('code', '', toolName);
  if (kind === 'APPROVAL_KIND_QUESTION') return [`${agent} has a question`];
  if (kind === 'APPROVAL_KIND_CALLER') return [`${agent} needs the result of `, tool];
  if (kind === 'APPROVAL_KIND_OUTCOME_UNKNOWN') return ['The outcome of ', tool, ' is unknown'];
  return [`${agent} wants to run `, tool];
}

/** @param {Approval} approval @param {boolean} linksToRun */
function context(approval, linksToRun) {
  const { requestedBy, user, excludesRequester, subagentPath, roles, createdAt, expiresAt, runId } = approval;
  return h(
    'p',
    'facts',
    requestedBy && h('span', '', 'Requested by ', h('strong', '', requestedBy)),
    user && h('span', '', 'For ', h('bdi', '', h('strong', '', user))),
    timeAgo(createdAt),
    subagentPath &&
      h('span', '', subagentPath.length > 1 ? `Inside ${subagentPath.slice(0, -1).join(' › ')}` : 'As a sub-agent'),
    roles && h('span', '', `Needs the role ${roles.join(' or ')}`),
    excludesRequester && h('span', '', 'Needs a second person'),
    expiresAt && h('span', '', 'Expires ', timeAgo(expiresAt)),
    linksToRun && opensRun(approval) && h('a', { href: href('runs', runId) }, 'Open run'),
  );
}

/** @param {Event} event */
function ignoreOnButton(event) {
  if (!(event.target instanceof HTMLButtonElement)) return;
  event.preventDefault();
  event.stopPropagation();
}

/** @param {Approval} approval @param {boolean} linksToRun */
export function approvalCard(approval, linksToRun) {
  const { kind, question, argumentsJson = '{}', inputSchemaJson } = approval;
  const subject = question ? textBlock(question.text ?? '', 'prose question') : argumentList(argumentsJson);
  const controls = h('div', 'stack');
  const problem = problemLine();
  const card = h(
    'article',
    { class: 'card approval', tabindex: -1, 'aria-label': `Approval for ${approval.toolName}` },
    h('header', '', icon('waiting'), h('div', '', h('h3', '', ...headline(approval)), context(approval, linksToRun))),
    kind === 'APPROVAL_KIND_OUTCOME_UNKNOWN' &&
      h('p', '', 'A process died during this call. Check whether it took effect.'),
    !approval.contentHidden && subject,
    controls,
    problem,
  );

  // The second half of a double click would land on the card that has moved into a decided one's place.
  card.addEventListener('click', (event) => event.detail > 1 && ignoreOnButton(event), { capture: true });

  /** @param {Decision} decision */
  async function decide(decision) {
    if (card.ariaBusy) return;
    card.ariaBusy = 'true';
    problem.textContent = '';
    try {
      const reply = await call('DecideApproval', { approvalId: approval.id, ...decision });
      toast(`${verdict(reply.approval).label}: ${approval.toolName}`);
    } catch (error) {
      problem.textContent = messageOf(error);
      card.ariaBusy = null;
    }
  }

  /** @param {Child[]} children */
  function show(...children) {
    const hadFocus = card.contains(document.activeElement);
    problem.textContent = '';
    fill(controls, ...children);
    if (hadFocus) (controls.querySelector('textarea') ?? card).focus();
  }

  /** @param {string} label @param {HTMLTextAreaElement} input @param {string} action @param {() => void} submit @param {Child[]} others */
  function form(label, input, action, submit, ...others) {
    input.addEventListener('keydown', (event) => {
      if (event.key === 'Enter' && (event.ctrlKey || event.metaKey)) input.form?.requestSubmit();
    });
    /** @param {Event} event */
    const onsubmit = (event) => {
      event.preventDefault();
      submit();
    };
    return h(
      'form',
      { class: 'stack', onsubmit },
      labelled(label, input),
      h('div', 'actions', h('button', 'button primary', action), ...others),
    );
  }

  const textArea = (required = false) => h('textarea', { rows: 2, dir: 'auto', required });
  const back = () => button('Back', offer, 'quiet');
  const reject = () => button('Reject…', askForNote, 'danger');

  function askForNote() {
    const note = textArea();
    show(form('Note for the agent', note, 'Reject', () => decide({ approved: false, note: note.value }), back()));
  }

  function editArguments() {
    const original = indented(argumentsJson);
    const rows = Math.min(original.split('\n').length + 1, 14);
    const editor = h(
      'textarea',
      { class: 'code', rows, dir: 'ltr', spellcheck: 'false', autocapitalize: 'off' },
      original,
    );
    const submit = () => {
      const edited = indented(editor.value) === original ? undefined : editor.value;
      if (parseObject(editor.value)) decide({ approved: true, argumentsJson: edited });
      else problem.textContent = 'The arguments must be a JSON object.';
    };
    const schema = h(
      'details',
      '',
      h('summary', 'muted', 'Schema'),
      textBlock(indented(inputSchemaJson ?? ''), 'code'),
    );
    show(form('Arguments', editor, 'Approve with changes', submit, back()), schema);
  }

  /** @param {Child[]} others */
  function resultForm(...others) {
    const result = textArea();
    return form('Result', result, 'Send result', () => decide({ result: result.value }), ...others);
  }

  function offerAnswers() {
    const options = (question?.options ?? []).map((answer) => button(answer, () => decide({ answer }), 'option'));
    const answer = textArea(true);
    const takesText = question?.allowFreeText || !options.length;
    show(
      options.length > 0 && h('div', 'actions', ...options),
      takesText
        ? form('Your answer', answer, 'Answer', () => decide({ answer: answer.value }), reject())
        : h('div', 'actions', reject()),
    );
  }

  function offer() {
    const approve = () => decide({ approved: true });
    if (kind === 'APPROVAL_KIND_QUESTION') offerAnswers();
    else if (kind === 'APPROVAL_KIND_CALLER') show(resultForm(reject()));
    else if (kind === 'APPROVAL_KIND_OUTCOME_UNKNOWN') show(resultForm(button('Call again', approve), reject()));
    else
      show(
        h(
          'div',
          'actions',
          button('Approve', approve, 'primary'),
          !!inputSchemaJson && button('Edit arguments', editArguments),
          reject(),
        ),
      );
  }

  const obstacle = obstacleTo(approval);
  if (obstacle) show(h('p', 'muted', obstacle));
  else offer();
  return card;
}
