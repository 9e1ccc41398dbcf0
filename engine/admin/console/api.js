// Requests to the admin API, with this tab's credentials.

import { path } from "./address.js";

/**
 * @typedef {object} Caller
 * @property {string | null} role Null while authentication is off.
 * @property {boolean} anonymous
 * @property {boolean} superuser
 * @property {boolean} readsMetrics
 * @property {string} cluster
 * @property {string[]} nodeRoles
 * @property {string} version
 */

const CREDENTIALS = "geminga.authorization";

/** Longer than a broker waits for an object store. */
const READ_PATIENCE_MS = 30e3;

export class ApiError extends Error {
  /** @param {number} status 0 if there was no answer. @param {string} reason */
  constructor(status, reason) {
    super(reason);
    this.status = status;
  }
}

/** @param {unknown} error @param {number[]} statuses */
export const hasStatus = (error, ...statuses) => error instanceof ApiError && statuses.includes(error.status);

/** @param {unknown} error */
export const reasonOf = (error) => (error instanceof Error ? error.message : String(error));

/** @type {Map<string, boolean>} */
const adminOf = new Map();

export const hasCredentials = () => sessionStorage.getItem(CREDENTIALS) !== null;

/** @param {string | null} authorization The header's value. */
export function keepCredentials(authorization) {
  adminOf.clear();
  if (authorization === null) sessionStorage.removeItem(CREDENTIALS);
  else sessionStorage.setItem(CREDENTIALS, authorization);
}

/**
 * @param {string} method @param {string} route Relative, so that any path may lead to the console.
 * @param {{body?: unknown, signal?: AbortSignal, authorization?: string | null}} options
 * @returns {Promise<any>}
 */
async function request(method, route, { body, signal, authorization = sessionStorage.getItem(CREDENTIALS) }) {
  const headers = new Headers({ "X-Geminga-Forward": "true" });
  if (authorization !== null) headers.set("Authorization", authorization);
  const json = body === undefined ? undefined : JSON.stringify(body);
  let answer, text;
  try {
    answer = await fetch(route, { method, headers, body: json, signal, cache: "no-store", redirect: "error" });
    text = await answer.text();
  } catch {
    const doubt = method === "GET" ? "" : ", so the change may or may not have been made";
    throw new ApiError(0, `The server did not answer${doubt}`);
  }
  const isJson = answer.headers.get("Content-Type")?.startsWith("application/json");
  const value = isJson && text ? JSON.parse(text) : null;
  if (!answer.ok) throw new ApiError(answer.status, value?.reason ?? `The server answered ${answer.status}`);
  return value;
}

/** @param {string} route @param {AbortSignal} signal */
export function get(route, signal) {
  return request("GET", route, { signal: AbortSignal.any([signal, AbortSignal.timeout(READ_PATIENCE_MS)]) });
}

/** @param {"PUT" | "POST" | "DELETE"} method @param {string} route @param {unknown} [body] */
export const change = (method, route, body) => request(method, route, { body });

/** @param {string | null} [authorization] Instead of the tab's. @returns {Promise<Caller>} */
export function whoIs(authorization) {
  return request("GET", "geminga/v1/caller", { authorization, signal: AbortSignal.timeout(READ_PATIENCE_MS) });
}

/**
 * It only decides what is offered: the server judges each request.
 * @param {Caller} caller @param {string} tenant @param {AbortSignal} signal
 */
export async function administers(caller, tenant, signal) {
  if (caller.superuser || adminOf.get(tenant)) return true;
  try {
    await get(`admin/v2/${path("tenants", tenant)}`, signal);
  } catch (error) {
    if (hasStatus(error, 401, 403)) return false;
    throw error;
  }
  adminOf.set(tenant, true);
  return true;
}
