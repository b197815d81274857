import { call } from './api.js';
import { ask } from './connection.js';
import { fill, h } from './dom.js';
import { hasScope, owns } from './identity.js';
import { pagedList } from './paged-list.js';
import { confirmedButton, emptyState, messageOf, pageHeader, textBlock, timeAgo, toast } from './widgets.js';

/** @import {Memory, Visit} from './types.js' */

/** @param {Memory} note */
function audience({ scope, principal, sessionId, user }) {
  if (scope === 'MEMORY_SCOPE_USER') return `For ${user}, a user of ${principal}`;
  if (scope === 'MEMORY_SCOPE_TENANT') return 'For the whole tenant';
  return scope === 'MEMORY_SCOPE_SESSION' ? `For ${principal} in session ${sessionId}` : `For ${principal}`;
}

/** @param {Memory} note @param {() => void} remove */
function noteRow(note, remove) {
  async function erase() {
    try {
      await call('DeleteMemories', { id: note.id });
    } catch (error) {
      toast(`The note was not deleted. ${messageOf(error)}`);
      return;
    }
    remove();
    document.querySelector('main')?.focus({ preventScroll: true });
    toast('The note is deleted.');
  }

  const facts = h('p', 'facts', h('code', '', note.slot), h('span', '', audience(note)), timeAgo(note.createdAt));
  const text = note.text ? textBlock(note.text) : h('p', 'muted', 'No readable text');
  const wording = {
    label: 'Delete',
    question: 'Delete this note?',
    consequence: 'Agents will no longer recall it. Conversations that quote it keep their copy.',
    no: 'Keep it',
    yes: 'Delete the note',
  };
  return h(
    'article',
    'list-row note',
    h('div', '', text, facts),
    (hasScope('admin') || owns(note.principal)) && confirmedButton(wording, erase),
  );
}

/** @param {HTMLElement} page @param {Visit} visit */
export async function memoryView(page, { signal }) {
  const list = await pagedList({
    async read(pageToken) {
      const { memories = [], nextPageToken } = await ask('ListMemories', { pageToken }, signal);
      return { items: memories, nextPageToken };
    },
    row: noteRow,
    placeholder: emptyState('memory', 'No notes', 'What agents remember in their memory slots appears here.'),
  });
  const whose = hasScope('inspect') ? 'for each principal, and for the whole tenant' : 'for you and your sessions';
  page.classList.add('narrow');
  fill(page, pageHeader('Memory', `The notes that agents keep ${whose}.`), list);
}
