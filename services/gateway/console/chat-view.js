import { randomId } from './api.js';
import { chatTurn } from './chat-turn.js';
import { composer } from './composer.js';
import { ask } from './connection.js';
import { fill, h } from './dom.js';
import { hasScope, me } from './identity.js';
import { href } from './routes.js';
import { runOptions } from './run-options.js';
import { cancelRun, streamRun, watchRun } from './run-watch.js';
import { button, emptyState, errorState, linkButton, pageHeader, timeAgo } from './widgets.js';

/**
 * @import {Agent, Message, NewFile, Run, Visit} from './types.js'
 * @typedef {ReturnType<typeof chatTurn>} Turn
 */

const TURNS_AT_ONCE = 10;
const RECENT_CHATS = 8;
const NEAR_END_PX = 80;

/** @param {HTMLElement} page @param {Agent[]} agents @param {AbortSignal} signal */
async function choosePartner(page, agents, signal) {
  const { runs = [] } = await ask('ListRuns', { principal: me.principal }, signal);
  const latest = runs.filter(
    (run, index) => run.sessionId && runs.findIndex(({ sessionId }) => sessionId === run.sessionId) === index,
  );
  const recent = latest
    .slice(0, RECENT_CHATS)
    .map(({ agent, sessionId = '', createdAt }) =>
      h(
        'a',
        { class: 'list-row', href: href('chat', agent, sessionId) },
        h('strong', '', agent),
        h('code', 'muted', sessionId),
        h('span', 'facts', timeAgo(createdAt)),
      ),
    );
  const partners = agents
    .filter(({ startable }) => startable)
    .map(({ name, description, model }) =>
      h(
        'a',
        { class: 'card partner', href: href('chat', name) },
        h('strong', '', name),
        h('span', { class: 'muted', dir: 'auto' }, description ?? model),
      ),
    );
  page.classList.add('narrow');
  fill(
    page,
    pageHeader('Chat', 'Choose an agent to talk to.'),
    partners.length
      ? h('div', 'tiles', ...partners)
      : emptyState('agents', 'No agents', 'There is none that this key may start.'),
    recent.length > 0 && h('section', 'stack', h('h2', '', 'Recent conversations'), h('div', 'card list', ...recent)),
  );
}

/**
 * Follows the conversation's end as it grows, unless the user has scrolled away from it.
 * @param {HTMLElement} scroller @param {HTMLElement} content @param {AbortSignal} signal
 */
function stickToEnd(scroller, content, signal) {
  let sticks = true;
  let lastTop = 0;
  scroller.addEventListener('scroll', () => {
    const { scrollHeight, scrollTop, clientHeight } = scroller;
    sticks = scrollHeight - scrollTop - clientHeight < NEAR_END_PX || (sticks && scrollTop >= lastTop);
    lastTop = scrollTop;
  });
  const observer = new ResizeObserver(() => {
    if (sticks) scroller.scrollTop = scroller.scrollHeight;
  });
  observer.observe(content);
  observer.observe(scroller);
  signal.addEventListener('abort', () => observer.disconnect());
}

