// The approvals that the key may see, kept current by one stream that all views share.

import { call, hasCode, open } from './api.js';
import { follow } from './connection.js';
import { oncePerFrame } from './dom.js';
import { isPending } from './status.js';

/** @import {Approval} from './types.js' */

const SETTLED_KEPT = 10;

/** Fires `change`, at most once a frame. */
class Inbox extends EventTarget {
  /** @type {Map<string, Approval>} */
  pending = new Map();
  /** @type {Approval[]} Newest first. */
  settled = [];
  loaded = false;
  /** @type {unknown} */
  error;
  #changed = oncePerFrame(() => this.dispatchEvent(new Event('change')));

  get isDenied() {
    return hasCode(this.error, 'PERMISSION_DENIED');
  }

  /** @param {AbortSignal} signal */
  async watch(signal) {
    Object.assign(this, { pending: new Map(), settled: [], loaded: false, error: undefined });
    try {
      await follow({ open: (attempt) => this.#open(attempt), take: ({ approval }) => this.#take(approval) }, signal);
    } catch (error) {
      if (!signal.aborted) this.error = error;
      this.#changed();
    }
  }

  /**
   * A new stream neither marks the end of its backlog nor tells what was settled while there was none, hence the list.
   * @param {AbortSignal} signal
   */
  async #open(signal) {
    const read = await open('WatchApprovals', {}, signal);
    const pending = new Map();
    let pageToken = '';
    do {
      const page = await call('ListApprovals', { pageSize: 1000, pageToken }, signal);
      for (const approval of page.approvals ?? []) pending.set(approval.id, approval);
      pageToken = page.nextPageToken ?? '';
    } while (pageToken);
    this.pending = pending;
    this.loaded = true;
    this.#changed();
    return read;
  }

  /** @param {Approval} approval */
  #take(approval) {
    const known = this.pending.get(approval.id);
    if (isPending(approval)) this.pending.set(approval.id, approval);
    else if (known) {
      // One whose record is gone comes with only its id and state.
      const settled = approval.runId ? approval : { ...known, ...approval, contentErased: true };
      this.pending.delete(approval.id);
      this.settled = [settled, ...this.settled].slice(0, SETTLED_KEPT);
    }
    this.#changed();
  }
}

export const inbox = new Inbox();
