// When the page is drawn, and what a screen reader is told.

import { patch } from "console/dom.js";

let view;

export function show(root) {
  view = root;
  redraw();
}

export function redraw() {
  patch(document.getElementById("app"), [view()]);
}

export function announce(words) {
  document.getElementById("announcer").textContent = words;
}

export function focus(id) {
  document.getElementById(id)?.focus();
}
