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
    [part.failure, part.shortage, part.waiting_for, part.without_draft].filter(Boolean).map((detail) => ({
      headline: `Layers ${layers(part.layers)} of ${name} are in trouble on ${part.node}`,
      detail,
    }));
  const isUnwell = ({ state }) => state !== "ready" && state !== "loading";
  return [
    ...Object.entries(NODE_WORDS).flatMap(([state, words]) =>
      nodes.filter((node) => node.state === state).map(({ name }) => ({ headline: `Node ${name} ${words}` })),
    ),
    ...nodes
      .filter(({ state, links }) => state === "alive" && !links)
      .map(({ name }) => ({ headline: `Node ${name} gave no report in time` })),
    ...relays
      .filter(({ connected }) => !connected)
      .map(({ name, address }) => ({
        headline: `Relay ${name} is out of reach`,
        detail: `Its address is ${address}.`,
      })),
    ...deployments.filter(isUnwell).map(({ name, state, reason }) => ({
      headline: `${name} ${state === "failed" ? "has" : "is"} ${state}`,
      detail: reason,
    })),
    ...deployments
      .filter(({ kind, state, pipelines }) => kind === "model" && state === "ready" && pipelines.some(isUnwell))
      .map(({ name, replicas, ready_replicas: ready, reason }) => ({
        headline: `${name} answers on ${ready} of its ${replicas} replicas`,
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

// Faults that last, and that only the journals know of, such as a full disk.
export const standing = () =>
  (recent.value ?? [])
    .filter((each) => each.lasting && !each.mended_s)
    .map(({ headline }) => ({ headline: headline.replace(/\.$/, "") }));

export function failures(status) {
  const present = ({ headline, detail }) =>
    h(
      "li.now",
      {},
      h("header", {}, h("strong", {}, headline), h("small", {}, "now")),
      detail && h("p", {}, prose(detail)),
    );
  const [now, earlier] = [troubles(status).map(present), (recent.value ?? []).map(finding)];
  const list =
    now.length + earlier.length > 0 ? h("ul.failures", {}, now, earlier) : recent.value && empty("None lately.");
  return card("Failures", null, problem(recent.trouble), list);
}

function finding({ kind, node, time_s: timeS, mended_s: mendedS, count, headline, doubt, remedy, ...rest }) {
  const when = [moment(rest.last_s), count > 1 && `${count} times`, mendedS && `mended at ${moment(mendedS)}`];
  const facts = [...rest.evidence, ...rest.consequences];
  return h(
    "li",
    { key: `${kind} ${node} ${Math.round(timeS)}`, class: mendedS ? "over" : rest.lasting && "standing" },
    h("header", {}, h("strong", {}, headline), h("small", {}, when.filter(Boolean).join(" · "))),
    h("p", {}, prose([doubt, remedy].filter(Boolean).join(" "))),
    facts.length + rest.last_lines.length > 0 &&
      h(
        "details",
        {},
        h("summary", {}, "Evidence, with times in UTC"),
        facts.map((fact) => h("p.muted", {}, fact)),
        rest.last_lines.length > 0 && h("pre", {}, rest.last_lines.join("\n")),
      ),
  );
}
