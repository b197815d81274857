// The files that go with a chat's next message.

import { fill, h } from './dom.js';
import { fileLabel, shownName } from './files.js';
import { icon } from './icons.js';

/** @import {NewFile} from './types.js' */

// The gateway's limits, checked here so that nobody waits for an upload that it would refuse.
const MAX_FILES = 20;
const MAX_MIB = 32;
const MAX_BYTES = MAX_MIB * 2 ** 20;

/** Why a file cannot join the others; empty if it can. @param {File} file @param {File[]} others */
function obstacleTo(file, others) {
  if (!file.size) return 'a file may not be empty';
  if (file.size > MAX_BYTES) return `a file may have ${MAX_MIB} MiB at most`;
  if (others.length >= MAX_FILES) return `a message may have ${MAX_FILES} files at most`;
  const total = others.reduce((sum, { size }) => sum + size, file.size);
  return total > MAX_BYTES ? `a message’s files may have ${MAX_MIB} MiB together` : '';
}

/**
 * Leaves out the media type, so that the bytes decide it. The browser's is only a guess from the name.
 * @param {File} file @returns {Promise<NewFile>}
 */
export function encoded(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => {
      const address = String(reader.result);
      resolve({ name: file.name, size: file.size, data: address.slice(address.lastIndexOf(',') + 1) });
    };
    reader.onerror = () =>
      reject(new Error(`“${shownName(file.name)}” has changed or cannot be read. Remove it, and attach it again.`));
    reader.readAsDataURL(file);
  });
}

/** @param {(problem: string) => void} changed Told why any chosen file was left out. */
export function attachments(changed) {
  /** @type {File[]} */
  let files = [];
  const input = h('input', { type: 'file', multiple: true, 'aria-label': 'Attach files', onchange });
  const picker = h('label', { class: 'button quiet attach', title: 'Attach files' }, icon('attach'), input);
  const chips = h('div', 'actions chips');

  function onchange() {
    /** @type {Map<string, string[]>} The names that were left out, by reason. */
    const refused = new Map();
    for (const file of input.files ?? []) {
      const obstacle = obstacleTo(file, files);
      if (obstacle) refused.set(obstacle, [...(refused.get(obstacle) ?? []), file.name]);
      else files.push(file);
    }
    // Otherwise choosing the same file again would be no change.
    input.value = '';
    draw();
    const sentences = [...refused].map(([obstacle, [first, ...rest]]) => {
      const subject = rest.length ? `and ${rest.length} more were` : 'was';
      return `“${shownName(first)}” ${subject} not attached: ${obstacle}.`;
    });
    changed(sentences.join(' '));
  }

  /** @param {File} file */
  function chip(file) {
    function onclick() {
      files = files.filter((other) => other !== file);
      draw();
      changed('');
    }
    const label = `Remove ${shownName(file.name)}`;
    const remove = h('button', { type: 'button', 'aria-label': label, onclick }, icon('remove'));
    return h('span', 'chip', ...fileLabel(file), remove);
  }

  function draw() {
    fill(chips, ...files.map(chip));
  }

  /** @param {boolean} isLocked */
  function lock(isLocked) {
    input.disabled = isLocked;
    chips.inert = isLocked;
  }

  function clear() {
    files = [];
    draw();
  }

  return { picker, chips, files: () => files, lock, clear };
}
