// A topic's page, or a partition's.

import { fullName, partitionOf, partsOf, path, placeOf, placeOfTopic, topicRoute, wholeOf } from "./address.js";
import { CLIENTS, FIGURES, showActivity } from "./activity.js";
import { administers, change, get } from "./api.js";
import { ask } from "./dialog.js";
import { badge, button, card, empty, field, h, link, muted, name } from "./dom.js";
import { bytes, count, counted, duration, rate } from "./format.js";
import { showLedgers } from "./ledgers.js";
import { held, listing } from "./listing.js";
import { showMessages } from "./messages.js";
import { showPolicies, showSchema } from "./settings.js";
import { ORIGIN, showSubscriptions, statsRoute } from "./subscriptions.js";
import { table } from "./table.js";

/** @import { Activity, Figures } from "./activity.js" */
/** @import { Topic } from "./address.js" */
/** @import { Page } from "./page.js" */
/** @import { Origin } from "./subscriptions.js" */
/** @import { Column } from "./table.js" */

/**
 * @typedef {Origin & {producerName: string, accessMode: string, msgRateIn: number, msgThroughputIn: number}} Producer
 * @typedef {{connected: boolean, msgRateIn: number, msgRateOut: number, replicationBacklog: number,
 *   replicationDelayInSeconds: number, lastError?: string}} Replicator
 */

/** Statistics load every partition, so beyond this many the user must ask for them. */
const PARTITIONS_UNASKED_MAX = 64;
const PARTITIONS_MAX = 100_000;

/** @param {number} least */
export const partitionCount = (least) => h("input", { type: "number", min: least, max: PARTITIONS_MAX, value: least, required: true });

/** @type {Column<Producer>[]} */
const PRODUCERS = [
  { title: "Producer", kind: "wide", cell: (it) => name(it.producerName) },
  { title: "Access", cell: (it) => it.accessMode },
  { title: "In", kind: "number", cell: (it) => [rate(it.msgRateIn), muted(` (${bytes(it.msgThroughputIn)}/s)`)] },
  ...ORIGIN,
];

/** @type {Column<[string, Replicator]>[]} */
const REPLICATORS = [
  { title: "Cluster", kind: "wide", cell: ([cluster, it]) => [name(cluster), " ", muted(name(it.lastError ?? ""))] },
  { title: "Link", cell: ([, it]) => (it.connected ? badge("connected", "good") : it.lastError ? badge("failing", "bad") : badge("idle")) },
  { title: "In", kind: "number", cell: ([, it]) => rate(it.msgRateIn) },
  { title: "Out", kind: "number", cell: ([, it]) => rate(it.msgRateOut) },
  { title: "Backlog", kind: "number", cell: ([, it]) => count(it.replicationBacklog) },
  { title: "Delay", kind: "number", cell: ([, it]) => duration(it.replicationDelayInSeconds * 1000) },
];

/** @param {Page} page @param {Topic} topic @param {number} partitions */
function showProducers(page, topic, partitions) {
  const links = table("Replication", REPLICATORS, ([cluster]) => cluster);
  const replication = card("Replication", links.element);
  replication.hidden = true;
  const producers = listing(page, {
    title: "Producers",
    columns: PRODUCERS,
    keyOf: (_, index) => String(index),
    none: "No producer is attached.",
    async source(search, after, signal) {
      /** @type {{publishers: Producer[], replication: Record<string, Replicator>}} */
      const stats = await get(statsRoute(topic, partitions), signal);
      const clusters = Object.entries(stats.replication);
      replication.hidden = clusters.length === 0;
      links.show(clusters, "");
      return held(() => stats.publishers, (it) => `${it.producerName} ${it.address}`)(search, after, signal);
    },
  });
  page.add(producers.element, replication);
}

/** @param {Page} page @param {Topic} topic @param {number} partitions */
function showPartitions(page, topic, partitions) {
  const indexes = Array.from({ length: partitions }, (_, index) => index);
  /** @type {Column<Activity & {part: Topic, figures: Figures}>[]} */
  const columns = [
    { title: "Partition", kind: "wide", cell: ({ part }) => link(placeOfTopic(part), part.local) },
    { title: "Broker", cell: (it) => (it.figures.loadedTopics ? it.brokers.join(", ") || "This server" : badge("idle")) },
    CLIENTS,
    ...FIGURES,
  ];
  page.add(listing(page, {
    title: "Partitions",
    columns,
    keyOf: (it) => it.part.local,
    none: "",
    async source(search, after, signal) {
      const { items, next } = await held(() => indexes, String)(search, after, signal);
      const rows = items.map(async (index) => {
        const part = partitionOf(topic, index);
        /** @type {Activity} */
        const activity = await get(`geminga/v1/${path("activity", ...partsOf(part))}`, signal);
        return { ...activity, part, figures: activity.total };
      });
      const shown = await Promise.all(rows);
      return { items: shown, next, silentBrokers: [...new Set(shown.flatMap((it) => it.silentBrokers))] };
    },
  }).element);
}

