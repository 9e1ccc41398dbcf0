// A table that changes only the cells that differ, so that it can be used while it is live.

import { arrange, fill, h, loading, refill } from "./dom.js";

/** @import { Child } from "./dom.js" */

/**
 * @template T
 * @typedef {object} Column
 * @property {string} title
 * @property {(item: T) => Child | Child[]} cell
 * @property {"number" | "actions" | "wide"} [kind]
 * @property {string} [hint]
 */

/**
 * @template T
 * @param {string} label @param {Column<T>[]} columns @param {(item: T, index: number) => string} keyOf
 */
export function table(label, columns, keyOf) {
  const titles = columns.map((it) => h("th", { scope: "col", class: it.kind, title: it.hint }, it.title));
  const body = h("tbody");
  const grid = h("table", { "aria-label": label, hidden: true }, h("thead", {}, h("tr", {}, ...titles)), body);
  const note = loading();
  /** @type {Map<string, HTMLTableRowElement>} */
  let rows = new Map();
  return {
    element: h("div", { class: "table" }, grid, note),
    /** @param {T[]} items @param {Child} whenEmpty */
    show(items, whenEmpty) {
      rows = new Map(items.map((item, index) => {
        const key = keyOf(item, index);
        const row = rows.get(key) ?? h("tr", {}, ...columns.map((it) => h("td", { class: it.kind })));
        [...row.cells].forEach((cell, at) => refill(cell, ...[columns[at]?.cell(item)].flat()));
        return [key, row];
      }));
      arrange(body, [...rows.values()]);
      grid.hidden = items.length === 0;
      note.classList.remove("loading");
      note.hidden = items.length > 0;
      fill(note, whenEmpty);
    },
  };
}
