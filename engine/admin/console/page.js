// What all pages share: a heading, tabs, and polling that ends with the page.

import { withQuery } from "./address.js";
import { ApiError, hasStatus, reasonOf } from "./api.js";
import { fill, h, link, name, refill } from "./dom.js";

/** @import { Caller } from "./api.js" */
/** @import { Child } from "./dom.js" */
/** @typedef {[key: string, label: string, show: () => unknown]} Tab */

export const POLL_MS = 2000;

/** A poll rests this many times as long as it took, so that a large cluster is asked less often. */
const REST_FACTOR = 10;
const REST_MAX_MS = 60e3;

/** @param {unknown} error */
export function trouble(error) {
  const headline = hasStatus(error, 401) ? "Sign in to see this"
    : hasStatus(error, 403) ? "Not allowed"
    : hasStatus(error, 404) ? "Not found"
    : hasStatus(error, 0, 502, 503, 504) ? "Unavailable"
    : "That did not work";
  return h("p", { class: "notice bad", role: "alert" }, h("strong", {}, headline), name(reasonOf(error)));
}

/** @param {string[]} brokers Those whose share of some figures is missing. */
export function incomplete(brokers) {
  const text = `No answer from ${brokers.join(", ")}.`;
  return brokers.length > 0 && h("p", { class: "notice warn" }, h("strong", {}, "Incomplete"), text);
}

export class Page {
  #ended = new AbortController();
  #expired;
  #top = h("header", { class: "top" });
  body = h("div", { class: "stack" });
  element = h("main", { tabindex: -1 }, this.#top, this.body);
  signal = this.#ended.signal;

  /**
   * @param {Caller} caller @param {URLSearchParams} query
   * @param {(reason: string) => void} expired Called once the credentials no longer hold.
   */
  constructor(caller, query, expired) {
    this.caller = caller;
    this.query = query;
    this.#expired = expired;
    this.hasBroker = caller.nodeRoles.some((role) => role === "broker" || role === "standalone");
    this.isCluster = !caller.nodeRoles.includes("standalone");
  }

  end() {
    this.#ended.abort();
  }

  /** @param {string} title @param {{trail?: [string, string][], notes?: Child[], actions?: Child[]}} [parts] */
  heading(title, { trail = [], notes = [], actions = [] } = {}) {
    if (!this.signal.aborted) document.title = `${title} · Geminga`;
    const crumbs = trail.map(([href, text]) => link(href, text));
    fill(
      this.#top,
      trail.length > 0 && h("nav", { class: "trail", "aria-label": "Breadcrumb" }, ...crumbs),
      h("div", { class: "title" }, h("h1", {}, name(title)), ...notes, h("div", { class: "actions" }, ...actions)),
    );
  }

  /** @param {Child[]} children */
  add(...children) {
    this.body.append(...children.filter((child) => child instanceof Node));
  }

  /** @param {string} place @param {(Tab | false)[]} offered The first is the default. */
  async tabs(place, offered) {
    const tabs = offered.filter((tab) => tab !== false);
    const chosen = tabs.find(([key]) => key === this.query.get("tab")) ?? tabs[0];
    const links = tabs.map((tab, index) => {
      const href = withQuery(place, { tab: index > 0 && tab[0] });
      return h("a", { href, "aria-current": tab === chosen && "page" }, tab[1]);
    });
    this.#top.append(h("nav", { class: "tabs", "aria-label": "Sections" }, ...links));
    await chosen?.[2]();
  }

  /** @param {Element} slot @param {unknown} error */
  report(slot, error) {
    if (this.signal.aborted) return;
    if (hasStatus(error, 401) && !this.caller.anonymous) this.#expired(reasonOf(error));
    refill(slot, trouble(error));
    if (!(error instanceof ApiError)) reportError(error);
  }

  /**
   * Does `work` now, and again and again while the tab can be seen.
   * @param {Element} slot Shows a failure, or else the notice that `work` returns.
   * @param {(signal: AbortSignal) => Promise<Child | void>} work
   * @param {() => boolean} [repeats]
   * @returns {() => void} Drops the round that is under way, and begins another.
   */
  poll(slot, work, repeats = () => true) {
    let round = new AbortController();
    let [timer, isDue, lastTook] = [0, false, 0];
    const run = async () => {
      clearTimeout(timer);
      round.abort();
      round = new AbortController();
      const signal = AbortSignal.any([this.signal, round.signal]);
      isDue = document.hidden;
      if (isDue || signal.aborted) return;
      const began = performance.now();
      let rest = POLL_MS;
      try {
        const notice = await work(signal);
        if (signal.aborted) return;
        refill(slot, notice ?? null);
        // Neither one slow answer nor the wait for a silent broker says what the work costs.
        const took = notice ? 0 : performance.now() - began;
        rest = Math.min(REST_MAX_MS, Math.max(rest, Math.min(took, lastTook) * REST_FACTOR));
        lastTook = took;
        if (!repeats()) return;
      } catch (error) {
        if (signal.aborted) return;
        this.report(slot, error);
        if (!hasStatus(error, 0, 500, 502, 503, 504)) return;
      }
      timer = setTimeout(run, rest);
    };
    document.addEventListener("visibilitychange", () => isDue && run(), { signal: this.signal });
    // Later, so that the caller has the result of this call by then.
    timer = setTimeout(run);
    return run;
  }
}

/** A place for a notice, which takes no room while it is empty. */
export const slot = () => h("div", { class: "slot" });
