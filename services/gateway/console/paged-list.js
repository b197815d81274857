import { arrange, h } from './dom.js';
import { button, messageOf, problemLine } from './widgets.js';

/**
 * A list that reads its next page on request. A row leaves it through `remove`.
 * @template Item
 * @param {object} source
 * @param {(pageToken: string) => Promise<{items: Item[], nextPageToken?: string}>} source.read
 * @param {(item: Item, remove: () => void) => HTMLElement} source.row
 * @param {HTMLElement} source.placeholder
 */
export async function pagedList({ read, row, placeholder }) {
  const rows = h('div', 'card list');
  const problem = problemLine();
  const more = button('Show more', async () => {
    if (more.ariaBusy) return;
    more.ariaBusy = 'true';
    problem.textContent = '';
    await load().catch((error) => (problem.textContent = messageOf(error)));
    more.ariaBusy = null;
  });
  const element = h('div', 'stack');
  let pageToken = '';

  function draw() {
    const shown = [...(rows.hasChildNodes() ? [rows] : []), ...(pageToken ? [more, problem] : [])];
    arrange(element, shown.length ? shown : [placeholder]);
  }

  async function load() {
    const { items, nextPageToken = '' } = await read(pageToken);
    for (const item of items) {
      const added = row(item, () => {
        added.remove();
        draw();
      });
      rows.append(added);
    }
    pageToken = nextPageToken;
    draw();
  }

  await load();
  return element;
}
