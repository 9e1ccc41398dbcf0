// Numbers, times and payloads as people read them.

const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const SHORT = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

/** @param {number} value */
export const count = (value) => WHOLE.format(value);

/** @param {number} value */
export const brief = (value) => (value < 1 ? String(Number(value.toFixed(2))) : COMPACT.format(value));

/** @param {number} value */
export const rate = (value) => `${brief(value)}/s`;

/** @param {number} value @param {string} one @param {string} [many] */
export const counted = (value, one, many = `${one}s`) => `${count(value)} ${value === 1 ? one : many}`;

/** @param {number} value */
export const entries = (value) => counted(value, "entry", "entries");

/** @param {number} value */
export function bytes(value) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
  const power = Math.min(units.length - 1, Math.floor(Math.log2(Math.max(1, value)) / 10));
  return `${(power ? SHORT : WHOLE).format(value / 1024 ** power)} ${units[power]}`;
}

/** @param {number} ms */
export function duration(ms) {
  if (ms > 0 && ms < 1) return `${SHORT.format(ms * 1000)} µs`;
  if (ms < 1000) return `${SHORT.format(ms)} ms`;
  if (ms < 120e3) return `${SHORT.format(ms / 1000)} s`;
  return ms < 7200e3 ? `${count(ms / 60e3)} min` : `${count(ms / 3600e3)} h`;
}

/** @param {number} share */
export const percent = (share) => `${Math.round(share * 100)}%`;

/**
 * In the browser's zone, as `2027-01-31T09:05:00.000`. A producer may claim any number.
 * @param {number} ms
 */
export function localTime(ms) {
  const local = new Date(ms - new Date(ms).getTimezoneOffset() * 60e3);
  return local.getUTCFullYear() < 10000 ? local.toISOString().slice(0, -1) : String(ms);
}

/** @param {number} ms */
export const clock = (ms) => localTime(ms).slice(11, 19);

/** @param {number} ms 0 for never. */
export const moment = (ms) => (ms ? localTime(ms).slice(0, 19).replace("T", " ") : "–");

/** Deeper levels are indented no further, so that the text cannot grow by the square. */
const INDENT_MAX = 16;

/**
 * Lays JSON out without parsing it: large integers keep their digits, and a cut end does no harm.
 * @param {string} json
 */
export function indented(json) {
  let [text, depth, inString] = ["", 0, false];
  const line = () => `\n${"  ".repeat(Math.max(0, Math.min(depth, INDENT_MAX)))}`;
  for (let at = 0; at < json.length; at += 1) {
    const char = json.charAt(at);
    if (inString) {
      text += char === "\\" ? char + json.charAt((at += 1)) : char;
      inString = char !== '"';
    } else if (char === "{" || char === "[") {
      const isEmpty = json.charAt(at + 1) === (char === "{" ? "}" : "]");
      depth += isEmpty ? 0 : 1;
      text += char + (isEmpty ? json.charAt((at += 1)) : line());
    } else if (char === "}" || char === "]") {
      depth -= 1;
      text += line() + char;
    } else if (char === ",") {
      text += char + line();
    } else if (char.trim()) {
      text += char === ":" ? ": " : char;
      inString = char === '"';
    }
  }
  return text;
}

/** @param {string} binary A character for each byte. */
export const hex = (binary) => [...binary].map((it) => it.charCodeAt(0).toString(16).padStart(2, "0")).join(" ");

/** @param {string} binary A character for each byte. */
export function hexDump(binary) {
  const lines = [];
  for (let at = 0; at < binary.length; at += 16) {
    const part = binary.slice(at, at + 16);
    lines.push(`${at.toString(16).padStart(6, "0")}  ${hex(part).padEnd(47)}  ${part.replace(/[^ -~]/g, ".")}`);
  }
  return lines.join("\n");
}
