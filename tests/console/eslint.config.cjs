const MARKUP = ["innerHTML", "outerHTML", "insertAdjacentHTML", "setHTMLUnsafe", "createContextualFragment", "srcdoc"];

module.exports = [
  require("@eslint/js").configs.recommended,
  {
    rules: {
      // tsc finds these, and knows what a browser defines.
      "no-undef": "off",
      "no-shadow": "error",
      "no-var": "error",
      "prefer-const": ["error", { destructuring: "all" }],
      eqeqeq: "error",
      "no-eval": "error",
      "no-new-func": "error",
      "no-restricted-properties": ["error", ...MARKUP.map((property) => ({ property, message: "Build elements with dom.js." }))],
    },
  },
];
