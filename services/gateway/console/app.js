// The frame around the views: navigation, routing and signing in.

import { agentsView } from './agents-view.js';
import { authentication, hasKey } from './api.js';
import { approvalsView } from './approvals-view.js';
import { chatView } from './chat-view.js';
import { connection, isReconnecting } from './connection.js';
import { every, fill, h, setText } from './dom.js';
import { fromNow, number } from './format.js';
import { icon } from './icons.js';
import { inbox } from './inbox.js';
import { currentRoute, href } from './routes.js';
import { runView } from './run-view.js';
import { runsView } from './runs-view.js';
import { signInView } from './sign-in-view.js';
import { button, emptyState, errorState, linkButton, toasts } from './widgets.js';

/** @typedef {(page: HTMLElement, visit: import('./types.js').Visit) => Promise<void>} View */

/** @type {{name: import('./icons.js').IconName, title: string, view: View}[]} */
const SECTIONS = [
  { name: 'runs', title: 'Runs', view: (page, visit) => (visit.path.length ? runView : runsView)(page, visit) },
  { name: 'approvals', title: 'Approvals', view: approvalsView },
  { name: 'chat', title: 'Chat', view: chatView },
  { name: 'agents', title: 'Agents', view: agentsView },
];

const main = h('main', { tabindex: -1 });
const banner = h('p', { class: 'banner', role: 'status' });
const badge = h('span', 'badge');
const links = SECTIONS.map(({ name, title }) =>
  h('a', { href: href(name) }, icon(name), title, name === 'approvals' && badge),
);
let signedIn = new AbortController();
let visit = new AbortController();

async function showRoute() {
  visit.abort();
  visit = new AbortController();
  const signal = AbortSignal.any([visit.signal, signedIn.signal]);
  const {
    path: [name = 'runs', ...path],
    query,
  } = currentRoute();
  const section = SECTIONS.find((candidate) => candidate.name === name);
  links.forEach((link, index) => (link.ariaCurrent = SECTIONS[index] === section ? 'page' : null));
  document.title = `${section?.title ?? 'Not found'} · Retinue`;
  const page = h('div', 'page');
  fill(main, page).focus();
  try {
    if (section) await section.view(page, { path, query, signal });
    else fill(page, emptyState('failed', 'No such page', 'Check the address.', linkButton('All runs', href('runs'))));
  } catch (error) {
    if (!signal.aborted) fill(main, h('div', 'page', errorState(error)));
  }
}

function signOut() {
  sessionStorage.clear();
  location.reload();
}

function start() {
  signedIn = new AbortController();
  const { signal } = signedIn;
  const brand = h('div', 'brand', h('img', { src: 'logo.svg', alt: '' }), 'Retinue');
  const leave = hasKey() && h('button', { type: 'button', onclick: signOut }, icon('key'), 'Sign out');
  const skip = button('Skip to the content', () => main.focus(), 'skip');
  fill(
    document.body,
    h('div', 'shell', skip, h('nav', { 'aria-label': 'Sections' }, brand, ...links, leave), main),
    banner,
    toasts,
  );

  window.addEventListener('hashchange', showRoute, { signal });
  authentication.addEventListener('refused', askForKey, { signal });
  inbox.addEventListener('change', () => setText(badge, inbox.pending.size ? number(inbox.pending.size) : ''), {
    signal,
  });
  every(
    20_000,
    () => document.querySelectorAll('time').forEach((time) => setText(time, fromNow(time.dateTime))),
    signal,
  );
  inbox.watch(signal);
  showRoute();
}

function askForKey() {
  signedIn.abort();
  document.title = 'Sign in · Retinue';
  signInView(document.body, start);
}

connection.addEventListener('change', () =>
  setText(banner, isReconnecting() ? 'The gateway is out of reach. Reconnecting…' : ''),
);
start();
