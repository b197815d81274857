import { hasCode } from './api.js';
import { ask } from './connection.js';
import { arrange, fill, h, setText } from './dom.js';
import { duration } from './format.js';
import { hasScope } from './identity.js';
import { href, runsHref } from './routes.js';
import { requestOf, runFilters } from './run-filters.js';
import { runStatus } from './status.js';
import { cost, estimateNote, spendOf, tokens } from './usage.js';
import { emptyState, linkButton, messageOf, pageHeader, pill, problemLine, timeAgo } from './widgets.js';

/** @import {Run, Visit} from './types.js' */

const PAGE_SIZE = 25;
// WatchRuns would not spare the polling: it tells nothing of a run's usage growing, its leaving the queue or its
// deletion, and lacks most of the filters. It would also hold one of the browser's six connections.
const REFRESH_MS = 2000;
const COLUMNS = ['Run', 'State', 'Started', 'Duration', 'Tokens', 'Cost'];

/** @param {Run} run */
function cells(run) {
  const spend = spendOf(run.usage);
  const agents = run.agentName && run.agentName !== run.agent ? `${run.agent} → ${run.agentName}` : run.agent;
  const starter = run.principal && h('span', 'muted', ' for ', h('bdi', '', run.user ?? run.principal));
  const end = run.finishedAt ? Date.parse(run.finishedAt) : Date.now();
  return [
    h('span', 'run-name', h('span', '', h('strong', '', agents), starter), h('code', 'muted', run.id)),
    h('span', '', pill(runStatus(run))),
    h('span', 'muted', timeAgo(run.createdAt)),
    h('span', 'figure', duration(end - Date.parse(run.createdAt))),
    ...[tokens(spend), cost(spend)].map((figure) => h('span', { class: 'figure', title: estimateNote(spend) }, figure)),
  ];
}

/** @param {HTMLElement} page @param {Visit} visit */
export async function runsView(page, { query, signal }) {
  const { agents = [] } = await ask('ListAgents', {}, signal);
  const names = agents.map(({ name }) => name);
  const filters = runFilters(query, names, onchange);
  let filter = { ...filters.read(), page: query.get('page') ?? '' };
  const problem = problemLine();
  const heading = h(
    'div',
    { class: 'list-row run-row list-heading', 'aria-hidden': 'true' },
    ...COLUMNS.map((name) => h('span', '', name)),
  );
  const list = h('div', 'card list');
  const newest = linkButton('Newest', '');
  const older = linkButton('Older', '');
  const pager = h('div', 'actions pager');
  /** @type {Map<string, {row: HTMLElement, isFinal: boolean}>} */
  let rows = new Map();
  let latestRequest = 0;

  const placeholder = () =>
    Object.values(filter).some(Boolean)
      ? emptyState('runs', 'No runs match', 'Try other filters, or fewer.')
      : emptyState(
          'runs',
          'No runs yet',
          'Runs appear here as they start, from the API or from a chat.',
          hasScope('run') && linkButton('Start a chat', href('chat'), 'primary'),
        );

  /** A filter that is refused leaves the page in place, so that it can be corrected. */
  async function read() {
    try {
      const request = { ...requestOf(filter), pageSize: PAGE_SIZE, pageToken: filter.page };
      return { ...(await ask('ListRuns', request, signal)), refusal: '' };
    } catch (error) {
      if (!(error instanceof SyntaxError) && !hasCode(error, 'INVALID_ARGUMENT')) throw error;
      return { runs: [], nextPageToken: '', refusal: messageOf(error) };
    }
  }

  async function refresh() {
    const request = ++latestRequest;
    const { runs = [], nextPageToken = '', refusal } = await read();
    if (request !== latestRequest) return;
    setText(problem, refusal);
    list.hidden = !!refusal;
    const staysEmpty = !runs.length && !rows.size && list.hasChildNodes();
    rows = new Map(
      runs.map((run) => {
        const { row, isFinal } = rows.get(run.id) ?? {
          row: h('a', { class: 'list-row run-row', href: href('runs', run.id) }),
        };
        return [run.id, { row: isFinal ? row : fill(row, ...cells(run)), isFinal: !!run.finishedAt }];
      }),
    );
    if (!staysEmpty)
      arrange(list, runs.length ? [heading, ...[...rows.values()].map(({ row }) => row)] : [placeholder()]);
    newest.href = runsHref({ ...filter, page: '' });
    older.href = runsHref({ ...filter, page: nextPageToken });
    arrange(pager, [...(filter.page ? [newest] : []), ...(nextPageToken ? [older] : [])]);
  }

  // Not a navigation, which would take the focus from the control.
  function onchange() {
    filter = { ...filters.read(), page: '' };
    history.replaceState(null, '', runsHref(filter));
    if (!rows.size) fill(list);
    // The loop below meets the same failure and shows it.
    refresh().catch(() => {});
  }

  await refresh();
  const title = hasScope('inspect') ? 'Runs' : 'Your runs';
  const header = pageHeader(title, 'Each is one user turn, with all the work that it caused.');
  fill(page, header, filters.element, problem, list, pager);
  while (!signal.aborted) {
    await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
    if (!document.hidden) await refresh();
  }
}
