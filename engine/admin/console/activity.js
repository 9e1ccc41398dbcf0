// The live figures of the cluster, a tenant, a namespace or a topic.

import { parseTopic, path, placeOfTopic } from "./address.js";
import { get } from "./api.js";
import { chart } from "./chart.js";
import { card, h, link, muted, name, refill, tile } from "./dom.js";
import { brief, bytes, count, counted, duration, rate } from "./format.js";
import { incomplete, slot } from "./page.js";
import { table } from "./table.js";

/** @import { Page } from "./page.js" */
/** @import { Column } from "./table.js" */

/**
 * @typedef {Record<"loadedTopics" | "producers" | "consumers" | "msgRateIn" | "msgRateOut" | "msgThroughputIn"
 *   | "msgThroughputOut" | "msgBacklog" | "backlogSize" | "storageSize" | "writeMicros", number>
 *   & {writesByTime: number[]}} Figures
 * @typedef {{topic: string, figures: Figures}} Leader
 * @typedef {{total: Figures, busiest: Leader[], furthestBehind: Leader[], writeMicrosBounds: number[],
 *   brokers: string[], silentBrokers: string[]}} Activity
 */

/**
 * @param {string} title @param {(figures: Figures) => string} text @param {string} [hint]
 * @returns {Column<{figures: Figures}>}
 */
function column(title, text, hint) {
  return { title, hint, kind: "number", cell: ({ figures }) => (figures.loadedTopics ? text(figures) : muted("–")) };
}

const IN = column("In", (it) => rate(it.msgRateIn), "Messages a second");
const OUT = column("Out", (it) => rate(it.msgRateOut), "Messages a second");
const BACKLOG = column("Backlog", (it) => count(it.msgBacklog), "Entries, summed over subscriptions. A batch is one");
const STORED = column("Stored", (it) => bytes(it.storageSize));

export const LOADED = column("Loaded topics", (it) => count(it.loadedTopics), "Only these have figures");
export const CLIENTS = column("Clients", (it) => count(it.producers + it.consumers), "Producers and consumers");
export const FIGURES = [IN, OUT, BACKLOG, STORED];

/**
 * The mean of the writes between two looks, and the bound of the class that has their 99th
 * percentile, in milliseconds. A topic takes its counts along when it unloads, which leaves a gap.
 * @param {Figures | undefined} before @param {Activity} activity
 */
function latency(before, { total, writeMicrosBounds }) {
  const news = total.writesByTime.map((sum, index) => sum - (before?.writesByTime[index] ?? Infinity));
  const writes = news.reduce((sum, part) => sum + part);
  const micros = total.writeMicros - (before?.writeMicros ?? 0);
  if (writes <= 0 || micros < 0 || news.some((part) => part < 0)) return [null, null];
  let below = 0;
  const bound = writeMicrosBounds[news.findIndex((part) => (below += part) >= writes * 0.99)];
  return [micros / writes / 1000, bound === undefined ? null : bound / 1000];
}

/** @param {string} title @param {Column<Leader>[]} columns */
function leaders(title, columns) {
  /** @param {Leader} leader */
  const cell = (leader) => {
    const topic = parseTopic(leader.topic);
    return [muted(name(`${topic.tenant}/${topic.namespace}/`)), link(placeOfTopic(topic), topic.local)];
  };
  const rows = table(title, [{ title: "Topic", kind: "wide", cell }, ...columns], (it) => it.topic);
  return { ...rows, element: card(title, rows.element) };
}

/**
 * @param {Page} page
 * @param {string[]} scope Nothing, a tenant, its namespace, and then a domain and a topic.
 */
export function showActivity(page, scope) {
  const [subject, isTopic] = [path("activity", ...scope), scope.length > 2];
  const [notice, tiles] = [slot(), h("div", { class: "tiles" })];
  const rates = chart(page, { title: "Rate", unit: "messages a second", subject, series: ["In", "Out"], format: brief, least: 1 });
  const backlog = chart(page, { title: "Backlog", unit: "entries", subject, series: ["Unacknowledged"], format: brief, least: 4 });
  const writes = chart(page, {
    title: "Write latency",
    unit: "until durable",
    subject,
    series: ["Mean", "99% within"],
    format: duration,
    least: 1,
    whenEmpty: "No writes seen yet",
  });
  const [busiest, behind] = [leaders("Busiest topics", [IN, OUT]), leaders("Largest backlogs", [BACKLOG, STORED])];
  page.add(notice, tiles, h("div", { class: "charts" }, rates.element, backlog.element, writes.element));
  page.add(!isTopic && h("div", { class: "pair" }, busiest.element, behind.element));
  /** @type {Figures | undefined} */
  let before;
  page.poll(notice, async (signal) => {
    /** @type {Activity} */
    const activity = await get(`geminga/v1/${subject}`, signal);
    const { total, brokers, silentBrokers } = activity;
    const where = brokers.length === 1 && isTopic ? `on ${brokers[0]}` : `on ${counted(brokers.length, "broker")}`;
    refill(
      tiles,
      tile("Messages in", rate(total.msgRateIn), `${bytes(total.msgThroughputIn)}/s`),
      tile("Messages out", rate(total.msgRateOut), `${bytes(total.msgThroughputOut)}/s`),
      tile("Backlog", brief(total.msgBacklog), `entries, ${bytes(total.backlogSize)}`),
      tile("Stored", bytes(total.storageSize), isTopic ? "before copies" : "in loaded topics"),
      tile("Producers", count(total.producers), `and ${counted(total.consumers, "consumer")}`),
      tile(isTopic ? "Loaded" : "Loaded topics", count(total.loadedTopics), page.isCluster ? where : "in memory"),
    );
    rates.add(total.msgRateIn, total.msgRateOut);
    backlog.add(total.msgBacklog);
    writes.add(...latency(before, activity));
    before = silentBrokers.length === 0 ? total : undefined;
    busiest.show(activity.busiest, "No messages are moving.");
    behind.show(activity.furthestBehind, "No loaded topic has a backlog.");
    return incomplete(silentBrokers);
  });
}
