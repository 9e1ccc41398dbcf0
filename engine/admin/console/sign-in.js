// The form that asks for a token or a password.

import { keepCredentials, reasonOf, whoIs } from "./api.js";
import { button, field, fill, h, name } from "./dom.js";

/** @import { Caller } from "./api.js" */

/** @param {string} text */
const base64 = (text) => btoa(String.fromCharCode(...new TextEncoder().encode(text)));

/**
 * @param {string | undefined} reason Why the last credentials no longer do.
 * @param {(caller: Caller) => void} enter
 * @param {() => void} [cancel] If there is an anonymous role to go back to.
 */
export function signInForm(reason, enter, cancel) {
  const token = h("input", { type: "password", autocomplete: "off" });
  const user = h("input", { autocomplete: "username", spellcheck: "false" });
  const password = h("input", { type: "password", autocomplete: "current-password" });
  const refusal = h("div", { class: "slot" });
  /** @param {string} text */
  const refuse = (text) => fill(refusal, h("p", { class: "notice bad", role: "alert" }, name(text)));

  /** @param {Event} event */
  async function submit(event) {
    event.preventDefault();
    // A token that is copied from a terminal may be broken over lines.
    const bearer = token.value.replace(/^\s*Bearer\s/i, "").replace(/\s/g, "");
    if (!bearer && !user.value) return refuse("Give a token, or a user and a password.");
    if (/[^!-~]/.test(bearer)) return refuse("That is not a token: it has characters that none has.");
    const authorization = bearer ? `Bearer ${bearer}` : `Basic ${base64(`${user.value}:${password.value}`)}`;
    try {
      const caller = await whoIs(authorization);
      if (caller.anonymous) return refuse(`This server does not take ${bearer ? "tokens" : "passwords"}.`);
      keepCredentials(authorization);
      return enter(caller);
    } catch (error) {
      return refuse(reasonOf(error));
    }
  }

  if (reason) refuse(reason);
  const form = h(
    "form",
    { class: "card", submit },
    h("h1", {}, h("img", { src: "console/icon.svg", alt: "" }), "Sign in to Geminga"),
    !isSecureContext && h("p", { class: "notice warn" }, "This connection is not encrypted: others on the network can read what you enter."),
    field("Token", token),
    h("p", { class: "or" }, "or"),
    field("User", user),
    field("Password", password),
    refusal,
    h("div", { class: "actions" }, cancel && button("Cancel", cancel), h("button", { class: "primary" }, "Sign in")),
    h("small", {}, "They are kept for this tab alone. A browser that has a client certificate is signed in by that."),
  );
  return h("main", { class: "gate" }, form);
}
