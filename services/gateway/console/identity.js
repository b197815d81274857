// Who is signed in, and what that allows. The gateway decides; this only keeps the views from offering what would fail.

import { ask } from './connection.js';
import { isPending, takesAnswer } from './status.js';

/** @import {Approval, Identity, Scope} from './types.js' */

const ALL_ROLES = '*';

/** @type {Required<Identity>} */
export let me = { tenant: '', principal: '', scopes: [], roles: [] };

/** @param {AbortSignal} signal */
export async function identify(signal) {
  me = { scopes: [], roles: [], ...(await ask('GetIdentity', {}, signal)) };
}

/** Whether the key has any of these. @param {Scope[]} scopes */
export const hasScope = (...scopes) => scopes.some((scope) => me.scopes.includes(scope));

/** Whether the key may act on something as its owner. @param {string | undefined} principal */
export const owns = (principal) => principal === me.principal && hasScope('run');

/**
 * Why the user cannot decide an approval; empty if they can.
 * @param {Approval} approval
 */
export function obstacleTo(approval) {
  const { requestedBy, excludesRequester, roles } = approval;
  if (excludesRequester && requestedBy === me.principal) return 'You started this run, so somebody else must decide.';
  if (!hasScope('approve') && !(owns(requestedBy) && takesAnswer(approval)))
    return 'A reviewer must decide this. Your key does not have the approve scope.';
  if (approval.openToRequester && requestedBy === me.principal) return '';
  if (roles && !me.roles.some((role) => role === ALL_ROLES || roles.includes(role)))
    return `Somebody with the role ${roles.join(' or ')} must decide this. Your key does not have it.`;
  return '';
}

/** Whether an approval is known to open its run to the user. @param {Approval} approval */
export function opensRun(approval) {
  const { contentErased, requestedBy, decision } = approval;
  if (contentErased) return false;
  if (hasScope('inspect') || requestedBy === me.principal) return true;
  return isPending(approval) ? !obstacleTo(approval) : decision?.decidedBy === me.principal;
}
