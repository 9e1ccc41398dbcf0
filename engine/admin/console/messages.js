// Looking through a topic's messages. It makes and moves no subscription.

import { partsOf, path, remember, withQuery } from "./address.js";
import { get } from "./api.js";
import { arrange, badge, button, card, facts, field, fill, h, loading, muted, name, select } from "./dom.js";
import { bytes, hex, hexDump, indented, localTime, moment } from "./format.js";
import { PAGE_ITEMS, pager } from "./listing.js";
import { slot } from "./page.js";

/** @import { Query, Topic } from "./address.js" */
/** @import { Page } from "./page.js" */

/**
 * @typedef {object} Message
 * @property {string} id
 * @property {number} publishTime
 * @property {number | null} [eventTime]
 * @property {number | null} deliverAtTime
 * @property {string} producer
 * @property {string | null} replicatedFrom
 * @property {number | null} schemaVersion
 * @property {number | null} chunks
 * @property {boolean} encrypted
 * @property {string} [key]
 * @property {string} [keyBase64]
 * @property {[string, string][]} [properties]
 * @property {number} size
 * @property {"json" | "text" | "base64"} format
 * @property {string} value
 * @property {boolean} truncated
 * @property {string} [problem]
 */

const PREVIEW_CHARS = 240;
const PROPERTIES_MAX = 500;

/** @param {Message} message */
function summary(message) {
  const start = message.value.slice(0, PREVIEW_CHARS);
  return h(
    "summary",
    {},
    h("code", {}, message.id),
    muted(moment(message.publishTime)),
    name((message.key ?? message.keyBase64 ?? "").slice(0, PREVIEW_CHARS)),
    h(
      "span",
      {},
      message.encrypted && badge("encrypted", "warn"),
      message.chunks !== null && badge(message.problem ? "chunk" : `${message.chunks} chunks`),
      message.chunks === null && message.problem !== undefined && badge("undecoded", "bad"),
      h("code", {}, name(message.format === "base64" ? hex(atob(start)) : start)),
    ),
    muted(bytes(message.size)),
  );
}

/** @param {Message} message @param {() => unknown} [showMore] */
function particulars(message, showMore) {
  const { format, value, problem, properties = [] } = message;
  const text = format === "json" ? indented(value) : format === "base64" ? hexDump(atob(value)) : value;
  const isCut = message.truncated || properties.length > PROPERTIES_MAX;
  return [
    problem !== undefined && h("p", { class: "notice warn" }, h("strong", {}, "Shown as it is stored"), name(problem)),
    h("pre", { tabindex: 0, class: format }, text || muted("Empty")),
    isCut && h("p", { class: "notice" }, `Only a part is shown, of ${bytes(message.size)}.`, showMore && button("Show more", showMore)),
    facts([
      ["Published", localTime(message.publishTime).replace("T", " ")],
      ["Event time", message.eventTime ? moment(message.eventTime) : null],
      ["Deliver at", message.deliverAtTime ? moment(message.deliverAtTime) : null],
      ["Producer", name(message.producer)],
      ["From cluster", message.replicatedFrom && name(message.replicatedFrom)],
      ["Key", message.key !== undefined && name(message.key)],
      ["Key, in Base64", message.keyBase64 !== undefined && name(message.keyBase64)],
      ["Schema version", message.schemaVersion !== null && String(message.schemaVersion)],
      ["Properties", properties.length > 0 && facts(properties.slice(0, PROPERTIES_MAX).map(([key, it]) => [name(key), name(it)]))],
    ]),
  ];
}

/** @param {Page} page @param {Topic} topic A plain one, or a partition. */
export function showMessages(page, topic) {
  const { query } = page;
  const order = select([["newest", "Newest first"], ["oldest", "Oldest first"]], query.get("order") ?? "");
  const view = select([["", "By schema"], ["littleEndian", "By schema, little-endian"], ["raw", "As bytes"]], query.get("view") ?? "");
  const from = h("input", { placeholder: "ledger:entry", pattern: String.raw`\s*\d+:\d+(:\d+)?\s*`, value: query.get("from") ?? "" });
  const time = h("input", { type: "datetime-local", step: 1 });
  const follow = h("input", { type: "checkbox" });
  const asked = Number(query.get("time"));
  time.value = asked ? localTime(asked).slice(0, 19) : "";
  const [notice, list, none] = [slot(), h("div", { class: "messages" }), loading()];
  const pages = pager(page, "from", () => {
    from.value = pages.cursor;
    reload();
  });
  /** @type {Map<string, HTMLElement>} */
  let rows = new Map();

  /** @param {Query} where @param {AbortSignal} signal @returns {Promise<{messages: Message[], next: string | null}>} */
  function read(where, signal) {
    const how = view.value ? { [view.value]: true } : {};
    return get(withQuery(`geminga/v1/${path("messages", ...partsOf(topic))}`, { order: order.value, ...how, ...where }), signal);
  }

  /** @param {Message} message */
  function row(message) {
    const inside = h("div", { class: "stack" });
    const showMore = async () => {
      try {
        const [whole] = (await read({ from: message.id, limit: 1 }, page.signal)).messages;
        fill(inside, ...(whole?.id === message.id ? particulars(whole) : [muted("It is no longer stored.")]));
      } catch (error) {
        page.report(notice, error);
      }
    };
    const toggle = () => inside.hasChildNodes() || fill(inside, ...particulars(message, showMore));
    return h("details", { toggle }, summary(message), inside);
  }

  /** The whole of the chosen second is included, in either order. */
  const timeMs = () => time.value && new Date(time.value).getTime() + (order.value === "newest" ? 999 : 0);
  const reload = page.poll(notice, async (signal) => {
    const start = pages.cursor ? { from: pages.cursor } : { time: timeMs() };
    const { messages, next } = await read({ ...start, limit: PAGE_ITEMS }, signal);
    rows = new Map(messages.map((message) => [message.id, rows.get(message.id) ?? row(message)]));
    arrange(list, [...rows.values()]);
    none.classList.remove("loading");
    none.hidden = messages.length > 0;
    none.textContent = pages.cursor || time.value
      ? "There are no messages from there on."
      : "The topic stores no messages. Those that every subscription has acknowledged stay only as long as its retention says.";
    pages.arrive(next);
  }, () => follow.checked && !pages.cursor);

  /** @param {Event} event */
  function apply(event) {
    event.preventDefault();
    if (!from.reportValidity()) return;
    if (event.target === follow && follow.checked) [order.value, from.value, time.value] = ["newest", "", ""];
    else if (event.target !== view) follow.checked &&= event.type === "submit";
    if (event.target === time) from.value = "";
    if (event.target === from) time.value = "";
    remember({ order: order.value, view: view.value, time: timeMs() });
    if (event.target === view) rows = new Map();
    pages.restart(from.value.trim());
  }

  const controls = h(
    "form",
    { class: "controls", change: apply, submit: apply },
    field("Order", order),
    field("From id", from),
    field("From time", time),
    field("Show", view),
    field("Follow", follow),
    h("button", {}, "Refresh"),
  );
  const titles = h("div", { class: "titles", "aria-hidden": "true" }, ...["Id", "Published", "Key", "Value", "Size"].map((it) => h("span", {}, it)));
  page.add(card("Messages", controls, notice, titles, list, none, pages.element));
}
