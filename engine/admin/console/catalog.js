// Tenants, their namespaces, and the topics in those.

import { CLIENTS, FIGURES, LOADED, showActivity } from "./activity.js";
import { parseTopic, path, placeOf, placeOfTopic, topicRoute } from "./address.js";
import { administers, change } from "./api.js";
import { ask } from "./dialog.js";
import { badge, button, field, h, link, muted, name, select } from "./dom.js";
import { counted } from "./format.js";
import { listing, served } from "./listing.js";
import { showPolicies } from "./settings.js";
import { partitionCount } from "./topic.js";

/** @import { Figures } from "./activity.js" */
/** @import { Page } from "./page.js" */
/** @import { Column } from "./table.js" */

/** @typedef {{name: string, figures: Figures}} Item */

/** @param {{name: string}} item */
const keyOf = (item) => item.name;

/** A browser would resolve one or two dots alone, and so send the request somewhere else. */
const partName = () => h("input", { required: true, pattern: String.raw`(?!\.\.?$)[\w=:.\-]+`, spellcheck: "false" });
const PART_HINT = "Letters, digits and - _ = : .";

/** @param {string} kind @param {string} subject @param {string} route @param {string} above */
function deletion(kind, subject, route, above) {
  const force = h("input", { type: "checkbox" });
  ask({
    verb: `Delete ${kind}`,
    subject,
    effect: `Its policies and grants are lost for good. Unless you tick the box, the ${kind} must be empty.`,
    fields: [field("Also delete every topic in it, with all messages, and disconnect the clients", force)],
    destroys: true,
    typed: subject,
    run: () => change("DELETE", `${route}?force=${force.checked}`),
    done: `The ${kind} was deleted`,
    then: () => (location.hash = above),
  });
}

/** @param {Page} page */
function createTenant(page) {
  const [called, admins] = [partName(), h("input", { spellcheck: "false" })];
  const record = () => ({
    adminRoles: admins.value.split(",").map((role) => role.trim()).filter(Boolean),
    allowedClusters: [page.caller.cluster],
  });
  ask({
    verb: "Create tenant",
    effect: "A tenant holds namespaces, and has admins of its own.",
    fields: [field("Name", called, PART_HINT), field("Admin roles", admins, "With commas between them")],
    run: () => change("PUT", `admin/v2/${path("tenants", called.value)}`, record()),
    done: "The tenant was created",
    then: () => (location.hash = placeOf(called.value)),
  });
}

/** @param {Page} page @param {string} [tenant] Only those in it are listed at first. */
function showGrants(page, tenant) {
  /** @type {Column<{name: string, level: string, actions: string[]}>[]} */
  const columns = [
    {
      title: "Name",
      kind: "wide",
      cell: (it) => link(it.level === "topic" ? placeOfTopic(parseTopic(it.name)) : placeOf(...it.name.split("/")), it.name),
    },
    { title: "Level", cell: (it) => it.level },
    { title: "You may", cell: (it) => it.actions.join(", ") },
  ];
  const [source, none] = [served("geminga/v1/grants", false), "Your role has no grants."];
  if (tenant !== undefined && !page.query.has("grant-search")) page.query.set("grant-search", tenant);
  page.add(listing(page, { title: "Your grants", columns, keyOf, source, none, prefix: "grant-", isLive: false }).element);
}

/** @param {Page} page */
export function showTenants(page) {
  const { superuser } = page.caller;
  page.heading("Tenants");
  /** @type {Column<Item & {adminRoles: string[]}>[]} */
  const columns = [
    { title: "Tenant", kind: "wide", cell: (it) => link(placeOf(it.name), it.name) },
    { title: "Admins", kind: "wide", cell: (it) => (it.adminRoles.length > 0 ? name(it.adminRoles.join(", ")) : muted("–")) },
    LOADED,
    ...FIGURES,
  ];
  page.add(listing(page, {
    title: "Tenants",
    columns,
    keyOf,
    source: served("geminga/v1/tenants"),
    none: superuser ? "There are no tenants." : "Your role administers no tenant.",
    action: superuser && button("New tenant", () => createTenant(page), "primary"),
  }).element);
  if (!superuser) showGrants(page);
}

/**
 * A grant on a tenant opens its namespaces, but does not list them.
 * @param {Page} page @param {string} tenant
 */
function showToGuest(page, tenant) {
  const called = partName();
  /** @param {Event} event */
  const submit = (event) => {
    event.preventDefault();
    location.hash = placeOf(tenant, called.value);
  };
  page.add(
    h("p", { class: "notice" }, "Only the tenant's admins may list its namespaces."),
    h("form", { class: "inline", submit }, field("Namespace", called), h("button", {}, "Open")),
  );
  showGrants(page, tenant);
}

