// A list with a search box and pages. It never holds more than one page.

import { remember, withQuery } from "./address.js";
import { get } from "./api.js";
import { button, card, h, muted } from "./dom.js";
import { incomplete, slot } from "./page.js";
import { table } from "./table.js";

/** @import { Child } from "./dom.js" */
/** @import { Page } from "./page.js" */
/** @import { Column } from "./table.js" */

/**
 * @template T
 * @typedef {{items: T[], next: string | null, silentBrokers?: string[]}} Found
 */
/**
 * @template T
 * @typedef {(search: string, after: string, signal: AbortSignal) => Promise<Found<T>>} Source
 */

export const PAGE_ITEMS = 25;
const TYPING_PAUSE_MS = 200;

/**
 * A listing of the server's. A long search comes in several answers.
 * @param {string} route @param {boolean} [figures]
 * @returns {Source<any>}
 */
export function served(route, figures = true) {
  return async (search, after, signal) => {
    const items = [];
    for (;;) {
      const limit = PAGE_ITEMS - items.length;
      /** @type {Found<unknown>} */
      const found = await get(withQuery(route, { search, after, limit, figures }), signal);
      items.push(...found.items);
      if (found.next === null || items.length >= PAGE_ITEMS) return { ...found, items };
      after = found.next;
    }
  };
}

/**
 * A listing of what the page has already.
 * @template T
 * @param {() => T[]} all @param {(item: T) => string} textOf
 * @returns {Source<T>}
 */
export function held(all, textOf) {
  return async (search, after) => {
    const matches = all().filter((item) => textOf(item).toLowerCase().includes(search.toLowerCase()));
    const end = (Number(after) || 0) + PAGE_ITEMS;
    return { items: matches.slice(end - PAGE_ITEMS, end), next: end < matches.length ? String(end) : null };
  };
}

/**
 * Steps through pages that only know their successors. The cursor is kept in the address.
 * @param {Page} page @param {string} key @param {() => void} moved
 */
export function pager(page, key, moved) {
  /** @type {string[]} */
  let earlier = [];
  /** @type {string | null} */
  let next = null;
  /** @param {string} cursor */
  const go = (cursor) => {
    [state.cursor, next] = [cursor, null];
    remember({ [key]: cursor });
    moved();
  };
  const back = button("Previous", () => go(earlier.pop() ?? ""));
  const forth = button("Next", () => {
    if (next === null) return;
    earlier.push(state.cursor);
    go(next);
  });
  const state = {
    element: h("nav", { class: "pager", "aria-label": "Pages", hidden: true }, back, forth),
    cursor: page.query.get(key) ?? "",
    /** @param {string} [cursor] */
    restart(cursor = "") {
      earlier = [];
      go(cursor);
    },
    /** @param {string | null} following */
    arrive(following) {
      next = following;
      back.textContent = state.cursor && earlier.length === 0 ? "First" : "Previous";
      back.disabled = !state.cursor;
      forth.disabled = next === null;
      state.element.hidden = back.disabled && forth.disabled;
    },
  };
  return state;
}

/**
 * @template T
 * @param {Page} page
 * @param {object} spec
 * @param {string} spec.title
 * @param {Column<T>[]} spec.columns
 * @param {(item: T, index: number) => string} spec.keyOf
 * @param {Source<T>} spec.source
 * @param {string} spec.none What to say when there is nothing at all.
 * @param {string} [spec.prefix] For its part of the address, if the page has another list.
 * @param {boolean} [spec.isLive]
 * @param {Child} [spec.action]
 */
export function listing(page, { title, columns, keyOf, source, none, prefix = "", isLive = true, action }) {
  const label = `Search ${title.toLowerCase()}`;
  const box = h("input", { type: "search", placeholder: "Search", "aria-label": label, spellcheck: "false" });
  box.value = page.query.get(`${prefix}search`) ?? "";
  const [rows, notice, busy] = [table(title, columns, keyOf), slot(), muted()];
  const pages = pager(page, `${prefix}after`, () => reload());
  let [search, typing] = [box.value, 0];
  const reload = page.poll(notice, async (signal) => {
    try {
      const found = await source(search, pages.cursor, signal);
      if (signal.aborted) return null;
      rows.show(found.items, pages.cursor ? "There are no more." : search ? `Nothing matches “${search}”.` : none);
      pages.arrive(found.next);
      return incomplete(found.silentBrokers ?? []);
    } finally {
      if (!signal.aborted) busy.textContent = "";
    }
  }, () => isLive);
  box.addEventListener("input", () => {
    clearTimeout(typing);
    typing = setTimeout(() => {
      if (page.signal.aborted) return;
      [search, busy.textContent] = [box.value, "Searching…"];
      remember({ [`${prefix}search`]: search });
      pages.restart();
    }, TYPING_PAUSE_MS);
  });
  const tools = h("div", { class: "tools" }, busy, box, action);
  return { element: card(title, tools, notice, rows.element, pages.element), reload };
}
