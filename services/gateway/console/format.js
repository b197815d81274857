const whole = new Intl.NumberFormat('en');
const cents = new Intl.NumberFormat('en', { style: 'currency', currency: 'USD' });
const relative = new Intl.RelativeTimeFormat('en', { style: 'short' });
const timeOfDay = new Intl.DateTimeFormat(undefined, { timeStyle: 'short' });
const dayAndTime = new Intl.DateTimeFormat(undefined, { dateStyle: 'medium', timeStyle: 'short' });

/** @param {number} value */
export const number = (value) => whole.format(value);

/** @param {number} count @param {string} noun */
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? '' : 's'}`;

/** @param {number} usd */
export function dollars(usd) {
  if (usd > 0 && usd < 0.0001) return '<$0.0001';
  return usd > 0 && usd < 1 ? `$${usd.toFixed(4)}` : cents.format(usd);
}

/** @param {number} bytes */
export function byteSize(bytes) {
  if (bytes < 2 ** 10) return counted(bytes, 'byte');
  return bytes < 2 ** 20 ? `${(bytes / 2 ** 10).toFixed(1)} KiB` : `${(bytes / 2 ** 20).toFixed(1)} MiB`;
}

/** @param {number} ms */
export function duration(ms) {
  const seconds = Math.floor(ms / 1000);
  if (ms < 1000) return `${Math.max(0, Math.round(ms))} ms`;
  if (seconds < 60) return `${(ms / 1000).toFixed(1)} s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min ${seconds % 60} s`;
  return `${Math.floor(seconds / 3600)} h ${Math.floor(seconds / 60) % 60} min`;
}

/** The time of day, with the date unless that is today's. @param {number} ms */
export function clock(ms) {
  return (new Date(ms).toDateString() === new Date().toDateString() ? timeOfDay : dayAndTime).format(ms);
}

/** @param {string} time */
export function fromNow(time) {
  const minutes = (Date.parse(time) - Date.now()) / 60_000;
  if (Math.abs(minutes) < 1) return minutes > 0.1 ? 'within a minute' : 'just now';
  if (Math.abs(minutes) < 60) return relative.format(Math.trunc(minutes), 'minute');
  if (Math.abs(minutes) < 1440) return relative.format(Math.trunc(minutes / 60), 'hour');
  return relative.format(Math.trunc(minutes / 1440), 'day');
}

/** @param {string} text @param {number} length */
export const clipped = (text, length) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);

/** @param {string} text @param {number} length */
export const tail = (text, length) => (text.length > length ? `…${text.slice(-length)}` : text);
