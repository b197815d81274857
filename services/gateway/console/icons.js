import { svg } from './dom.js';

const RING = 'M12 3a9 9 0 1 0 0 18 9 9 0 0 0 0-18';
const PATHS = {
  runs: 'M4 6h9M8 12h12M11 18h6',
  approvals: 'M3 13h5l2 3h4l2-3h5M6 5h12l3 8v6H3v-6z',
  chat: 'M4 5h16v11h-9l-4 4v-4H4z',
  agents: 'M9 3h6v5H9zM3 16h6v5H3zM15 16h6v5h-6zM12 8v4M6 16v-4h12v4',
  memory: 'M6 3h12v18l-6-4-6 4z',
  usage: 'M4 20h16M7 16v-5M12 16V4M17 16V8',
  key: 'M8 11a4.5 4.5 0 1 0 0 9 4.5 4.5 0 0 0 0-9M11.5 12.5 20 4M16.5 7.5l3 3',
  chevron: 'm9 6 6 6-6 6',
  send: 'M12 19V5M6 11l6-6 6 6',
  attach: 'M17 7v9a5 5 0 0 1-10 0V6.5a3.5 3.5 0 0 1 7 0V16a2 2 0 0 1-4 0V8',
  download: 'M12 4v11M7 10l5 5 5-5M5 20h14',
  remove: 'M6 6l12 12M18 6 6 18',
  handoff: 'M4 12h15M13 6l6 6-6 6',
  queued: `${RING}M12 7v5l3 2`,
  running: 'M12 3a9 9 0 1 0 9 9',
  waiting: `${RING}M10 9v6M14 9v6`,
  done: `${RING}M8 12l3 3 5-6`,
  failed: `${RING}M12 8v5M12 16v.1`,
  cancelled: `${RING}M6 6l12 12`,
};

/** @typedef {keyof typeof PATHS} IconName */

/** @param {IconName} name */
export function icon(name) {
  return svg(
    'svg',
    { class: `icon icon-${name}`, viewBox: '0 0 24 24', 'aria-hidden': 'true' },
    svg('path', { d: PATHS[name] }),
  );
}

/**
 * Leaves an equal icon alone, so that a spinner does not start over.
 * @param {Element} holder @param {IconName} name
 */
export function setIcon(holder, name) {
  if (!holder.firstElementChild?.classList.contains(`icon-${name}`)) holder.replaceChildren(icon(name));
}
