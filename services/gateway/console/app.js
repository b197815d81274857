// The frame around the views: navigation, routing and signing in.

import { agentsView } from './agents-view.js';
import { authentication, hasKey } from './api.js';
import { approvalsView } from './approvals-view.js';
import { chatView } from './chat-view.js';
import { connection, isReconnecting } from './connection.js';
import { every, fill, h, setText } from './dom.js';
import { fromNow, number } from './format.js';
import { icon } from './icons.js';
import { hasScope, identify, me } from './identity.js';
import { inbox } from './inbox.js';
import { memoryView } from './memory-view.js';
import { currentRoute, href } from './routes.js';
import { runView } from './run-view.js';
import { runsView } from './runs-view.js';
import { signInView } from './sign-in-view.js';
import { usageView } from './usage-view.js';
import { button, emptyState, errorState, startLink, toasts } from './widgets.js';

/**
 * @typedef {object} Section
 * @property {import('./icons.js').IconName} name
 * @property {string} title
 * @property {import('./types.js').Scope[]} scopes A key with any of them is offered it.
 * @property {(page: HTMLElement, visit: import('./types.js').Visit) => Promise<void>} view
 */

/** @type {Section[]} */
const SECTIONS = [
  {
    name: 'runs',
    title: 'Runs',
    scopes: ['run', 'inspect'],
    view: (page, visit) => (visit.path.length ? runView : runsView)(page, visit),
  },
  { name: 'approvals', title: 'Approvals', scopes: ['run', 'approve', 'inspect'], view: approvalsView },
  { name: 'chat', title: 'Chat', scopes: ['run'], view: chatView },
  { name: 'agents', title: 'Agents', scopes: ['run', 'inspect', 'admin'], view: agentsView },
  { name: 'memory', title: 'Memory', scopes: ['run', 'inspect'], view: memoryView },
  { name: 'usage', title: 'Usage', scopes: ['run', 'inspect'], view: usageView },
];

/** @param {Section} section */
const isOffered = ({ scopes }) => hasScope(...scopes);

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
    path: [name = SECTIONS.find(isOffered)?.name ?? 'runs', ...path],
    query,
  } = currentRoute();
  const section = SECTIONS.find((candidate) => candidate.name === name);
  links.forEach((link, index) => (link.ariaCurrent = SECTIONS[index] === section ? 'page' : null));
  document.title = `${section?.title ?? 'Not found'} · Retinue`;
  const page = h('div', 'page');
  fill(main, page).focus();
  try {
    if (section) await section.view(page, { path, query, signal });
    else fill(page, emptyState('failed', 'No such page', 'Check the address.', startLink()));
  } catch (error) {
    if (!signal.aborted) fill(main, h('div', 'page', errorState(error)));
  }
}

function signOut() {
  sessionStorage.clear();
  location.reload();
}

function account() {
  const { principal, tenant, scopes, roles } = me;
  const facts = [`Tenant: ${tenant}`, `Scopes: ${scopes.join(', ') || 'none'}`];
  if (roles.length) facts.push(`Roles: ${roles.includes('*') ? 'all' : roles.join(', ')}`);
  return h(
    'section',
    { class: 'account', 'aria-label': 'Account' },
    h(
      'details',
      '',
      h('summary', '', hasKey() ? 'Signed in as ' : 'Acting as ', h('strong', '', principal)),
      ...facts.map((fact) => h('p', '', fact)),
    ),
    hasKey() && h('button', { type: 'button', onclick: signOut }, icon('key'), 'Sign out'),
  );
}

async function start() {
  signedIn = new AbortController();
  const { signal } = signedIn;
  authentication.addEventListener('refused', askForKey, { signal });
  fill(document.body, h('div', 'page'), banner);
  try {
    await identify(signal);
  } catch (error) {
    if (!signal.aborted) fill(document.body, h('main', 'page', errorState(error)));
    return;
  }

  const brand = h('div', 'brand', h('img', { src: 'logo.svg', alt: '' }), 'Retinue');
  const skip = button('Skip to the content', () => main.focus(), 'skip');
  const offered = links.filter((_, index) => isOffered(SECTIONS[index]));
  const nav = h('nav', { 'aria-label': 'Sections' }, brand, ...offered);
  fill(document.body, h('div', 'shell', skip, nav, account(), main), banner, toasts);

  window.addEventListener('hashchange', showRoute, { signal });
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
