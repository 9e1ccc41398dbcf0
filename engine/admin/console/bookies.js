// A cluster's bookies, the repair of its ledgers, and the members that keep its metadata.

import { path } from "./address.js";
import { change, get, hasStatus } from "./api.js";
import { chart } from "./chart.js";
import { ask } from "./dialog.js";
import { badge, bar, button, card, facts, h, muted, name, refill } from "./dom.js";
import { brief, bytes, count, counted, duration } from "./format.js";
import { slot } from "./page.js";
import { table } from "./table.js";

/** @import { Sample } from "./chart.js" */
/** @import { Page } from "./page.js" */
/** @import { Column } from "./table.js" */

/**
 * @typedef {{id: string, address: string, rack: string | null, state: string, freeBytes: number | null,
 *   ledgers: number, incompleteLedgers: number}} Bookie
 * @typedef {{bookies: Bookie[], defaultQuorum: string, ledgers: number, underReplicatedLedgers: number}} Census
 * @typedef {{address: string, state: string, voter: boolean, lag: number | null, sizeBytes: number | null,
 *   note: string}} Member
 */

const STALLED_SAMPLES = 8;

/** @param {string} state */
export const toneOf = (state) => (state === "writable" ? "good" : ["down", "lost", "limbo"].includes(state) ? "bad" : "warn");

/**
 * At the pace since the most were left, unless nothing has moved of late.
 * @param {Sample[]} samples
 */
function timeLeft(samples) {
  const left = samples.map((sample) => sample.values[0] ?? 0);
  const [most, now = 0] = [Math.max(...left), left.at(-1)];
  const taken = (samples.at(-1)?.at ?? 0) - (samples[left.lastIndexOf(most)]?.at ?? 0);
  const isMoving = now > 0 && left.slice(-STALLED_SAMPLES).some((earlier) => earlier > now);
  return isMoving && `about ${duration(Math.ceil((now * taken) / (most - now) / 1000) * 1000)}`;
}

/** @param {Bookie} bookie @param {() => void} then */
function orders(bookie, then) {
  const [route, subject] = [`geminga/v1/${path("bookies", bookie.id)}`, bookie.address || bookie.id];
  const isWithdrawn = bookie.state === "read-only" || bookie.state === "leaving";
  const restore = () => ask({
    verb: "Make writable",
    subject,
    effect: "It takes new ledgers again, and any decommissioning is called off.",
    run: () => change("DELETE", `${route}/read-only`),
    done: "The bookie is writable",
    then,
  });
  const withdraw = () => ask({
    verb: "Make read-only",
    subject,
    effect: "It serves what it has, and gets no new ledgers. Publishing stops if too few bookies are left for a quorum.",
    destroys: true,
    run: () => change("PUT", `${route}/read-only`),
    done: "The bookie is read-only",
    then,
  });
  const decommission = () => ask({
    verb: "Decommission",
    subject,
    effect: "Its ledgers are copied to other bookies, and it then leaves the cluster.",
    destroys: true,
    typed: subject,
    run: () => change("PUT", `${route}/decommission`),
    done: "Its ledgers are being moved",
    then,
  });
  return bookie.state === "lost" ? [] : [
    isWithdrawn ? button("Make writable", restore) : button("Make read-only", withdraw),
    bookie.state !== "leaving" && button("Decommission", decommission, "danger"),
  ];
}

/** @param {Page} page */
export function showBookies(page) {
  page.heading("Bookies");
  /** @type {Column<Bookie>[]} */
  const columns = [
    { title: "Bookie", kind: "wide", cell: (it) => h("span", { title: it.id }, name(it.address || it.id)) },
    { title: "State", cell: (it) => badge(it.state, toneOf(it.state)) },
    { title: "Rack", cell: (it) => it.rack ?? muted("–") },
    { title: "Free", kind: "number", cell: (it) => (it.freeBytes === null ? "–" : bytes(it.freeBytes)) },
    { title: "Ledgers", kind: "number", cell: (it) => count(it.ledgers) },
    { title: "Incomplete", kind: "number", hint: "Ledgers of which it may lack entries", cell: (it) => count(it.incompleteLedgers) },
    { title: "Actions", kind: "actions", cell: (it) => orders(it, () => reload()) },
  ];
  const [notice, progress, rows] = [slot(), h("div", { class: "stack padded" }), table("Bookies", columns, (it) => it.id)];
  const left = chart(page, { title: "Left to repair", unit: "ledgers", subject: "", series: ["Under-replicated"], format: brief, least: 4 });
  page.add(notice, h("div", { class: "pair" }, card("Repair", progress), left.element), card("Bookies", rows.element));
  const reload = page.poll(notice, async (signal) => {
    /** @type {Census} */
    const { bookies, defaultQuorum, ledgers, underReplicatedLedgers: lacking } = await get("geminga/v1/bookies", signal);
    left.add(lacking);
    const leaving = bookies.filter((it) => it.state === "leaving");
    const verdict = lacking ? `${count(lacking)} of ${counted(ledgers, "ledger")} under-replicated` : "Every ledger has all its copies";
    refill(
      progress,
      h("p", { class: "verdict" }, verdict),
      bar(ledgers ? 1 - lacking / ledgers : 1, "Ledgers with all their copies", lacking ? "warn" : "good"),
      bookies.some((it) => it.state === "down") && muted("A bookie that is down gets time to return. Then its ledgers are copied to a spare, if there is one."),
      facts([
        ["Ledgers", count(ledgers)],
        ["Time left", timeLeft(left.samples)],
        ["Left to move", leaving.length > 0 && counted(leaving.reduce((sum, it) => sum + it.ledgers, 0), "ledger")],
        ["Writable bookies", `${bookies.filter((it) => it.state === "writable").length} of ${bookies.length}`],
        ["Default quorum", defaultQuorum],
      ]),
    );
    rows.show(bookies.sort((one, other) => one.address.localeCompare(other.address)), "No bookie has joined yet.");
  });
  showMembers(page);
}

/** @param {Page} page */
function showMembers(page) {
  /** @type {Column<Member>[]} */
  const columns = [
    { title: "Member", kind: "wide", cell: (it) => [name(it.address), it.note && muted(` (${it.note})`)] },
    { title: "State", cell: (it) => badge(it.state, it.state === "leader" ? "accent" : it.state === "follower" ? "good" : "warn") },
    { title: "Lag", kind: "number", hint: "Entries behind the leader", cell: (it) => (it.lag === null ? "–" : count(it.lag)) },
    { title: "Size", kind: "number", cell: (it) => (it.sizeBytes === null ? "–" : bytes(it.sizeBytes)) },
  ];
  const [notice, state, rows] = [slot(), h("div", { class: "tools" }), table("Members", columns, (it) => it.address)];
  page.add(card("Metadata", state, notice, rows.element));
  let hasMembers = true;
  page.poll(notice, async (signal) => {
    /** @type {{members: Member[], canLose: number, hasQuorum: boolean, trouble: string | null} | null} */
    const group = await get("geminga/v1/coord", signal).catch((error) => (hasStatus(error, 405) ? null : Promise.reject(error)));
    hasMembers = group !== null;
    rows.show(group?.members ?? [], "The metadata is in etcd or ZooKeeper. Use that store's own tools.");
    if (!group) return null;
    const margin = badge(`Can lose ${counted(group.canLose, "member")}`, group.canLose ? "good" : "warn");
    refill(state, group.hasQuorum ? margin : badge("No quorum", "bad"));
    return group.trouble && h("p", { class: "notice bad" }, group.trouble);
  }, () => hasMembers);
}
