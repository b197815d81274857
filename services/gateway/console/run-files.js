import { ask } from './connection.js';
import { arrange, h, setText } from './dom.js';
import { downloadButton } from './files.js';
import { button, messageOf, problemLine } from './widgets.js';

/** @import {FileInfo} from './types.js' */

const PAGE_SIZE = 50;
// A busy run ends many calls a second.
const BETWEEN_READS_MS = 1000;

/** @param {string} title */
function group(title) {
  const list = h('div', 'card list');
  const element = h('div', { class: 'stack', role: 'group', 'aria-label': title }, h('h4', '', title), list);
  /** @param {HTMLElement[]} rows */
  function draw(rows) {
    arrange(list, rows);
    element.hidden = !rows.length;
  }
  return { element, draw };
}

/**
 * A run's own files and its workspace. A change can be on any page, so all that are shown are read again.
 * @param {import('./run-model.js').RunModel} model @param {AbortSignal} signal
 */
export function runFiles(model, signal) {
  const runId = model.run.id;
  const own = group('Messages and results');
  const workspace = group('Workspace');
  const more = button('Show more files', () => {
    pages += 1;
    refresh();
  });
  const problem = problemLine();
  const element = h(
    'section',
    { class: 'stack run-files', 'aria-label': 'Files', hidden: true },
    h('h2', '', 'Files'),
    own.element,
    workspace.element,
    more,
    problem,
  );
  /** @type {Map<string, HTMLElement>} Kept from one read to the next, and the focus with them. */
  let rows = new Map();
  let pages = 1;
  let latestRequest = 0;
  let seenChanges = -1;
  let isResting = false;

  async function read() {
    /** @type {FileInfo[]} */
    const files = [];
    let pageToken = '';
    for (let page = 0; page < pages; page += 1) {
      const reply = await ask('ListFiles', { runId, pageSize: PAGE_SIZE, pageToken }, signal);
      files.push(...(reply.files ?? []));
      pageToken = reply.nextPageToken ?? '';
      if (!pageToken) break;
    }
    return { files, hasMore: !!pageToken };
  }

  /** @param {FileInfo[]} files */
  function show(files) {
    const earlier = rows;
    rows = new Map();
    /** @param {FileInfo} file */
    function row(file) {
      const key = `${file.id} ${file.path ?? ''}`;
      const found = earlier.get(key) ?? downloadButton(file, runId, 'list-row file-row');
      rows.set(key, found);
      return found;
    }
    own.draw(files.filter(({ path }) => !path).map(row));
    workspace.draw(files.filter(({ path }) => path).map(row));
  }

  async function refresh() {
    const request = ++latestRequest;
    try {
      const { files, hasMore } = await read();
      if (request !== latestRequest) return;
      show(files);
      more.hidden = !hasMore;
      setText(problem, '');
    } catch (error) {
      setText(problem, `The files could not be listed: ${messageOf(error)}`);
    }
    element.hidden = !rows.size && !problem.textContent;
  }

  async function draw() {
    if (isResting || signal.aborted || seenChanges === model.fileChanges) return;
    seenChanges = model.fileChanges;
    isResting = true;
    await refresh();
    await new Promise((resolve) => setTimeout(resolve, BETWEEN_READS_MS));
    isResting = false;
    // Nothing else draws a run that has ended meanwhile.
    draw();
  }

  show([]);
  more.hidden = true;
  return { element, draw };
}
