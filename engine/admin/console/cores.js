// How busy each core of each broker is.

import { get } from "./api.js";
import { chart } from "./chart.js";
import { arrange, badge, bar, card, h } from "./dom.js";
import { count, percent, rate } from "./format.js";
import { incomplete, slot } from "./page.js";
import { table } from "./table.js";

/** @import { Page } from "./page.js" */
/** @import { Column } from "./table.js" */

/**
 * @typedef {Record<"busySeconds" | "stalls" | "loadedTopics" | "entriesIn" | "entriesOut", number | null>} Shard
 * @typedef {{broker: string | null, timeMs: number, shards: Shard[]}} NodeLoad
 * @typedef {Shard & Record<"busy" | "rateIn" | "rateOut", number | null> & {index: number}} Core
 */

/** @param {number | null} value @param {(value: number) => string} format */
const known = (value, format) => (value === null ? "–" : format(value));

/** @type {Column<Core>[]} */
const COLUMNS = [
  { title: "Shard", cell: (it) => String(it.index) },
  {
    title: "Busy",
    kind: "wide",
    hint: "The share of time spent running tasks",
    cell: ({ busySeconds, busy }) => busySeconds === null
      ? badge("Not answering", "bad")
      : h("div", { class: "gauge" }, bar(busy ?? 0, "Busy", (busy ?? 0) > 0.85 ? "warn" : ""), known(busy, percent)),
  },
  { title: "Topics", kind: "number", cell: (it) => known(it.loadedTopics, count) },
  { title: "In", kind: "number", hint: "Entries a second", cell: (it) => known(it.rateIn, rate) },
  { title: "Out", kind: "number", hint: "Entries a second", cell: (it) => known(it.rateOut, rate) },
  { title: "Stalls", kind: "number", hint: "Pauses of 10 ms or more, since the start", cell: (it) => known(it.stalls, count) },
];

/** @param {Page} page @param {string} title */
function panel(page, title) {
  const rows = table(`Shards of ${title}`, COLUMNS, (it) => String(it.index));
  const series = ["Mean", "Busiest"];
  const history = chart(page, { title: "Load", unit: "time busy", subject: title, series, format: percent, least: 0.04 });
  /** @type {NodeLoad | undefined} */
  let before;
  return {
    element: h("div", { class: "pair" }, card(title, rows.element), history.element),
    /** @param {NodeLoad} node */
    show(node) {
      const seconds = (node.timeMs - (before?.timeMs ?? Infinity)) / 1000;
      const cores = node.shards.map((shard, index) => {
        /** @param {keyof Shard} counter It falls when the node restarts. */
        const pace = (counter) => {
          const rise = (shard[counter] ?? NaN) - (before?.shards[index]?.[counter] ?? NaN);
          return rise >= 0 && seconds > 0 ? rise / seconds : null;
        };
        const busy = pace("busySeconds");
        return { ...shard, index, busy: busy && Math.min(1, busy), rateIn: pace("entriesIn"), rateOut: pace("entriesOut") };
      });
      before = node;
      rows.show(cores, "This node has no shards.");
      const shares = cores.flatMap((core) => core.busy ?? []);
      if (shares.length > 0) history.add(shares.reduce((sum, part) => sum + part) / shares.length, Math.max(...shares));
    },
  };
}

/** @param {Page} page */
export function showCores(page) {
  page.heading("Cores");
  const [notice, list] = [slot(), h("div", { class: "stack" })];
  page.add(notice, list);
  /** @type {Map<string, ReturnType<typeof panel>>} */
  const panels = new Map();
  page.poll(notice, async (signal) => {
    /** @type {{nodes: NodeLoad[], silentBrokers: string[]}} */
    const { nodes, silentBrokers } = await get("geminga/v1/load", signal);
    arrange(list, nodes.map((node) => {
      const title = node.broker ?? "This node";
      const shown = panels.get(title) ?? panel(page, title);
      panels.set(title, shown);
      shown.show(node);
      return shown.element;
    }));
    return incomplete(silentBrokers);
  });
}
