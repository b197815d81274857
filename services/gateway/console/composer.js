import { randomId } from './api.js';
import { h } from './dom.js';
import { icon } from './icons.js';
import { button, messageOf, problemLine } from './widgets.js';

/**
 * The box for a chat's next message. A draft keeps its request id across reloads, so sending it again starts no
 * second run.
 * @param {object} chat
 * @param {string} chat.agent
 * @param {string} chat.sessionId
 * @param {(input: string, requestId: string) => Promise<void>} chat.send
 * @param {() => void} chat.stop
 */
export function composer({ agent, sessionId, send, stop }) {
  const draftItem = `retinue.draft.${sessionId}`;
  /** @type {{text: string, requestId: string}} */
  let draft = JSON.parse(sessionStorage.getItem(draftItem) ?? 'null') ?? { text: '', requestId: '' };
  const input = h(
    'textarea',
    { rows: 1, dir: 'auto', 'aria-label': 'Message', placeholder: `Message ${agent}`, oninput, onkeydown },
    draft.text,
  );
  const stopButton = button('Stop', () => {
    input.focus();
    stop();
  });
  const problem = problemLine();
  const sendButton = h('button', { class: 'button primary', 'aria-label': 'Send' }, icon('send'));
  const element = h('form', { class: 'composer', onsubmit }, problem, h('div', 'card', input, stopButton, sendButton));
  stopButton.hidden = true;

  function oninput() {
    draft = { text: input.value, requestId: randomId() };
    if (draft.text) sessionStorage.setItem(draftItem, JSON.stringify(draft));
    else sessionStorage.removeItem(draftItem);
  }

  /** @param {KeyboardEvent} event */
  function onkeydown(event) {
    if (event.key === 'Enter' && !event.shiftKey && !event.isComposing) onsubmit(event);
  }

  /** @param {Event} event */
  async function onsubmit(event) {
    event.preventDefault();
    if (input.readOnly || !draft.text.trim()) return;
    input.readOnly = true;
    problem.textContent = '';
    try {
      await send(draft.text, draft.requestId);
      input.value = '';
      oninput();
    } catch (error) {
      problem.textContent = messageOf(error);
    } finally {
      input.readOnly = false;
    }
  }

  return { element, input, stopButton };
}
