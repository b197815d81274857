import { approvalCard } from './approval-card.js';
import { arrange, h, setText } from './dom.js';
import { number } from './format.js';
import { button } from './widgets.js';

/** @import {Approval} from './types.js' */

/**
 * Cards for the first few pending approvals. A card lives as long as its approval, so typing in it is never lost.
 * @param {() => Map<string, Approval>} pending
 * @param {{atOnce: number, linksToRun?: boolean}} options
 */
export function approvalList(pending, { atOnce, linksToRun = false }) {
  /** @type {Map<string, HTMLElement>} */
  let cards = new Map();
  let limit = atOnce;
  const element = h('div', 'stack approvals');
  const more = button('', () => {
    limit += 20;
    draw();
  });

  function draw() {
    const focused = [...element.children].findIndex((child) => child.contains(document.activeElement));
    const shown = new Map();
    for (const [id, approval] of pending()) {
      if (shown.size === limit) break;
      shown.set(id, cards.get(id) ?? approvalCard(approval, linksToRun));
    }
    cards = shown;
    const rest = pending().size - cards.size;
    setText(more, `Show more (${number(rest)} waiting)`);
    arrange(element, [...cards.values(), ...(rest ? [more] : [])]);
    if (focused < 0 || element.contains(document.activeElement)) return;
    // The next card rather than its button, so that a repeated key press approves nothing unread.
    const next = [...cards.values()][Math.min(focused, cards.size - 1)];
    (next ?? document.querySelector('.composer textarea') ?? document.querySelector('main'))?.focus({
      preventScroll: !next,
    });
  }

  return { element, draw };
}
