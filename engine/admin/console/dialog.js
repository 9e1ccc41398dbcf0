// Asking before a change, and saying that it was made.

import { reasonOf } from "./api.js";
import { button, field, fill, h, name } from "./dom.js";

/** @import { Child } from "./dom.js" */

const TOAST_MS = 4000;

/** @param {string} text */
function toast(text) {
  const element = h("p", { class: "toast", role: "status" }, text);
  document.querySelector(".toast")?.remove();
  document.body.append(element);
  setTimeout(() => element.remove(), TOAST_MS);
}

/**
 * Nothing is sent until the user agrees. A refusal is shown in the dialog, which stays open.
 * @param {object} spec
 * @param {string} spec.verb The title, and the label of the button.
 * @param {string} [spec.subject] The full name of what is changed.
 * @param {string} spec.effect
 * @param {Child[]} [spec.fields]
 * @param {boolean} [spec.destroys]
 * @param {string} [spec.typed] What the user must type first.
 * @param {() => Promise<unknown>} spec.run
 * @param {string} spec.done
 * @param {() => void} [spec.then]
 */
export function ask({ verb, subject, effect, fields = [], destroys = false, typed, run, done, then }) {
  const echo = h("input", { autocomplete: "off", spellcheck: "false" });
  const agree = h("button", { class: destroys ? "danger solid" : "primary" }, verb);
  const cancel = button("Cancel", () => dialog.close());
  const refusal = h("div", { class: "slot" });
  let isRunning = false;
  const arm = () => (agree.disabled = isRunning || (typed !== undefined && echo.value !== typed));
  /** Leaving the page takes it away without closing it. */
  const isShown = () => dialog.open && dialog.isConnected;
  /** @param {Event} event */
  const submit = async (event) => {
    event.preventDefault();
    if (agree.disabled) return;
    isRunning = true;
    arm();
    try {
      await run();
      toast(done);
      if (isShown()) then?.();
      dialog.close();
    } catch (error) {
      if (!isShown()) toast(`${verb} failed: ${reasonOf(error)}`);
      fill(refusal, h("p", { class: "notice bad", role: "alert" }, name(reasonOf(error))));
    }
    isRunning = false;
    arm();
  };
  const form = h(
    "form",
    { submit, input: arm },
    h("h2", {}, verb),
    subject !== undefined && h("p", { class: "subject" }, name(subject)),
    h("p", {}, effect),
    ...fields,
    typed !== undefined && field(`Type “${typed}” to confirm`, echo),
    refusal,
    h("div", { class: "actions" }, cancel, agree),
  );
  /** @type {HTMLDialogElement} */
  const dialog = h("dialog", { "aria-label": verb, close: () => dialog.remove() }, form);
  arm();
  document.body.append(dialog);
  dialog.showModal();
  // So that a stray Enter destroys nothing.
  if (destroys) (typed === undefined ? cancel : echo).focus();
}
