// A topic's subscriptions and their consumers, and what operators do to them.

import { fullName, placeOfTopic, subscriptionRoute, topicRoute } from "./address.js";
import { change, get } from "./api.js";
import { ask } from "./dialog.js";
import { badge, button, field, h, muted, name, select } from "./dom.js";
import { bytes, count, entries, moment, rate } from "./format.js";
import { held, listing } from "./listing.js";
import { slot } from "./page.js";

/** @import { Topic } from "./address.js" */
/** @import { Page } from "./page.js" */
/** @import { Column } from "./table.js" */

/**
 * @typedef {{address: string, clientVersion: string, connectedSince: string}} Origin
 * @typedef {Origin & {consumerName: string, msgRateOut: number, unackedMessages: number, availablePermits: number,
 *   blockedConsumerOnUnackedMsgs: boolean}} Consumer
 * @typedef {{type: string, isDurable: boolean, isReplicated: boolean, msgBacklog: number, backlogSize: number,
 *   msgDelayed: number, unackedMessages: number, msgRateOut: number, blockedSubscriptionOnUnackedMsgs: boolean,
 *   activeConsumerName?: string, consumers: Consumer[]}} Subscription
 */

/** @type {Column<Origin>[]} */
export const ORIGIN = [
  { title: "Address", cell: (it) => it.address.replace(/^\//, "") },
  { title: "Client", cell: (it) => h("span", { class: "clipped", title: it.clientVersion }, it.clientVersion) },
  { title: "Since", cell: (it) => moment(Date.parse(it.connectedSince)) },
];

/** @param {Topic} topic @param {number} partitions */
export const statsRoute = (topic, partitions) => topicRoute(topic) + (partitions ? "/partitioned-stats?perPartition=false" : "/stats");

/** @param {Topic} topic @param {() => void} then */
function create(topic, then) {
  const called = h("input", { required: true });
  const start = select([["latest", "The next message"], ["earliest", "The oldest stored message"]]);
  ask({
    verb: "Create subscription",
    subject: fullName(topic),
    effect: "Messages are kept for it until it acknowledges them.",
    fields: [field("Name", called), field("Starts at", start)],
    run: () => change("PUT", subscriptionRoute(topic, called.value), start.value),
    done: "The subscription was created",
    then,
  });
}

/**
 * @param {Topic} topic @param {number} partitions @param {string} subscription
 * @param {() => Subscription | undefined} latest @param {() => void} then
 */
function orders(topic, partitions, subscription, latest, then) {
  const route = subscriptionRoute(topic, subscription);
  const common = { subject: `${subscription} on ${fullName(topic)}`, destroys: true, then };
  const backlog = () => entries(latest()?.msgBacklog ?? 0);
  const skip = () => {
    const number = h("input", { type: "number", min: 1, max: Number.MAX_SAFE_INTEGER, value: 1, required: true });
    ask({
      ...common,
      verb: "Skip entries",
      effect: `The oldest of its backlog of ${backlog()} are acknowledged, and no consumer gets them. A batch is one entry.`,
      fields: [field("Entries", number)],
      run: () => change("POST", `${route}/skip/${number.valueAsNumber}`),
      done: "The entries were skipped",
    });
  };
  const clear = () => ask({
    ...common,
    verb: "Clear backlog",
    effect: `Its whole backlog, ${backlog()} just now, is acknowledged. No consumer gets those messages.`,
    run: () => change("POST", `${route}/skip_all`),
    done: "The backlog was cleared",
  });
  const reset = () => {
    const time = h("input", { type: "datetime-local", step: 1, required: true, disabled: true });
    const target = select([["oldest", "The oldest stored message"], ["time", "A time"]]);
    target.addEventListener("change", () => (time.disabled = target.value !== "time"));
    ask({
      ...common,
      verb: "Reset position",
      effect: "Its consumers reconnect. They get every message from there on, even those they had acknowledged, and none before.",
      fields: [field("Move to", target), field("Published at or after", time, "In this browser's time zone")],
      run: () => change("POST", `${route}/resetcursor/${time.disabled ? 0 : new Date(time.value).getTime()}`),
      done: "The subscription was moved",
    });
  };
  const remove = () => {
    const force = h("input", { type: "checkbox" });
    ask({
      ...common,
      verb: "Delete subscription",
      effect: `Its position and its backlog, ${backlog()} just now, are lost for good.`,
      fields: [field("Disconnect its consumers", force)],
      run: () => change("DELETE", `${route}?force=${force.checked}`),
      done: "The subscription was deleted",
    });
  };
  const isStored = topic.domain === "persistent";
  return [
    isStored && partitions === 0 && button("Skip", skip),
    isStored && button("Reset", reset),
    isStored && button("Clear", clear),
    button("Delete", remove, "danger"),
  ];
}

/** @param {Page} page @param {Topic} topic @param {number} partitions */
export function showSubscriptions(page, topic, partitions) {
  /** @type {Map<string, Subscription>} */
  let all = new Map();
  const [notice, isStored] = [slot(), topic.domain === "persistent"];

  /** @param {string} subscription */
  async function peek(subscription) {
    try {
      /** @type {{cursors: Record<string, {markDeletePosition: string}>}} */
      const { cursors } = await get(`${topicRoute(topic)}/internalStats`, page.signal);
      const [ledger = 0, entry = -1] = cursors[subscription]?.markDeletePosition?.split(":").map(Number) ?? [];
      location.hash = placeOfTopic(topic, { tab: "messages", order: "oldest", from: `${Math.max(0, ledger)}:${entry + 1}` });
    } catch (error) {
      page.report(notice, error);
    }
  }

  /** @type {Column<[string, Subscription]>[]} */
  const columns = [
    {
      title: "Subscription",
      kind: "wide",
      cell: ([called, it]) => [
        name(called),
        !it.isDurable && badge("not durable"),
        it.isReplicated && badge("replicated"),
        it.blockedSubscriptionOnUnackedMsgs && badge("blocked", "bad", "Too many messages are unacknowledged"),
      ],
    },
    { title: "Type", cell: ([, it]) => (it.consumers.length > 0 ? it.type : muted("–")) },
    { title: "Consumers", kind: "number", cell: ([, it]) => count(it.consumers.length) },
    { title: "Out", kind: "number", hint: "Messages a second", cell: ([, it]) => rate(it.msgRateOut) },
    {
      title: "Backlog",
      kind: "number",
      hint: "Entries. A batch is one",
      cell: ([, it]) => [count(it.msgBacklog), it.msgBacklog > 0 && muted(` (${bytes(it.backlogSize)})`)],
    },
    { title: "Delayed", kind: "number", cell: ([, it]) => count(it.msgDelayed) },
    {
      title: "Actions",
      kind: "actions",
      cell: ([called]) => [
        isStored && partitions === 0 && button("Peek", () => peek(called)),
        ...orders(topic, partitions, called, () => all.get(called), () => reload()),
      ],
    },
  ];
  /** @type {Column<Consumer & {subscription: string, type: string, isActive: boolean}>[]} */
  const ofConsumers = [
    {
      title: "Consumer",
      kind: "wide",
      cell: (it) => [
        name(it.consumerName),
        it.isActive && badge("active", "good"),
        it.blockedConsumerOnUnackedMsgs && badge("blocked", "bad", "Too many messages are unacknowledged"),
      ],
    },
    { title: "Subscription", kind: "wide", cell: (it) => name(it.subscription) },
    { title: "Out", kind: "number", hint: "Messages a second", cell: (it) => rate(it.msgRateOut) },
    {
      title: "Unacked",
      kind: "number",
      hint: "Only Shared and Key_Shared subscriptions count them",
      cell: (it) => (it.type.endsWith("Shared") ? count(it.unackedMessages) : muted("–")),
    },
    { title: "Permits", kind: "number", hint: "Messages that it has room for", cell: (it) => count(it.availablePermits) },
    ...ORIGIN,
  ];
  const consumers = () => [...all].flatMap(([subscription, { type, activeConsumerName, consumers: attached }]) =>
    attached.map((it) => ({ ...it, subscription, type, isActive: type === "Failover" && !partitions && it.consumerName === activeConsumerName })));
  const makeLists = () => [
    listing(page, {
      title: "Subscriptions",
      columns,
      keyOf: ([called]) => called,
      source: held(() => [...all], ([called]) => called),
      none: "The topic has no subscriptions, so no messages are kept for any consumer.",
      isLive: false,
      action: isStored && button("New subscription", () => create(topic, reload), "primary"),
    }),
    listing(page, {
      title: "Consumers",
      columns: ofConsumers,
      keyOf: (_, index) => String(index),
      source: held(consumers, (it) => `${it.consumerName} ${it.subscription} ${it.address}`),
      none: "No consumer is attached.",
      prefix: "consumer-",
      isLive: false,
    }),
  ];
  /** @type {ReturnType<typeof makeLists> | undefined} */
  let lists;
  page.add(notice);
  /** @type {() => void} */
  const reload = page.poll(notice, async (signal) => {
    all = new Map(Object.entries((await get(statsRoute(topic, partitions), signal)).subscriptions));
    if (!lists) page.add(...(lists = makeLists()).map((it) => it.element));
    lists.forEach((it) => it.reload());
  });
}
