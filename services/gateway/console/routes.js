/** @param {string[]} path */
export const href = (...path) => `#/${path.map(encodeURIComponent).join('/')}`;

/** @param {Record<string, string>} filter Empty values are left out. */
export function runsHref(filter) {
  const query = String(new URLSearchParams(Object.entries(filter).filter(([, value]) => value)));
  return href('runs') + (query && `?${query}`);
}

/** Names and ids need no escapes, so a path is not decoded. */
export function currentRoute() {
  const [path, query] = location.hash.slice(1).split('?');
  return { path: path.split('/').filter(Boolean), query: new URLSearchParams(query) };
}