/** @param {HTMLElement} page @param {Agent} agent @param {string} sessionId @param {AbortSignal} signal */
async function converse(page, { name, description, startable }, sessionId, signal) {
  const turns = h('div', 'turns');
  const earlier = button('Show earlier turns', () => loadEarlier().catch(showFailure), 'quiet');
  const welcome = emptyState(
    'chat',
    `Talk to ${name}`,
    description ?? 'Its replies, tool calls and approvals appear here.',
  );
  const content = h('div', 'chat-column', earlier, turns);
  const scroller = h('div', 'chat-scroller', content);
  const options = runOptions(sessionId);
  const box = composer({ agent: name, sessionId, send, stop: () => cancelRun([...unfinished][0]) });
  const shownRuns = new Set();
  /** @type {Set<string>} */
  const unfinished = new Set();
  /** @type {Promise<unknown>} */
  let lastWatch = Promise.resolve();
  let pageToken = '';

  /** @param {unknown} error */
  function showFailure(error) {
    if (!signal.aborted) fill(page, errorState(error));
  }

  /** @param {string} runId @param {Promise<void>} watch */
  function trackUnfinished(runId, watch) {
    unfinished.add(runId);
    box.stopButton.hidden = false;
    lastWatch = watch.catch(showFailure).then(() => {
      unfinished.delete(runId);
      box.stopButton.hidden = !unfinished.size;
    });
  }

  /**
   * A session works on one run at a time, so its unfinished runs take turns at one connection.
   * @param {Turn} turn
   */
  function watch(turn) {
    const { id, finishedAt } = turn.model.run;
    if (finishedAt) watchRun(turn, signal).catch(showFailure);
    else
      trackUnfinished(
        id,
        lastWatch.then(() => watchRun(turn, signal)),
      );
  }

  async function loadEarlier() {
    earlier.hidden = true;
    const { runs = [], nextPageToken = '' } = await ask(
      'ListRuns',
      // Another principal may have a session of the same id, which the inspect scope would list too.
      { sessionId, principal: me.principal, pageSize: TURNS_AT_ONCE, pageToken },
      signal,
    );
    const loaded = runs.reverse().map((run) => chatTurn(run, addRetry, signal));
    turns.prepend(...loaded.map(({ element }) => element));
    for (const run of runs) shownRuns.add(run.id);
    loaded.forEach(watch);
    pageToken = nextPageToken;
    earlier.hidden = !pageToken;
  }

  /** @param {Run} run @param {Message} [sent] */
  function addTurn(run, sent) {
    const turn = chatTurn(run, addRetry, signal, sent);
    welcome.remove();
    // A draft that is sent again after a reload gives a run that is already there.
    if (!shownRuns.has(run.id)) turns.append(turn.element);
    shownRuns.add(run.id);
    scroller.scrollTop = scroller.scrollHeight;
    return turn;
  }

  /** @param {Run} run */
  function addRetry(run) {
    if (!shownRuns.has(run.id)) watch(addTurn(run));
    box.input.focus();
  }

  /** @param {string} input @param {NewFile[]} attached @param {string} requestId @returns {Promise<void>} */
  async function send(input, attached, requestId) {
    const files = attached.map(({ name, data }) => ({ name, data }));
    const request = { agent: name, input, files, sessionId, ifBusy: 'BUSY_POLICY_QUEUE', ...options.fields(requestId) };
    await start(request, { content: input, files: attached.map(({ name, size }) => ({ name, size })) });
    options.noteSent();
  }

  /** @param {{agent: string, requestId: string}} request @param {Message} sent @returns {Promise<void>} */
  async function start(request, sent) {
    if (unfinished.size) return watch(addTurn((await ask('StartRun', request, signal)).run, sent));
    return new Promise((resolve, reject) => {
      const stream = streamRun(
        request,
        (run) => {
          trackUnfinished(run.id, stream);
          resolve();
          return addTurn(run, sent);
        },
        signal,
      );
      stream.catch(reject);
    });
  }

  await loadEarlier();
  if (!shownRuns.size && startable) content.append(welcome);
  page.classList.add('chat');
  const header = pageHeader(name, h('code', '', sessionId), startable && linkButton('New chat', href('chat', name)));
  const foot = startable ? box.element : h('p', 'muted', `This key may not start ${name}, so the chat is read-only.`);
  fill(page, h('div', 'chat-column', header), scroller, h('div', 'chat-column', foot, startable && options.element));
  stickToEnd(scroller, content, signal);
  box.input.focus();
}

/** @param {HTMLElement} page @param {Visit} visit */
export async function chatView(page, { path: [name, knownSession], signal }) {
  if (!hasScope('run')) {
    fill(page, emptyState('key', 'This key cannot chat', 'That takes the run scope.'));
    return;
  }
  const { agents = [] } = await ask('ListAgents', {}, signal);
  if (!name) return choosePartner(page, agents, signal);
  const agent = agents.find((candidate) => candidate.name === name);
  if (!agent?.startable && !knownSession) {
    fill(
      page,
      emptyState(
        'agents',
        'No such agent to talk to',
        'It was removed, or this key may not start it.',
        linkButton('Choose another', href('chat')),
      ),
    );
    return;
  }
  const sessionId = knownSession ?? `chat-${randomId()}`;
  history.replaceState(null, '', href('chat', name, sessionId));
  await converse(page, agent ?? { name }, sessionId, signal);
}
