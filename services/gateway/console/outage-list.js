import { arrange, h, setText } from './dom.js';
import { clipped, clock, counted, duration, number } from './format.js';
import { icon } from './icons.js';
import { button } from './widgets.js';

/** @import {Wait} from './outages.js' */

const AT_FIRST = 3;
const LONGEST_REASON = 500;

/** @param {string} subject */
function outageCard(subject) {
  // The times are outside the live region, which would read out every tick.
  const [title, reason] = [h('strong', { role: 'status' }), h('p', { class: 'prose', dir: 'auto' })];
  const [began, ends] = [h('span'), h('span')];
  const element = h('div', 'card outage', icon('waiting'), h('div', '', title, reason, h('p', 'facts', began, ends)));

  /** @param {Wait[]} waits @param {number} now */
  function draw(waits, now) {
    const oldest = waits.reduce((a, b) => (b.since < a.since ? b : a));
    const until = waits.reduce((soonest, wait) => Math.min(soonest, wait.until), Infinity);
    const isAlone = waits.length === 1;
    const who = isAlone ? `${oldest.branch.name} is` : `${counted(waits.length, 'agent')} are`;
    const left = until > now ? `in ${wholeDuration(until - now)}` : 'after a last try';
    setText(title, `${who} waiting for ${subject}`);
    setText(reason, clipped(oldest.reason, LONGEST_REASON));
    setText(began, `Away since ${clock(oldest.since)} (${wholeDuration(now - oldest.since)})`);
    setText(ends, `${isAlone ? 'Gives' : 'The first gives'} up at ${clock(until)} (${left})`);
  }

  return { element, draw };
}

/** @param {number} ms */
const wholeDuration = (ms) => (ms < 60_000 ? `${Math.max(0, Math.floor(ms / 1000))} s` : duration(ms));

/**
 * One card for each thing that is away, however many agents wait for it.
 * @param {() => Iterable<Wait>} open @param {{now: number}} timeline
 */
export function outageList(open, timeline) {
  /** @type {Map<string, ReturnType<typeof outageCard>>} */
  let cards = new Map();
  let limit = AT_FIRST;
  const element = h('div', 'stack outages');
  const more = button(
    '',
    () => {
      limit = Infinity;
      draw();
    },
    'quiet',
  );

  function draw() {
    const groups = [...Map.groupBy(open(), ({ subject }) => subject)];
    const shown = new Map();
    for (const [subject, waits] of groups.slice(0, limit)) {
      const card = cards.get(subject) ?? outageCard(subject);
      card.draw(waits, timeline.now);
      shown.set(subject, card);
    }
    cards = shown;
    const rest = groups.length - cards.size;
    setText(more, `Show more (${number(rest)} away)`);
    arrange(element, [...[...cards.values()].map((card) => card.element), ...(rest ? [more] : [])]);
  }

  return { element, draw };
}
