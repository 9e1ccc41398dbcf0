// Finds out who is looking, draws the frame, and shows the page that the address names.

import { showActivity } from "./activity.js";
import { here } from "./address.js";
import { ApiError, hasCredentials, hasStatus, keepCredentials, reasonOf, whoIs } from "./api.js";
import { showBookies } from "./bookies.js";
import { showNamespace, showTenant, showTenants } from "./catalog.js";
import { forgetHistories } from "./chart.js";
import { showCores } from "./cores.js";
import { badge, button, fill, h, name, svg } from "./dom.js";
import { POLL_MS, Page, slot, trouble } from "./page.js";
import { signInForm } from "./sign-in.js";
import { showTopic } from "./topic.js";

/** @import { Caller } from "./api.js" */

const THEME = "geminga.theme";

/** @type {{key: string, label: string, icon: string, isOffered: (page: Page) => boolean}[]} */
const SECTIONS = [
  { key: "overview", label: "Overview", icon: "M2 10h3l2.5-6 4 12 2.5-6h4", isOffered: (it) => it.hasBroker && it.caller.readsMetrics },
  { key: "tenants", label: "Tenants", icon: "M10 3l8 4-8 4-8-4zM2 10.5l8 4 8-4M2 14l8 4 8-4", isOffered: (it) => it.hasBroker },
  { key: "cores", label: "Cores", icon: "M5 5h10v10H5zM8 2v3m4-3v3M8 15v3m4-3v3M2 8h3m-3 4h3m10-4h3m-3 4h3", isOffered: (it) => it.caller.readsMetrics },
  { key: "bookies", label: "Bookies", icon: "M3 3h14v6H3zM3 11h14v6H3zM6 6h1m-1 8h1", isOffered: (it) => it.isCluster && it.caller.superuser },
];

/** @type {Page | undefined} */
let current;

/** @param {Page} page @param {string[]} parts */
function show(page, [section, ...names]) {
  const [tenant, namespace, domain, local] = names;
  if (section === "overview" && !tenant) {
    page.heading("Overview", { notes: [badge(page.caller.cluster, "accent")] });
    return showActivity(page, []);
  }
  if (section === "cores" && !tenant) return showCores(page);
  if (section === "bookies" && !tenant) return showBookies(page);
  // A browser would resolve these in a request's path, which would then name something else.
  if (section === "tenants" && !names.some((part) => part === "." || part === "..")) {
    if (!tenant) return showTenants(page);
    if (!namespace) return showTenant(page, tenant);
    if (!domain) return showNamespace(page, tenant, namespace);
    const isDomain = domain === "persistent" || domain === "non-persistent";
    if (isDomain && local && names.length === 4) return showTopic(page, { tenant, namespace, domain, local });
  }
  page.heading("Geminga");
  throw section ? new ApiError(404, "The console has no such page") : new ApiError(403, "Your role may see nothing of this node");
}

function switchTheme() {
  const { dataset } = document.documentElement;
  const isDark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = isDark ? "light" : "dark";
  localStorage.setItem(THEME, dataset.theme);
}

/** @param {Page} page @param {string | undefined} section */
function sidebar(page, section) {
  const { role, anonymous, cluster, version } = page.caller;
  const links = SECTIONS.filter((it) => it.isOffered(page)).map(({ key, label, icon }) => {
    const picture = svg("svg", { viewBox: "0 0 20 20", "aria-hidden": "true" }, svg("path", { d: icon }));
    return h("a", { href: `#/${key}`, "aria-current": key === section && "page" }, picture, label);
  });
  const signOut = () => {
    keepCredentials(null);
    start();
  };
  return h(
    "aside",
    {},
    button("Skip to content", () => page.element.focus(), "skip"),
    h("a", { class: "brand", href: "#/" }, h("img", { src: "console/icon.svg", alt: "" }), "Geminga"),
    h("nav", { "aria-label": "Main" }, ...links),
    h(
      "footer",
      {},
      h("p", { class: "who" }, role === null ? "No authentication" : name(role)),
      h("small", {}, name(cluster), ` · ${version}`),
      h(
        "div",
        {},
        button("Theme", switchTheme),
        anonymous ? button("Sign in", () => signIn(undefined, start)) : hasCredentials() && button("Sign out", signOut),
      ),
    ),
  );
}

/** @param {Caller} caller */
async function open(caller) {
  const [{ parts, query }, isFirst] = [here(), current === undefined];
  const wasOnTab = document.activeElement?.closest(".tabs");
  current?.end();
  const page = (current = new Page(caller, query, signIn));
  if (parts.length === 0) parts.push(...SECTIONS.filter((it) => it.isOffered(page)).slice(0, 1).map((it) => it.key));
  const toast = document.querySelector(".toast");
  fill(document.body, sidebar(page, parts[0]), page.element, toast);
  if (!isFirst) page.element.focus();
  scrollTo(0, 0);
  try {
    await show(page, parts);
    const tab = page.element.querySelector(".tabs [aria-current]");
    if (wasOnTab && tab instanceof HTMLElement) tab.focus();
  } catch (error) {
    const notice = slot();
    page.add(notice, hasStatus(error, 0, 500, 502, 503, 504) && h("div", {}, button("Try again", () => open(caller))));
    page.report(notice, error);
  }
}

/** Nothing of what the last caller saw is left for the next. */
function leave() {
  current?.end();
  current = undefined;
  forgetHistories();
}

/** @param {string} [reason] @param {() => void} [cancel] */
function signIn(reason, cancel) {
  leave();
  keepCredentials(null);
  document.title = "Sign in · Geminga";
  fill(document.body, signInForm(reason, open, cancel));
  document.querySelector("input")?.focus();
}

async function start() {
  leave();
  try {
    open(await whoIs());
  } catch (error) {
    if (hasStatus(error, 401)) return signIn(hasCredentials() ? reasonOf(error) : undefined);
    fill(document.body, h("main", { class: "gate" }, trouble(error)));
    setTimeout(start, POLL_MS);
  }
}

const theme = localStorage.getItem(THEME);
if (theme) document.documentElement.dataset.theme = theme;
addEventListener("hashchange", () => current && open(current.caller));
start();
