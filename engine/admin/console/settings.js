// What is set for a tenant, a namespace or a topic: policies and schemas.

import { path } from "./address.js";
import { get, hasStatus } from "./api.js";
import { badge, card, empty, facts, field, fill, h, muted, name, select } from "./dom.js";
import { indented, moment } from "./format.js";
import { held, listing } from "./listing.js";
import { slot } from "./page.js";

/** @import { Topic } from "./address.js" */
/** @import { Page } from "./page.js" */

/** @param {Page} page @param {string[]} scope A tenant, its namespace, and then a domain and a topic. */
export async function showPolicies(page, scope) {
  const route = `geminga/v1/${path("policies", ...scope)}`;
  /** @type {Record<string, unknown>[]} */
  const [own = {}, applied = {}] = await Promise.all([get(route, page.signal), get(`${route}?applied=true`, page.signal)]);
  const names = Object.keys({ ...own, ...applied }).sort((one, other) => Number(other in own) - Number(one in own));
  page.add(listing(page, {
    title: "Policies",
    columns: [
      { title: "Policy", cell: (policy) => policy },
      { title: "Set", cell: (policy) => (policy in own ? badge("here", "accent") : muted("inherited")) },
      { title: "In force", kind: "wide", cell: (policy) => h("code", {}, name(JSON.stringify(applied[policy] ?? own[policy]))) },
    ],
    keyOf: (policy) => policy,
    source: held(() => names, (policy) => policy),
    none: "No policy applies.",
    isLive: false,
  }).element);
}

/** @param {Page} page @param {Topic} topic */
export async function showSchema(page, topic) {
  const route = `admin/v2/${path("schemas", topic.tenant, topic.namespace, topic.local)}`;
  /** @type {{index: {version: number}[]}} */
  const { index } = await get(`${route}/metadata`, page.signal)
    .catch((error) => (hasStatus(error, 404) ? { index: [] } : Promise.reject(error)));
  if (index.length === 0) {
    page.add(card("Schema", empty("The topic has no schema, so its messages are shown as text or bytes.")));
    return;
  }
  const version = select(index.reverse().map((it) => [String(it.version), String(it.version)]));
  const [notice, shown] = [slot(), h("div", { class: "stack padded" })];
  page.add(card("Schema", h("div", { class: "controls" }, field("Version", version)), notice, shown));
  version.addEventListener("change", page.poll(notice, async (signal) => {
    /** @type {{type: string, timestamp: number, data: string, properties: Record<string, string>}} */
    const { type, timestamp, data, properties } = await get(`${route}/schema/${version.value}`, signal);
    const pairs = Object.entries(properties);
    fill(
      shown,
      facts([
        ["Type", type],
        ["Registered", moment(timestamp)],
        ["Properties", pairs.length > 0 && facts(pairs.map(([key, value]) => [name(key), name(value)]))],
      ]),
      data && h("pre", { tabindex: 0 }, /^\s*[{[]/.test(data) ? indented(data) : data),
    );
  }, () => false));
}
