// A live line chart. The server keeps no history, so it shows what this tab has seen.

import { badge, card, fill, h, refill, svg } from "./dom.js";
import { clock } from "./format.js";
import { POLL_MS } from "./page.js";

/** @import { Page } from "./page.js" */
/** @typedef {{at: number, values: (number | null)[]}} Sample */

const SPAN_MIN_MS = 60e3;
const SPAN_MAX_MS = 10 * 60e3;
const HISTORIES_MAX = 64;
const [HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [160, 58, 10, 10, 22];

/** @type {Map<string, Sample[]>} The least recently used comes first. */
const histories = new Map();

export const forgetHistories = () => histories.clear();

/** @param {string} key */
function historyOf(key) {
  const samples = histories.get(key) ?? [];
  histories.delete(key);
  histories.set(key, samples);
  for (const old of [...histories.keys()].slice(0, -HISTORIES_MAX)) histories.delete(old);
  return samples;
}

/** @param {number} least The first of 1, 2, 5, 10, 20... that reaches it is returned. */
function round(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return power * ([1, 2, 5].find((factor) => factor * power >= least) ?? 10);
}

/**
 * How long after a sample the next is overdue. Polls slow down on a large cluster.
 * @param {Sample[]} samples
 */
function patience(samples) {
  const gaps = samples.slice(1).map((sample, index) => sample.at - (samples[index]?.at ?? 0));
  return 3 * Math.max(POLL_MS, gaps.sort((one, other) => one - other)[(gaps.length - 1) >> 1] ?? 0);
}

/**
 * @param {Page} page
 * @param {object} spec
 * @param {string} spec.title
 * @param {string} spec.unit
 * @param {string} spec.subject Charts of one title and subject share their history.
 * @param {string[]} spec.series
 * @param {(value: number) => string} spec.format
 * @param {number} spec.least The axis reaches at least this high.
 * @param {string} [spec.whenEmpty]
 */
export function chart(page, { title, unit, subject, series, format, least, whenEmpty = "No figures yet" }) {
  const samples = historyOf(`${title} ${subject}`);
  const plot = svg("svg", { height: HEIGHT, role: "img", "aria-label": `${title}, ${unit}` });
  const [legend, state] = [h("div", { class: "legend" }), h("div", { class: "tools" })];
  const element = card(title, state, plot, legend);
  element.classList.add("chart");
  /** @type {number | undefined} */
  let pointer;

  function draw() {
    const [width, last, overdue] = [plot.clientWidth, samples.at(-1), patience(samples)];
    const isStale = last !== undefined && Date.now() - last.at > overdue;
    element.classList.toggle("stale", isStale);
    refill(state, isStale ? badge(`Stale since ${clock(last.at)}`, "warn") : h("small", {}, unit));
    if (width === 0) return;
    const end = last && !isStale ? last.at : Date.now();
    const span = Math.min(SPAN_MAX_MS, Math.max(SPAN_MIN_MS, end - (samples[0]?.at ?? end)));
    const seen = samples.filter((sample) => sample.at >= end - span);
    const peak = Math.max(least, ...seen.flatMap((sample) => sample.values.map((value) => value ?? 0)));
    const step = round(peak / 4);
    const steps = Math.ceil(peak / step - 1e-9);
    /** @param {number} at */
    const x = (at) => LEFT + (1 - (end - at) / span) * (width - LEFT - RIGHT);
    /** @param {number} value */
    const y = (value) => TOP + (1 - value / (steps * step)) * (HEIGHT - TOP - BOTTOM);

    const marks = [];
    for (let index = 0; index <= steps; index += 1) {
      const level = y(index * step);
      marks.push(svg("line", { class: "grid", x1: LEFT, x2: width - RIGHT, y1: level, y2: level }));
      marks.push(svg("text", { x: LEFT - 8, y: level + 4, "text-anchor": "end" }, format(index * step)));
    }
    const tick = [15e3, 30e3, 60e3, 120e3].find((ms) => (ms / span) * (width - LEFT) >= 75) ?? 300e3;
    for (let at = Math.ceil((end - span) / tick) * tick; x(at) < width - 28; at += tick) {
      marks.push(svg("text", { x: x(at), y: HEIGHT - 4, "text-anchor": "middle" }, clock(at)));
    }
    series.forEach((_, index) => {
      for (const run of runs(seen, index, overdue)) {
        const points = run.map(([at, value]) => `${x(at).toFixed(1)},${y(value).toFixed(1)}`).join("L");
        const [from = 0, to = 0] = [run[0]?.[0], run.at(-1)?.[0]];
        const area = `M${x(from)},${y(0)}L${points}L${x(to)},${y(0)}z`;
        marks.push(svg("path", { class: `area s${index}`, d: area }));
        marks.push(svg("path", { class: `line s${index}`, d: `M${points}h0` }));
      }
    });
    const aim = pointer ?? width;
    /** @param {Sample} sample */
    const distance = (sample) => Math.abs(x(sample.at) - aim);
    const read = seen.toSorted((one, other) => distance(one) - distance(other))[0];
    read?.values.forEach((value, index) => {
      if (value !== null) marks.push(svg("circle", { class: `dot s${index}`, cx: x(read.at), cy: y(value), r: 3 }));
    });
    if (seen.every((sample) => sample.values.every((value) => value === null))) {
      marks.push(svg("text", { x: (LEFT + width) / 2, y: y(step / 2) + 4, "text-anchor": "middle" }, whenEmpty));
    }
    if (read && pointer !== undefined) {
      marks.push(svg("line", { class: "rule", x1: x(read.at), x2: x(read.at), y1: TOP, y2: y(0) }));
    }
    fill(plot, ...marks);
    const keys = series.map((label, index) => {
      const value = read?.values[index] ?? null;
      return h("span", { class: `key s${index}` }, label, h("strong", {}, value === null ? "–" : format(value)));
    });
    refill(legend, ...keys, read && pointer !== undefined && h("small", {}, clock(read.at)));
  }

  plot.addEventListener("pointermove", (event) => {
    pointer = event.clientX - plot.getBoundingClientRect().left;
    draw();
  });
  plot.addEventListener("pointerleave", () => {
    pointer = undefined;
    draw();
  });
  const resizes = new ResizeObserver(draw);
  resizes.observe(plot);
  const ticker = setInterval(() => document.hidden || draw(), POLL_MS);
  page.signal.addEventListener("abort", () => {
    resizes.disconnect();
    clearInterval(ticker);
  });
  return {
    element,
    samples,
    /** @param {(number | null)[]} values One for each series. Null leaves a gap. */
    add(...values) {
      samples.push({ at: Date.now(), values });
      while (Date.now() - (samples[0]?.at ?? Infinity) > SPAN_MAX_MS) samples.shift();
      draw();
    },
  };
}

/**
 * One series in unbroken stretches: no line is drawn through a time of which nothing is known.
 * @param {Sample[]} samples @param {number} index @param {number} overdue
 */
function runs(samples, index, overdue) {
  /** @type {[number, number][][]} */
  const all = [];
  let previous = -Infinity;
  for (const { at, values } of samples) {
    const value = values[index] ?? null;
    if (value !== null && at - previous > overdue) all.push([]);
    if (value !== null) all.at(-1)?.push([at, value]);
    previous = value === null ? -Infinity : at;
  }
  return all;
}
