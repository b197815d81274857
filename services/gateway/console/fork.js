import { h } from './dom.js';
import { owns } from './identity.js';
import { href, runsHref } from './routes.js';

/**
 * Names the session that a run copied. Only its owner has it as a chat, so others are led to its runs.
 * @param {import('./types.js').Run} run
 */
export function forkOf({ agent, principal, forkedFrom = '' }) {
  const name = h('code', '', forkedFrom);
  const target = owns(principal) ? href('chat', agent, forkedFrom) : runsHref({ session: forkedFrom });
  return h('span', '', 'Fork of session ', h('a', { href: target }, name));
}