/** @param {Topic} topic @param {number} partitions */
function orders(topic, partitions) {
  const [route, subject] = [topicRoute(topic), fullName(topic)];
  const unload = () => ask({
    verb: "Unload topic",
    subject,
    effect: topic.domain === "persistent"
      ? "Its clients reconnect, and what they had not acknowledged is delivered again. Nothing is lost."
      : "Its clients reconnect, and messages that are on their way are lost.",
    run: () => change("PUT", `${route}/unload`),
    done: "The topic was unloaded",
  });
  const grow = () => {
    const wanted = partitionCount(partitions + 1);
    ask({
      verb: "Add partitions",
      subject,
      effect: "Keys then go to other partitions, which breaks their order once. The count can never be lowered.",
      fields: [field("Partitions in all", wanted)],
      destroys: true,
      run: () => change("POST", `${route}/partitions`, wanted.valueAsNumber),
      done: "The partitions were added",
      then: () => dispatchEvent(new Event("hashchange")),
    });
  };
  const remove = () => {
    const force = h("input", { type: "checkbox" });
    ask({
      verb: "Delete topic",
      subject,
      effect: `Its ${partitions ? "partitions, " : ""}messages, subscriptions, schemas and policies are lost for good.`,
      fields: [field("Disconnect its clients", force)],
      destroys: true,
      typed: topic.local,
      run: () => change("DELETE", `${route}${partitions ? "/partitions" : ""}?force=${force.checked}`),
      done: "The topic was deleted",
      then: () => (location.hash = placeOf(topic.tenant, topic.namespace)),
    });
  };
  return [partitions > 0 && button("Add partitions", grow), button("Unload", unload), !wholeOf(topic) && button("Delete", remove, "danger")];
}

/** @param {Page} page @param {Topic} topic */
export async function showTopic(page, topic) {
  const { tenant, namespace, local } = topic;
  const [whole, isStored] = [wholeOf(topic), topic.domain === "persistent"];
  /** @type {[string, string][]} */
  const trail = [[placeOf(), "Tenants"], [placeOf(tenant), tenant], [placeOf(tenant, namespace), namespace]];
  if (whole) trail.push([placeOfTopic(whole), whole.local]);
  page.heading(local, { trail });
  /** @type {[{partitions: number}, boolean]} */
  const [{ partitions }, isAdmin] = await Promise.all([
    get(`${topicRoute(topic)}/partitions`, page.signal),
    administers(page.caller, tenant, page.signal),
  ]);
  const notes = [partitions > 0 && badge(counted(partitions, "partition")), !isStored && badge("non-persistent", "warn")];
  page.heading(local, { trail, notes, actions: isAdmin ? orders(topic, partitions) : [] });

  /** @param {string} title @param {typeof showProducers} show */
  function ofAllPartitions(title, show) {
    if (partitions <= PARTITIONS_UNASKED_MAX) return show(page, topic, partitions);
    const agree = button("Show them", () => {
      question.remove();
      show(page, topic, partitions);
    });
    const question = card(title, empty(`This would load all ${count(partitions)} partitions. `, agree));
    return page.add(question);
  }

  /** @param {string} tab @param {typeof showLedgers} show */
  function ofOnePartition(tab, show) {
    if (partitions === 0) return show(page, topic);
    const chosen = Number(page.query.get("partition") ?? 0);
    const index = h("input", { type: "number", min: 0, max: partitions - 1, value: chosen, required: true });
    /** @param {Event} event */
    const go = (event) => {
      event.preventDefault();
      if (index.reportValidity()) location.hash = placeOfTopic(topic, { tab, partition: index.valueAsNumber });
    };
    const label = `Partition, 0 to ${count(partitions - 1)}`;
    page.add(h("form", { class: "inline", submit: go, change: go }, field(label, index)));
    return show(page, partitionOf(topic, chosen));
  }

  await page.tabs(placeOfTopic(topic), [
    ["activity", "Activity", () => {
      showActivity(page, partsOf(topic));
      ofAllPartitions("Producers", showProducers);
    }],
    ["subscriptions", "Subscriptions", () => ofAllPartitions("Subscriptions", showSubscriptions)],
    isStored && ["messages", "Messages", () => ofOnePartition("messages", showMessages)],
    partitions > 0 && ["partitions", "Partitions", () => showPartitions(page, topic, partitions)],
    isStored && ["ledgers", "Ledgers", () => ofOnePartition("ledgers", showLedgers)],
    ["schema", "Schema", () => showSchema(page, topic)],
    isAdmin && ["policies", "Policies", () => showPolicies(page, partsOf(whole ?? topic))],
  ]);
}
