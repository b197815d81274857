// Places each team in columns by distance from its entry point, so that cycles need no special case.

/**
 * @typedef {{from: string, to: string, kind: 'subagent' | 'handoff'}} Edge
 * @typedef {{width: number, height: number}} Size
 * @typedef {{x: number, y: number, column: number, floor: number}} Place `floor` is a free lane under its team.
 */

export const NODE = { width: 148, height: 52 };
const COLUMN_GAP = 76;
const ROW_GAP = 20;
const MARGIN = 18;
// Room for the edges within a team's last column.
const TEAM_GAP = 48;

/**
 * The names that can be reached from `start`, by distance.
 * @param {string} start @param {(name: string) => string[]} next @param {Set<string>} seen
 */
function layersFrom(start, next, seen) {
  const layers = [];
  seen.add(start);
  for (
    let layer = [start];
    layer.length;
    layer = layer.flatMap(next).filter((name) => !seen.has(name) && seen.add(name))
  ) {
    layers.push(layer);
  }
  return layers;
}

/** @param {string[]} names @param {Edge[]} edges @returns {string[][][]} The columns of each connected team. */
function teams(names, edges) {
  const outgoing = Map.groupBy(edges, ({ from }) => from);
  const incoming = Map.groupBy(edges, ({ to }) => to);
  /** @param {string} name */
  const targets = (name) => (outgoing.get(name) ?? []).map(({ to }) => to);
  /** @param {string} name */
  const sources = (name) => (incoming.get(name) ?? []).map(({ from }) => from);
  const reach = new Map(names.map((name) => [name, layersFrom(name, targets, new Set()).flat().length]));
  /** @param {string} a @param {string} b */
  const widestFirst = (a, b) => (reach.get(b) ?? 0) - (reach.get(a) ?? 0) || targets(b).length - targets(a).length;
  const [grouped, placed] = [new Set(), new Set()];
  return names.toSorted(widestFirst).flatMap((name) => {
    if (grouped.has(name)) return [];
    const team = layersFrom(name, (member) => [...targets(member), ...sources(member)], grouped).flat();
    /** @type {string[][]} */
    const columns = [];
    for (const root of team.sort(widestFirst)) {
      if (!placed.has(root))
        layersFrom(root, targets, placed).forEach((layer, index) => (columns[index] ??= []).push(...layer));
    }
    return [columns];
  });
}

/** @param {string[]} names @param {Edge[]} edges @param {Size} node @param {number} availableWidth */
export function layOut(names, edges, node, availableWidth) {
  const [columnStep, rowStep] = [node.width + COLUMN_GAP, node.height + ROW_GAP];
  /** @type {Map<string, Place>} */
  const places = new Map();
  let [left, top, width, height] = [MARGIN, MARGIN, 0, 0];
  for (const columns of teams(names, edges)) {
    const rows = Math.max(...columns.map((column) => column.length));
    const teamWidth = (columns.length - 1) * columnStep + node.width + TEAM_GAP;
    if (left > MARGIN && left + teamWidth > availableWidth) [left, top] = [MARGIN, height + ROW_GAP / 2];
    const floor = top + rows * rowStep - 8;
    columns.forEach((members, column) =>
      members.forEach((name, row) => {
        places.set(name, {
          x: left + column * columnStep,
          y: top + (row + (rows - members.length) / 2) * rowStep,
          column,
          floor,
        });
      }),
    );
    left += teamWidth;
    width = Math.max(width, left);
    height = Math.max(height, top + rows * rowStep);
  }
  return { places, width, height };
}

/**
 * An edge's SVG path, which keeps to the gaps between the boxes. Each kind and direction has a port of its own.
 * @param {Place} from @param {Place} to @param {Edge['kind']} kind @param {Size} node
 */
export function edgePath(from, to, kind, node) {
  const forward = to.column > from.column || (to.column === from.column && to.y > from.y);
  const port = node.height * (0.5 + (kind === 'handoff' ? 1 : -1) * (forward ? 0.11 : 0.32));
  const [y1, y2] = [from.y + port, to.y + port];
  const [fromRight, toRight] = [from.x + node.width, to.x + node.width];
  if (from === to) return `M${from.x + node.width / 2 - 12} ${from.y} c-6 -22 30 -22 24 0`;
  if (from.column === to.column) {
    const bow = fromRight + (forward ? 34 : 52);
    return `M${fromRight} ${y1} C${bow} ${y1} ${bow} ${y2} ${toRight} ${y2}`;
  }
  const [x1, x2, pull] = forward ? [fromRight, to.x, 38] : [from.x, toRight, -38];
  if (Math.abs(from.column - to.column) === 1) return `M${x1} ${y1} C${x1 + pull} ${y1} ${x2 - pull} ${y2} ${x2} ${y2}`;
  const { floor } = from;
  return `M${x1} ${y1} C${x1 + pull} ${y1} ${x1 + pull / 2} ${floor} ${x1 + 2 * pull} ${floor} H${x2 - 2 * pull}
    C${x2 - pull / 2} ${floor} ${x2 - pull} ${y2} ${x2} ${y2}`;
}
