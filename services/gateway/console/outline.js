/**
 * A tree that knows its rows by number, so that a view draws only those on screen. Adding, folding and finding a row
 * take logarithmic time.
 */
export class Outline {
  /** @type {this | undefined} */
  parent;
  /** @type {this[]} */
  children = [];
  position = 0;
  depth = 0;
  expanded = true;
  /** A Fenwick tree over the children's sizes. */
  #sums = [0];

  /** The rows that this one and its visible descendants take. */
  get size() {
    return 1 + (this.expanded ? this.#rowsOfFirst(this.children.length) : 0);
  }

  /** @returns {number} */
  get rowNumber() {
    return this.parent ? this.parent.rowNumber + 1 + this.parent.#rowsOfFirst(this.position) : 0;
  }

  /** @param {this} child */
  add(child) {
    const count = this.children.push(child);
    Object.assign(child, { parent: this, position: count - 1, depth: this.depth + 1 });
    this.#sums[count] = this.#rowsOfFirst(count - 1) - this.#rowsOfFirst(count - (count & -count));
    child.#grew(child.size);
  }

  /** @param {boolean} expanded */
  setExpanded(expanded) {
    const before = this.size;
    this.expanded = expanded;
    this.#grew(this.size - before);
  }

  /** @param {number} number Counted from this row, and below `size`. @returns {this} */
  rowAt(number) {
    if (number === 0) return this;
    let rest = number - 1;
    let passed = 0;
    for (let stride = 1 << (31 - Math.clz32(this.children.length)); stride; stride >>= 1) {
      if (passed + stride < this.#sums.length && this.#sums[passed + stride] <= rest) {
        passed += stride;
        rest -= this.#sums[passed];
      }
    }
    return this.children[passed].rowAt(rest);
  }

  /** @param {number} count */
  #rowsOfFirst(count) {
    let rows = 0;
    for (let index = count; index > 0; index -= index & -index) rows += this.#sums[index];
    return rows;
  }

  /** @param {number} rows */
  #grew(rows) {
    if (!this.parent) return;
    const sums = this.parent.#sums;
    for (let index = this.position + 1; index < sums.length; index += index & -index) sums[index] += rows;
    if (this.parent.expanded) this.parent.#grew(rows);
  }
}