/** @param {Page} page @param {string} tenant */
export async function showTenant(page, tenant) {
  const remove = () => deletion("tenant", tenant, `admin/v2/${path("tenants", tenant)}`, placeOf());
  page.heading(tenant, { trail: [[placeOf(), "Tenants"]], actions: [page.caller.superuser && button("Delete", remove, "danger")] });
  if (!(await administers(page.caller, tenant, page.signal))) return showToGuest(page, tenant);
  const create = () => {
    const called = partName();
    ask({
      verb: "Create namespace",
      subject: tenant,
      effect: "A namespace holds topics, which share its policies.",
      fields: [field("Name", called, PART_HINT)],
      run: () => change("PUT", `admin/v2/${path("namespaces", tenant, called.value)}`),
      done: "The namespace was created",
      then: () => (location.hash = placeOf(tenant, called.value)),
    });
  };
  /** @type {Column<Item>[]} */
  const columns = [
    { title: "Namespace", kind: "wide", cell: (it) => link(placeOf(...it.name.split("/")), it.name.slice(tenant.length + 1)) },
    LOADED,
    ...FIGURES,
  ];
  const namespaces = () => listing(page, {
    title: "Namespaces",
    columns,
    keyOf,
    source: served(`geminga/v1/${path("namespaces", tenant)}`),
    none: "The tenant has no namespaces.",
    action: button("New namespace", create, "primary"),
  });
  return page.tabs(placeOf(tenant), [
    ["namespaces", "Namespaces", () => page.add(namespaces().element)],
    ["activity", "Activity", () => showActivity(page, [tenant])],
    ["policies", "Policies", () => showPolicies(page, [tenant])],
  ]);
}

/** @param {string} tenant @param {string} namespace */
function createTopic(tenant, namespace) {
  const called = h("input", { required: true, pattern: String.raw`(?!\.\.?$)[^\/]+`, spellcheck: "false" });
  const domain = select([["persistent", "Persistent"], ["non-persistent", "Non-persistent: nothing is stored"]]);
  const partitions = partitionCount(0);
  const topic = () => ({ tenant, namespace, domain: domain.value, local: called.value });
  ask({
    verb: "Create topic",
    subject: `${tenant}/${namespace}`,
    effect: "One core serves a plain topic. Partitions spread it over cores and brokers.",
    fields: [field("Name", called, "Anything but a slash"), field("Partitions", partitions, "0 for a plain topic"), field("Kind", domain)],
    run: () => partitions.valueAsNumber
      ? change("PUT", `${topicRoute(topic())}/partitions`, partitions.valueAsNumber)
      : change("PUT", topicRoute(topic())),
    done: "The topic was created",
    then: () => (location.hash = placeOfTopic(topic())),
  });
}

/** @param {Item & {partitions: number}} item */
function topicCell({ name: full, partitions, figures }) {
  const topic = parseTopic(full);
  return [
    link(placeOfTopic(topic), topic.local),
    partitions > 0 && badge(counted(partitions, "partition")),
    topic.domain !== "persistent" && badge(topic.domain, "warn"),
    figures.loadedTopics === 0 && badge("idle", "plain", "It is not in memory, so it has no figures. Opening it loads it"),
  ];
}

/** @param {Page} page @param {string} tenant @param {string} namespace */
export async function showNamespace(page, tenant, namespace) {
  /** @type {[string, string][]} */
  const trail = [[placeOf(), "Tenants"], [placeOf(tenant), tenant]];
  page.heading(namespace, { trail });
  const isAdmin = await administers(page.caller, tenant, page.signal);
  const remove = () => deletion("namespace", `${tenant}/${namespace}`, `admin/v2/${path("namespaces", tenant, namespace)}`, placeOf(tenant));
  page.heading(namespace, { trail, actions: [isAdmin && button("Delete", remove, "danger")] });
  const topics = () => listing(page, {
    title: "Topics",
    columns: [{ title: "Topic", kind: "wide", cell: topicCell }, CLIENTS, ...FIGURES],
    keyOf,
    source: served(`geminga/v1/${path("topics", tenant, namespace)}`),
    none: "The namespace has no topics.",
    action: isAdmin && button("New topic", () => createTopic(tenant, namespace), "primary"),
  });
  await page.tabs(placeOf(tenant, namespace), [
    ["topics", "Topics", () => page.add(topics().element)],
    ["activity", "Activity", () => showActivity(page, [tenant, namespace])],
    isAdmin && ["policies", "Policies", () => showPolicies(page, [tenant, namespace])],
  ]);
}
