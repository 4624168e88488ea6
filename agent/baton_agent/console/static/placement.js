// Which layers sit where, and their memory against the estimate.

import { h } from "console/dom.js";
import { NONE, bytes, count, estimate, layers, percent, sum, whole } from "console/format.js";
import { colour, nodeName, progress, table } from "console/parts.js";

// A bar for each replica.
export function layerBars(status, slices) {
  const own = (replica) => slices.filter((part) => part.replica === replica);
  return numbers(slices).map((replica) => layerBar(status, own(replica)));
}

const numbers = (slices) => [...new Set(slices.map((part) => part.replica))];

// The start of a slice's row, in a deployment or a plan.
export const sliceKey = (part) => `${part.replica} ${part.layers[0]}`;
export const sliceLabel = ({ replicas }, part) => [
  layers(part.layers),
  replicas > 1 && h("small", {}, `replica ${part.replica}`),
];

function layerBar(status, slices) {
  const piece = ({ node, layers: [first, end] }) =>
    h(
      "span",
      { style: `${colour(status, node)}; flex-grow: ${end - first}; --layers: ${end - first}`, title: node },
      h("b", {}, layers([first, end])),
    );
  const words = slices.map((part) => `${layers(part.layers)} on ${part.node}`).join(", ");
  return h("div.layer-bar", { role: "img", "aria-label": `Layers ${words}` }, slices.map(piece));
}

// For a deployment or a plan.
export function capacity({ slices, context, parallel, draft, cache_type }) {
  const memory = estimate(sum(slices.map((part) => part.estimated_bytes)));
  const replicas = numbers(slices).length;
  const facts = [
    ...(replicas > 1 ? [count(replicas, "replica")] : []),
    count(slices.length, "slice"),
    `context ${whole(context)}`,
    `${parallel} at once${replicas > 1 ? " on each" : ""}`,
    ...(cache_type === "q8_0" ? ["q8_0 cache"] : []),
    `at most ${memory}`,
  ];
  return h("p.muted", {}, [...facts, ...(draft ? [`draft ${draft}`] : [])].join(" · "));
}

export function sliceTable(status, deployment) {
  const row = (part) => ({
    key: sliceKey(part),
    cells: [
      sliceLabel(deployment, part),
      [nodeName(status, part.node), h("small", {}, part.compute)],
      memory(part),
      whole(part.sequences),
      whole(part.restarts),
    ],
  });
  return table(
    `Slices of ${deployment.name}`,
    ["Layers", "Node", "Memory, of its estimate", "Requests", "Restarts"],
    deployment.slices.map(row),
  );
}

// Only the host's memory is measured, so it is set against the host's part of the estimate.
function memory(part) {
  if (part.copied_bytes < part.copy_bytes) {
    return progress(
      `Copying ${bytes(part.copied_bytes)} of ${bytes(part.copy_bytes)}`,
      part.copied_bytes / part.copy_bytes,
    );
  }
  if (part.pid && !part.compute) return progress(`Loading, ${percent(part.loaded_fraction)}`, part.loaded_fraction);
  const onCards = sum(part.cards.map((card) => card.estimated_bytes));
  const onHost = part.estimated_bytes - onCards;
  const share = (part.resident_bytes ?? 0) / onHost;
  return [
    h(
      "span",
      {},
      part.resident_bytes ? bytes(part.resident_bytes) : NONE,
      h("span.muted", {}, ` of ${estimate(onHost)}`),
      share > 1 && " (over)",
    ),
    h("div.meter", { class: share > 1 && "over", style: `--share: ${Math.min(1, share)}` }),
    onCards > 0 && h("small", {}, `and up to ${estimate(onCards)} on ${count(part.cards.length, "card")}`),
  ];
}
