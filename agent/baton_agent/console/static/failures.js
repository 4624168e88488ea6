// What is wrong now, from the status, and what went wrong lately, from the journals.

import { poll } from "console/api.js";
import { administering, feed } from "console/cluster.js";
import { h } from "console/dom.js";
import { layers, moment } from "console/format.js";
import { card, empty, problem, prose } from "console/parts.js";

const recent = feed(() => poll("/console/api/failures"), 10_000, administering("overview"));

const NODE_WORDS = { dead: "is not responding", suspect: "has missed its probes" };

// Nodes come first, since a deployment's trouble often follows from theirs.
export function troubles({ nodes, relays, deployments }) {
  const ofSlice = (name, part) =>
    [part.failure, part.shortage, part.waiting_for, part.without_draft]
      .filter(Boolean)
      .map((detail) => ({
        headline: `Layers ${layers(part.layers)} of ${name} are in trouble on ${part.node}`,
        detail,
      }));
  const isUnwell = ({ state }) => state !== "ready" && state !== "loading";
  return [
    ...nodes
      .filter(({ state }) => state in NODE_WORDS)
      .map(({ name, state }) => ({ headline: `Node ${name} ${NODE_WORDS[state]}` })),
    ...nodes
      .filter(({ state, links }) => state === "alive" && !links)
      .map(({ name }) => ({ headline: `Node ${name} gave no report in time` })),
    ...relays
      .filter(({ connected }) => !connected)
      .map(({ name, address }) => ({
        headline: `Relay ${name} is out of reach`,
        detail: `Its address is ${address}.`,
      })),
    ...deployments
      .filter(isUnwell)
      .map(({ name, state, reason }) => ({
        headline: `${name} ${state === "failed" ? "has" : "is"} ${state}`,
        detail: reason,
      })),
    ...deployments.flatMap(({ name, slices, reason }) =>
      slices.flatMap((part) => ofSlice(name, part)).filter(({ detail }) => !reason?.includes(detail)),
    ),
    ...nodes.flatMap(({ name, problems }) =>
      problems.map((detail) => ({ headline: `Node ${name} reports a problem`, detail })),
    ),
  ];
}

export function failures(status) {
  const present = ({ headline, detail }) =>
    h("li", {}, h("header", {}, h("strong", {}, headline), h("small", {}, "now")), detail && h("p", {}, prose(detail)));
  const past = ({ kind, node, time_s: timeS, headline, remedy, evidence, count, over }) =>
    h(
      "li",
      { key: `${kind} ${node} ${timeS}`, class: over && "over" },
      h(
        "header",
        {},
        h("strong", {}, headline),
        h("small", {}, [moment(timeS), count > 1 && `${count} times`, over && "over"].filter(Boolean).join(" · ")),
      ),
      h("p", {}, prose(remedy)),
      evidence.length > 0 && h("details", {}, h("summary", {}, "Evidence"), h("pre", {}, evidence.join("\n"))),
    );
  const [now, earlier] = [troubles(status).map(present), (recent.value ?? []).map(past)];
  const list =
    now.length + earlier.length > 0 ? h("ul.failures", {}, now, earlier) : recent.value && empty("None lately.");
  return card("Failures", null, problem(recent.trouble), list);
}
