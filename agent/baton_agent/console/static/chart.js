// Line charts. Lines stretch with their box, and labels are plain text beside them, so that they stay legible.

import { h } from "console/dom.js";
import { number, whole } from "console/format.js";

// `points` are `[x, y]`. A y that is not a number breaks the line, and a lone point is drawn as a dot.
function trace(points, [left, right], [bottom, top]) {
  const place = ([x, y]) =>
    `${((100 * (x - left)) / (right - left)).toFixed(2)} ${((100 * (top - y)) / (top - bottom)).toFixed(2)}`;
  const joins = (index) => Number.isFinite(points[index - 1]?.[1]);
  return points
    .map((point, index) => (!Number.isFinite(point[1]) ? "" : joins(index) ? `L${place(point)}` : `M${place(point)}h0`))
    .join("");
}

const highest = (points) => points.reduce((most, [, y]) => (Number.isFinite(y) ? Math.max(most, y) : most), 0);
const canvas = (...content) =>
  h("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": "true" }, content);

export function sparkline(points, span) {
  return h("div.sparkline", {}, canvas(h("path.trace", { d: trace(points, span, [0, highest(points) || 1]) })));
}

// Round numbers from zero to at least `most`.
function ticks(most) {
  const unit = 10 ** Math.floor(Math.log10(most / 4));
  const step = unit * [1, 2, 5, 10].find((factor) => 4 * factor * unit >= most);
  return Array.from({ length: Math.ceil(most / step) + 1 }, (_, index) => index * step);
}

// Each series is `{name, points}`, with steps from 0 to `steps`.
export function curve(label, series, steps) {
  const levels = ticks(highest(series.flatMap(({ points }) => points)) || 1);
  const line = ({ name, points }) => h("path.trace", { class: name, d: trace(points, [0, steps], [0, levels.at(-1)]) });
  const rule = (_, index) => h("path.rule", { d: `M0 ${(100 * index) / (levels.length - 1)}H100` });
  return h(
    "div.curve",
    { role: "img", "aria-label": label },
    h(
      "div.levels",
      {},
      levels.map((level) => h("span", {}, number(level))),
    ),
    canvas(levels.map(rule), series.map(line)),
    h(
      "div.steps",
      {},
      h("span", {}, "0"),
      h(
        "span.legend",
        {},
        series.map(({ name }) => h("span", { class: name }, name)),
      ),
      h("span", {}, `step ${whole(steps)}`),
    ),
  );
}
