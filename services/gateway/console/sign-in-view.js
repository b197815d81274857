import { hasKey, isKnownKey, keepKey } from './api.js';
import { fill, h } from './dom.js';
import { labelled, messageOf, problemLine } from './widgets.js';

/** @param {HTMLElement} page @param {() => void} signedIn */
export function signInView(page, signedIn) {
  const input = h('input', { type: 'password', required: true, autocomplete: 'off' });
  const problem = problemLine();
  if (hasKey()) problem.textContent = 'The gateway no longer accepts your key.';

  /** @param {Event} event */
  async function onsubmit(event) {
    event.preventDefault();
    const key = input.value.trim();
    try {
      if (!(await isKnownKey(key))) throw new Error('The gateway does not accept this key.');
      keepKey(key);
      if (input.isConnected) signedIn();
    } catch (error) {
      problem.textContent = messageOf(error);
      input.select();
    }
  }

  const form = h(
    'form',
    { class: 'card', onsubmit },
    h('img', { src: 'logo.svg', alt: '' }),
    h('h1', '', 'Sign in to Retinue'),
    h('p', 'muted', 'The key stays in this tab until you close it.'),
    labelled('API key or token', input),
    problem,
    h('button', 'button primary', 'Sign in'),
  );
  fill(page, h('main', 'sign-in', form));
  input.focus();
}
