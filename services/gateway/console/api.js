// The public API over JSON and server-sent events.

/** @import {Replies} from './types.js' */

/** @type {Record<keyof Replies, string>} */
const SERVICES = {
  ListAgents: 'AgentService',
  ListApprovals: 'ApprovalService',
  WatchApprovals: 'ApprovalService',
  DecideApproval: 'ApprovalService',
  ListRuns: 'RunService',
  GetRun: 'RunService',
  StartRun: 'RunService',
  StreamRun: 'RunService',
  CancelRun: 'RunService',
  RetryRun: 'RunService',
  WatchRun: 'RunService',
  ListFiles: 'FileService',
  ListMemories: 'MemoryService',
  DeleteMemories: 'MemoryService',
  GetUsage: 'UsageService',
  GetIdentity: 'IdentityService',
};
const KEY_ITEM = 'retinue.key';
// The gateway sends a comment every 15 seconds, so a stream this silent is dead.
const SILENCE_MS = 45_000;

/** Fires `refused` when the gateway wants a key that this tab does not have. */
export const authentication = new EventTarget();
export const hasKey = () => sessionStorage.getItem(KEY_ITEM) !== null;
/** @param {string} key */
export const keepKey = (key) => sessionStorage.setItem(KEY_ITEM, key);

export class ApiError extends Error {
  /** @param {string} code @param {string} message */
  constructor(code, message) {
    super(message);
    this.code = code;
  }
}

/** @param {unknown} error @param {string} code */
export const hasCode = (error, code) => error instanceof ApiError && error.code === code;

export const unreachable = () => new ApiError('UNAVAILABLE', 'The gateway cannot be reached.');

/** @param {{message?: string, details?: {reason?: string}[]}} status */
function errorOf(status) {
  return new ApiError(status.details?.[0]?.reason ?? 'INTERNAL', status.message ?? 'The request failed.');
}

/**
 * @template T
 * @param {Promise<T>} transfer
 * @returns {Promise<T>}
 */
const overNetwork = (transfer) => transfer.catch(() => Promise.reject(unreachable()));

/** @param {string} url @param {RequestInit} init @param {string} [triedKey] */
async function send(url, init, triedKey) {
  const key = triedKey ?? sessionStorage.getItem(KEY_ITEM);
  const headers = { ...init.headers, ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await overNetwork(fetch(url, { ...init, headers }));
  if (response.ok) return response;
  if (response.status === 401 && !triedKey) authentication.dispatchEvent(new Event('refused'));
  const status = await response.json().catch(() => undefined);
  if (status?.details) throw errorOf(status);
  // Not the gateway's answer, but that of a proxy before it.
  throw response.status >= 500 ? unreachable() : errorOf({ message: `The answer was HTTP ${response.status}.` });
}

/** @param {keyof Replies} rpc @param {object} request @param {AbortSignal | undefined} signal @param {string} [triedKey] */
function post(rpc, request, signal, triedKey) {
  const headers = { 'Content-Type': 'application/json' };
  const url = `../retinue.v1.${SERVICES[rpc]}/${rpc}`;
  return send(url, { method: 'POST', headers, body: JSON.stringify(request), signal }, triedKey);
}

/** @param {string[]} route The segments of a file's address. */
export async function readFile(route) {
  const response = await send(`../${route.map(encodeURIComponent).join('/')}`, {});
  return overNetwork(response.blob());
}

/**
 * @template {keyof Replies} Rpc
 * @param {Rpc} rpc @param {object} request @param {AbortSignal} [signal]
 * @returns {Promise<Replies[Rpc]>}
 */
export async function call(rpc, request, signal) {
  return overNetwork((await post(rpc, request, signal)).json());
}

/**
 * Whether the gateway knows a key, whatever its scopes.
 * @param {string} key
 */
export async function isKnownKey(key) {
  if (!/^[ -~]+$/.test(key)) return false;
  try {
    await post('GetIdentity', {}, undefined, key);
  } catch (error) {
    if (hasCode(error, 'UNAUTHENTICATED')) return false;
    throw error;
  }
  return true;
}

/**
 * Opens a stream, and gives a function that reads it to its end. That fails unless the gateway ended it cleanly.
 * @template {keyof Replies} Rpc
 * @param {Rpc} rpc @param {object} request @param {AbortSignal} signal
 */
export async function open(rpc, request, signal) {
  const { body } = await post(rpc, request, signal);
  if (!body) throw unreachable();
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  /** @param {(message: Replies[Rpc]) => void} take */
  return async (take) => {
    let unfinished = '';
    let isDead = false;
    const giveUp = () => {
      isDead = true;
      reader.cancel();
    };
    for (;;) {
      const watchdog = setTimeout(giveUp, SILENCE_MS);
      const { done, value } = await overNetwork(reader.read()).finally(() => clearTimeout(watchdog));
      if (isDead) throw unreachable();
      if (done) return;
      const frames = (unfinished + value).split('\n\n');
      unfinished = frames.pop() ?? '';
      for (const frame of frames) {
        const lines = frame.split('\n');
        const data = lines.find((line) => line.startsWith('data:'))?.slice('data:'.length);
        if (data && lines.includes('event: error')) {
          const error = errorOf(JSON.parse(data));
          // A token can expire under an open stream.
          if (error.code === 'UNAUTHENTICATED') authentication.dispatchEvent(new Event('refused'));
          throw error;
        }
        if (data) take(JSON.parse(data));
      }
    }
  };
}

/** `crypto.randomUUID` is missing on plain HTTP. */
export function randomId() {
  return Array.from(crypto.getRandomValues(new Uint8Array(8)), (byte) => byte.toString(16).padStart(2, '0')).join('');
}
