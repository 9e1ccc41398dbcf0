// Where things are: in the console, after the #, and in the admin API.

/** @typedef {{tenant: string, namespace: string, domain: string, local: string}} Topic */
/** @typedef {Record<string, string | number | boolean | null | undefined>} Query */

/** @param {string[]} parts */
export const path = (...parts) => parts.map(encodeURIComponent).join("/");

/** @param {string} base @param {Query} query Empty values are left out. */
export function withQuery(base, query) {
  const pairs = Object.entries(query).filter(([, value]) => value || value === 0);
  const text = new URLSearchParams(pairs.map(([key, value]) => [key, String(value)])).toString();
  return text ? `${base}?${text}` : base;
}

/** @param {string[]} names A tenant, and then its namespace. */
export const placeOf = (...names) => `#/${path("tenants", ...names)}`;

/** @param {Topic} topic */
export const partsOf = (topic) => [topic.tenant, topic.namespace, topic.domain, topic.local];

/** @param {Topic} topic @param {Query} [query] */
export const placeOfTopic = (topic, query = {}) => withQuery(placeOf(...partsOf(topic)), query);

/** @param {string} name In full, with its scheme. @returns {Topic} */
export function parseTopic(name) {
  const [scheme = "", , tenant = "", namespace = "", local = ""] = name.split("/");
  return { tenant, namespace, domain: scheme.slice(0, -1), local };
}

/** @param {Topic} topic */
export const fullName = (topic) => `${topic.domain}://${topic.tenant}/${topic.namespace}/${topic.local}`;

/** @param {Topic} topic @param {number | string} index @returns {Topic} */
export const partitionOf = (topic, index) => ({ ...topic, local: `${topic.local}-partition-${index}` });

/** @param {Topic} topic @returns {Topic | undefined} The topic of which this is a partition. */
export function wholeOf(topic) {
  const local = /^(.+)-partition-(?:0|[1-9]\d{0,8})$/s.exec(topic.local)?.[1];
  return local === undefined ? undefined : { ...topic, local };
}

/** @param {Topic} topic */
export const topicRoute = (topic) => `admin/v2/${path(topic.domain, topic.tenant, topic.namespace, topic.local)}`;

/**
 * Pulsar's API has the name encoded twice. Dots are too, or a browser would resolve `..`.
 * @param {Topic} topic @param {string} name
 */
export function subscriptionRoute(topic, name) {
  return `${topicRoute(topic)}/subscription/${path(path(name).replaceAll(".", "%2E"))}`;
}

/** The present address. Parts that cannot be decoded make it one that no page has. */
export function here() {
  const [, route = "", query = ""] = /^#?\/?([^?]*)\??(.*)$/s.exec(location.hash) ?? [];
  try {
    return { parts: route.split("/").filter(Boolean).map(decodeURIComponent), query: new URLSearchParams(query) };
  } catch {
    return { parts: ["?"], query: new URLSearchParams() };
  }
}

/**
 * Notes a page's state in its address, without drawing it anew.
 * @param {Query} changes
 */
export function remember(changes) {
  const { parts, query } = here();
  history.replaceState(history.state, "", withQuery(`#/${path(...parts)}`, { ...Object.fromEntries(query), ...changes }));
}
