// Builds elements. A string only ever becomes a text node or an attribute's value.

/** @typedef {Node | string | null | undefined | false} Child */
/** @typedef {Record<string, string | number | boolean | undefined | ((event: Event) => unknown)>} Attributes */

/**
 * @template {Element} E
 * @param {E} element
 * @param {Attributes} attributes A function is a listener for the event of that name.
 * @param {Child[]} children
 */
function furnish(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value === true) element.setAttribute(name, "");
    else if (value !== false && value !== undefined) element.setAttribute(name, String(value));
  }
  fill(element, ...children);
  return element;
}

/** @param {Element} element @param {Child[]} children */
export function fill(element, ...children) {
  element.replaceChildren(...children.filter((it) => it instanceof Node || typeof it === "string"));
}

/**
 * Leaves the element alone if nothing has changed, so that focus and selection stay.
 * @param {Element} element @param {Child[]} children
 */
export function refill(element, ...children) {
  const fresh = element.cloneNode();
  if (!(fresh instanceof Element)) return;
  fill(fresh, ...children);
  if (!fresh.isEqualNode(element)) element.replaceChildren(...fresh.childNodes);
}

/**
 * Puts children in order, and moves none that is in its place.
 * @param {Element} parent @param {Element[]} children
 */
export function arrange(parent, children) {
  const kept = new Set(children);
  for (const child of [...parent.children]) if (!kept.has(child)) child.remove();
  children.forEach((child, index) => {
    const occupant = parent.children[index] ?? null;
    if (occupant !== child) parent.insertBefore(child, occupant);
  });
}

/**
 * @template {keyof HTMLElementTagNameMap} K
 * @param {K} tag @param {Attributes} [attributes] @param {Child[]} children
 */
export function h(tag, attributes = {}, ...children) {
  return furnish(document.createElement(tag), attributes, children);
}

/**
 * @template {keyof SVGElementTagNameMap} K
 * @param {K} tag @param {Attributes} [attributes] @param {Child[]} children
 */
export function svg(tag, attributes = {}, ...children) {
  return furnish(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/**
 * What a user chose. Its spaces show, and its direction does not spill over.
 * @param {string} text
 */
export const name = (text) => h("bdi", { class: "name" }, text);

/** @param {string} href @param {string} text */
export const link = (href, text) => h("a", { href }, name(text));

/** @param {string} text @param {"good" | "warn" | "bad" | "accent" | "plain"} [tone] @param {string} [title] */
export const badge = (text, tone = "plain", title) => h("span", { class: `badge ${tone}`, title }, text);

/** @param {Child[]} children */
export const muted = (...children) => h("span", { class: "muted" }, ...children);

/** @param {string} text @param {() => unknown} click @param {string} [kind] */
export const button = (text, click, kind) => h("button", { type: "button", class: kind, click }, text);

/** @param {string} title @param {Child[]} children */
export function card(title, ...children) {
  return h("section", { class: "card", "aria-label": title }, h("h2", {}, title), ...children);
}

/** @param {Child[]} children */
export const empty = (...children) => h("p", { class: "empty" }, ...children);

/** Stands for what has yet to arrive, until that comes or fails. */
export const loading = () => h("p", { class: "empty loading" }, "Loading…");

/** @param {string} label @param {string} value @param {string} [detail] */
export function tile(label, value, detail = "") {
  const parts = [h("span", {}, label), h("strong", {}, value), h("small", {}, detail)];
  return h("div", { class: "tile", role: "group", "aria-label": label }, ...parts);
}

/** @param {number} share From 0 to 1. @param {string} label @param {string} [tone] */
export function bar(share, label, tone = "") {
  const percent = Math.round(Math.min(1, Math.max(0, share)) * 100);
  const done = h("span", { class: tone });
  done.style.width = `${percent}%`;
  return h("span", { class: "bar", role: "meter", "aria-label": label, "aria-valuenow": percent }, done);
}

/** @param {[Child, Child][]} pairs Those without a value are left out. */
export function facts(pairs) {
  const shown = pairs.filter(([, value]) => value !== undefined && value !== null && value !== false);
  return h("dl", { class: "facts" }, ...shown.flatMap(([term, value]) => [h("dt", {}, term), h("dd", {}, value)]));
}

/** @param {string} label @param {HTMLElement} control @param {string} [hint] */
export function field(label, control, hint) {
  const isBox = control instanceof HTMLInputElement && control.type === "checkbox";
  const [text, note] = [h("span", {}, label), hint && h("small", {}, hint)];
  return isBox ? h("label", { class: "check" }, control, text, note) : h("label", { class: "field" }, text, control, note);
}

/** @param {[string, string][]} options Values and their labels. @param {string} [chosen] */
export function select(options, chosen) {
  return h("select", {}, ...options.map(([value, label]) => h("option", { value, selected: value === chosen }, label)));
}
