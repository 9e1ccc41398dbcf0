// A topic's ledgers, and the bookies that hold each.

import { topicRoute } from "./address.js";
import { get, hasStatus } from "./api.js";
import { toneOf } from "./bookies.js";
import { badge, h, muted } from "./dom.js";
import { bytes, count, moment } from "./format.js";
import { held, listing } from "./listing.js";

/** @import { Topic } from "./address.js" */
/** @import { Page } from "./page.js" */
/** @import { Column } from "./table.js" */

/**
 * @typedef {{quorum: string, fragments: {firstEntry: number, ensemble: string[]}[],
 *   bookies: Record<string, {address: string | null, state: string, incomplete: boolean}>}} Placement
 * @typedef {{ledgerId: number, entries: number, size: number, timestamp: number, offloaded: boolean,
 *   bookkeeperDeleted: boolean, isCompacted?: boolean, placement?: Placement}} Ledger
 */

/** @param {Placement} placement */
function holders({ fragments, bookies }) {
  return fragments.map(({ firstEntry, ensemble }) => {
    const chips = ensemble.map((id) => {
      const { address, state = "lost", incomplete } = bookies[id] ?? {};
      const note = state === "writable" ? incomplete && "incomplete" : state;
      const tone = state === "writable" && incomplete ? "warn" : toneOf(state);
      return badge(`${address || id}${note ? ` (${note})` : ""}`, tone, id);
    });
    return h("div", { class: "chips" }, ...chips, fragments.length > 1 && muted(`from entry ${count(firstEntry)}`));
  });
}

/** @param {Ledger} ledger */
function states(ledger) {
  const state = ledger.isCompacted ? badge("compacted view") : ledger.timestamp ? badge("closed") : badge("open", "accent");
  return h("div", { class: "chips" }, state, ledger.offloaded && badge("offloaded"));
}

/** @param {Page} page @param {Topic} topic A plain one, or a partition. */
export function showLedgers(page, topic) {
  const seesBookies = page.isCluster && page.caller.superuser;
  const elsewhere = page.isCluster ? "Shown to superusers" : "This server";
  /** @type {Column<Ledger>[]} */
  const columns = [
    { title: "Ledger", cell: (it) => h("code", {}, String(it.ledgerId)) },
    { title: "State", cell: states },
    { title: "Entries", kind: "number", cell: (it) => count(it.entries) },
    { title: "Size", kind: "number", cell: (it) => bytes(it.size) },
    { title: "Closed", cell: (it) => moment(it.timestamp) },
    { title: "Quorum", hint: "Ensemble, write and ack", cell: (it) => it.placement?.quorum ?? "–" },
    {
      title: "Bookies",
      kind: "wide",
      cell: (it) => it.placement
        ? holders(it.placement)
        : muted(it.bookkeeperDeleted ? "Only in the object store" : seesBookies ? "Deleted meanwhile" : elsewhere),
    },
  ];
  page.add(listing(page, {
    title: "Ledgers",
    columns: columns.filter((it) => seesBookies || it.title !== "Quorum"),
    keyOf: (it) => String(it.ledgerId),
    none: "The topic has no ledgers: it stores no messages at present.",
    async source(search, after, signal) {
      /** @type {{ledgers: Ledger[], compactedLedger: Ledger}} */
      const { ledgers, compactedLedger } = await get(`${topicRoute(topic)}/internalStats`, signal);
      const all = [...ledgers.reverse(), { ...compactedLedger, isCompacted: true }].filter((it) => it.ledgerId >= 0);
      const found = await held(() => all, (it) => String(it.ledgerId))(search, after, signal);
      await Promise.all(found.items.filter((it) => seesBookies && !it.bookkeeperDeleted).map(async (ledger) => {
        ledger.placement = await get(`geminga/v1/ledgers/${ledger.ledgerId}`, signal)
          .catch((error) => (hasStatus(error, 404) ? undefined : Promise.reject(error)));
      }));
      return found;
    },
  }).element);
}
