// The first tab: is it well, how fast is it, and what runs where.

import { cluster, status as statusFeed } from "console/cluster.js";
import { undeployButton } from "console/deploy.js";
import { h } from "console/dom.js";
import { failures, standing, troubles } from "console/failures.js";
import { NONE, count, milliseconds } from "console/format.js";
import { badge, card, empty, nodeName, problem, prose, table } from "console/parts.js";
import { capacity, layerBars, sliceTable } from "console/placement.js";
import { rates } from "console/rates.js";
import { topology } from "console/topology.js";

export function overview() {
  const status = statusFeed.value;
  if (!status) return problem(statusFeed.trouble) || empty("Asking the cluster…");
  const deployed = status.deployments.map((each) => deployment(status, each));
  const nothing = empty("Nothing is deployed. ", h("a", { href: "#models" }, "Choose a model"), " to serve.");
  return [
    problem(statusFeed.trouble),
    verdict(status),
    rates(),
    h(
      "div.columns",
      {},
      nodes(status),
      h("div.stack", {}, card("Deployments", null, deployed.length ? deployed : nothing), failures(status)),
    ),
  ];
}

function verdict(status) {
  if (cluster.silent || statusFeed.error)
    return h("div.verdict.idle", {}, h("h2", {}, "The cluster's state is not known"));
  // What the status shows is often a standing fault in other words, so the two are not added up.
  const [first, ...others] = [troubles(status), standing()].find((found) => found.length) ?? [];
  const present = status.nodes.filter((node) => node.state !== "left");
  const deployments = status.deployments.filter((each) => each.kind !== "training");
  const facts = [
    `${present.filter((node) => node.state === "alive").length} of ${count(present.length, "node")} alive`,
    `${deployments.filter((each) => each.state === "ready").length} of ${count(deployments.length, "model")} ready`,
  ];
  const headline = first
    ? `${first.headline}${others.length ? `, and ${count(others.length, "more problem")}` : ""}`
    : "The cluster is healthy";
  return h(
    "div.verdict",
    { class: first ? "bad" : "good" },
    h("h2", {}, headline),
    h("p.muted", {}, facts.join(" · ")),
  );
}

function nodes(status) {
  const row = (node) => ({
    key: node.name,
    cells: [
      [nodeName(status, node.name), h("small", {}, node.coordinator ? "coordinator" : node.role)],
      badge(node.state),
      node.name === status.node ? "this node" : (node.path ?? NONE),
      milliseconds(node.round_trip_ms),
    ],
  });
  const relay = ({ name, address, connected }) => ({
    key: name,
    cells: [[name, h("small", {}, `relay at ${address}`)], badge(connected ? "connected" : "out of reach"), NONE, NONE],
  });
  const legend = h(
    "span.legend",
    { "aria-hidden": "true" },
    h("span.direct", {}, "direct"),
    h("span.relayed", {}, "relayed"),
  );
  const rows = [...status.nodes.map(row), ...status.relays.map(relay)];
  return card("Nodes", legend, topology(status), table("Nodes", ["Node", "State", "Path", "Round trip"], rows));
}

function deployment(status, each) {
  return h(
    "article.deployment",
    { key: each.name, "aria-label": each.name },
    h("header", {}, h("h3", {}, each.name), badge(each.state), each.kind !== "training" && undeployButton(each.name)),
    each.kind === "adapter" && h("p.muted", {}, `An adapter, which runs in the slices of ${each.base}.`),
    each.kind === "training" &&
      h("p.muted", {}, h("a", { href: "#training" }, "A fine-tuning job"), ` on ${each.base}.`),
    each.reason && h("p.reason", {}, prose(each.reason)),
    each.rebuilt && !each.reason?.includes(each.rebuilt) && h("p.muted", {}, each.rebuilt),
    each.copies?.short.map(({ reason }) => h("p.muted", {}, prose(reason))),
    each.slices.length > 0 && [capacity(each), layerBars(status, each.slices), sliceTable(status, each)],
  );
}
