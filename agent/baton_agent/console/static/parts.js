// Small pieces that several views use.

import { h } from "console/dom.js";

const TONES = {
  good: ["alive", "ready", "succeeded", "connected"],
  busy: ["loading", "running", "queued", "validating_files"],
  warn: ["suspect", "restarting", "waiting", "paused"],
  bad: ["dead", "failed", "damaged", "out of reach"],
};

export const tone = (state) => Object.keys(TONES).find((name) => TONES[name].includes(state)) ?? "idle";
export const badge = (state) => h("span.badge", { class: tone(state) }, state.replaceAll("_", " "));
export const empty = (...words) => h("p.empty", {}, words);
export const problem = (words) => words && h("p.problem", { role: "alert" }, prose(words));
export const logo = () => h("img", { src: document.querySelector("link[rel=icon]").href, alt: "" });

// Baton's own messages put commands between backquotes.
export function prose(words) {
  return words.split(/`([^`\n]+)`/).map((piece, index) => (index % 2 ? h("code", {}, piece) : piece));
}

export function card(title, aside, ...content) {
  return h("section.card", { "aria-label": title }, h("header", {}, h("h2", {}, title), aside), content);
}

// A disabled button would lose the focus, so one that is `busy` only says so and does nothing.
export function button(label, onclick, { busy = false, ...props } = {}) {
  return h(
    "button",
    { type: "button", "aria-disabled": busy && "true", onclick: busy ? null : onclick, ...props },
    label,
  );
}

export function field(label, control, hint) {
  return h("label.field", {}, h("span", {}, label), control, hint && h("small", {}, hint));
}

// Each row is `{key, cells}`. On a narrow screen, a cell shows its column's name.
export function table(label, columns, rows) {
  const cell = (content, index) => h("td", { "data-label": columns[index] }, h("div", {}, content));
  return h(
    "table",
    { "aria-label": label },
    h(
      "thead",
      {},
      h(
        "tr",
        {},
        columns.map((name) => h("th", { scope: "col" }, name)),
      ),
    ),
    h(
      "tbody",
      {},
      rows.map(({ key, cells }) => h("tr", { key }, cells.map(cell))),
    ),
  );
}

export function progress(words, share) {
  return h("label.progress", {}, h("span", {}, words), h("progress", { max: 1, value: share }));
}

// A node has one colour everywhere.
export function colour(status, name) {
  return `--node: var(--series-${
    Math.max(
      0,
      status.nodes.findIndex((node) => node.name === name),
    ) % 6
  })`;
}

export function nodeName(status, name) {
  return h("span.node-name", { style: colour(status, name) }, name);
}
