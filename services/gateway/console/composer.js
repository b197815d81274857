import { randomId } from './api.js';
import { attachments, encoded } from './attachments.js';
import { h } from './dom.js';
import { icon } from './icons.js';
import { button, messageOf, problemLine } from './widgets.js';

/**
 * The box for a chat's next message. A draft keeps its request id across reloads, so sending it again starts no
 * second run. Its files do not outlast a reload.
 * @param {object} chat
 * @param {string} chat.agent
 * @param {string} chat.sessionId
 * @param {(input: string, files: import('./types.js').NewFile[], requestId: string) => Promise<void>} chat.send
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
  const attached = attachments((refusal) => {
    problem.textContent = refusal;
    // With other files it is another message, which needs a request id of its own.
    oninput();
    input.focus();
  });
  const box = h('div', 'card', attached.picker, input, stopButton, sendButton);
  const element = h('form', { class: 'composer', onsubmit }, problem, attached.chips, box);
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
    if (input.readOnly || !(draft.text.trim() || attached.files().length)) return;
    input.readOnly = true;
    attached.lock(true);
    problem.textContent = '';
    try {
      await send(draft.text, await Promise.all(attached.files().map(encoded)), draft.requestId);
      attached.clear();
      input.value = '';
      oninput();
    } catch (error) {
      problem.textContent = `The message was not sent: ${messageOf(error)}`;
    } finally {
      input.readOnly = false;
      attached.lock(false);
    }
  }

  return { element, input, stopButton };
}
