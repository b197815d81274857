// Shows a file by its name, and saves it. What is in a file is never shown, since it could be anybody's page.

import { readFile } from './api.js';
import { fill, h } from './dom.js';
import { byteSize } from './format.js';
import { icon } from './icons.js';
import { messageOf, toast } from './widgets.js';

/** @import {FileInfo} from './types.js' */

// The browser gives no sign of when it has read a download's address.
const KEEP_ADDRESS_MS = 60_000;

/**
 * Marks the characters that turn text around, with which a name could show another extension than it has.
 * @param {string} name
 */
export const shownName = (name) => name.replace(/[\u202a-\u202e\u2066-\u2069]/g, '\ufffd');

/** @param {FileInfo} file */
export function fileLabel({ name, path, size = 0 }) {
  return [h('bdi', 'file-name', shownName(path ?? name)), h('span', 'muted file-size', byteSize(size))];
}

/** @param {Blob} content @param {string} name */
function save(content, name) {
  // A blob's address has the console's origin, so with the file's own type it could run as one of our pages.
  const address = URL.createObjectURL(new Blob([content], { type: 'application/octet-stream' }));
  h('a', { href: address, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(address), KEEP_ADDRESS_MS);
}

/**
 * Downloads a file of a run: from its workspace if the file has a `path`, or else by its id.
 * @param {FileInfo} file @param {string} runId @param {string} style
 */
export function downloadButton(file, runId, style) {
  const { id = '', name, path } = file;
  const place = path ? ['workspace', ...path.split('/')] : ['files', id];
  const label = `Download ${shownName(path ?? name)}`;
  const element = h(
    'button',
    { type: 'button', class: style, 'aria-label': label, onclick },
    icon('download'),
    ...fileLabel(file),
  );

  async function onclick() {
    if (element.ariaBusy) return;
    element.ariaBusy = 'true';
    try {
      save(await readFile(['runs', runId, ...place]), name);
    } catch (error) {
      toast(`The file was not downloaded: ${messageOf(error)}`);
    } finally {
      element.ariaBusy = null;
    }
  }

  return element;
}

/**
 * The files of a message, a result or an answer. One that has just been sent has no id to download it by.
 * @param {string} runId
 */
export function fileChips(runId) {
  const element = h('div', 'actions chips');
  /** @type {FileInfo[] | undefined} */
  let shown;

  /** Without its path, since the workspace may have a later version there. @param {FileInfo} file */
  function chip({ id, name, size }) {
    if (id) return downloadButton({ id, name, size }, runId, 'chip');
    return h('span', 'chip', ...fileLabel({ name, size }));
  }

  /** @param {FileInfo[] | undefined} files */
  function draw(files) {
    if (files !== shown) fill(element, ...(files ?? []).map(chip));
    shown = files;
  }

  return { element, draw };
}
