// Live rates, from the differences between the nodes' counters.

import { poll } from "console/api.js";
import { sparkline } from "console/chart.js";
import { administering, feed } from "console/cluster.js";
import { h } from "console/dom.js";
import { number, percent, seconds, sum, whole } from "console/format.js";
import { problem } from "console/parts.js";

const SHOWN_S = 120;
const RATE_S = 10;

const COUNTERS = {
  generated: (each) => each.generated_tokens,
  prompt: (each) => each.prompt_tokens,
  cached: (each) => each.cached_tokens,
  accepted: (each) => each.accepted_guesses,
  rejected: (each) => each.rejected_guesses,
  firstTokens: (each) => each.first_token_s.count,
  firstTokenS: (each) => each.first_token_s.sum,
};

// What each counter gained between two readings. A node counts only if it answered both in the same life.
export function gains(before, now) {
  const pairs = Object.entries(now.nodes)
    .filter(([name, node]) => node && before.nodes[name]?.started_s === node.started_s)
    .flatMap(([name, node]) =>
      Object.entries(node.deployments).map(([model, each]) => [each, before.nodes[name].deployments[model]]),
    );
  const gain = (read) => sum(pairs.map(([each, earlier]) => Math.max(0, read(each) - (earlier ? read(earlier) : 0))));
  return Object.fromEntries(Object.entries(COUNTERS).map(([name, read]) => [name, gain(read)]));
}

const figures = feed(() => poll("/console/api/figures"), 2000, administering());
let previous = null;
let intervals = [];

figures.changed = () => {
  if (figures.error) return;
  const [now, atS] = [figures.value, performance.now() / 1000];
  const queues = Object.values(now.nodes).flatMap((node) => Object.values(node?.queues ?? {}));
  const [running, waiting] = ["running", "waiting"].map((name) => sum(queues.map((queue) => queue[name])));
  // After a long gap, what was gained cannot be given a time.
  const earlier = previous && atS - previous.atS < RATE_S ? previous : { now, atS };
  intervals = intervals.filter((each) => each.atS > atS - SHOWN_S);
  intervals.push({ atS, tookS: atS - earlier.atS, running, waiting, ...gains(earlier.now, now) });
  previous = { now, atS };
};

// Each has a function of `total`, which adds a counter up over the tile's seconds.
const TILES = [
  ["Output", "tokens/s", RATE_S, number, (total) => total("generated") / total("tookS")],
  ["Prompts", "tokens/s", RATE_S, number, (total) => total("prompt") / total("tookS")],
  ["First token", "mean", SHOWN_S, seconds, (total) => total("firstTokenS") / total("firstTokens")],
  ["Cache hits", "of prompts", SHOWN_S, percent, (total) => total("cached") / total("prompt")],
  ["Guesses", "accepted", SHOWN_S, percent, (total) => total("accepted") / (total("accepted") + total("rejected"))],
];

function totalOver(endS, lengthS) {
  const within = intervals.filter(({ atS }) => endS - lengthS < atS && atS <= endS);
  return (name) => sum(within.map((each) => each[name]));
}

export function rates() {
  const last = intervals.at(-1);
  const endS = last?.atS ?? 0;
  const tile = (name, value, unit, level) =>
    h(
      "div.tile",
      { role: "group", "aria-label": name },
      h("span.muted", {}, name),
      h("p", {}, h("strong", {}, value), " ", h("small", {}, unit)),
      sparkline(
        intervals.map((each) => [each.atS, level(each)]),
        [Math.min(intervals[0]?.atS ?? 0, endS - 3 * RATE_S), endS],
      ),
    );
  const tiles = TILES.map(([name, unit, lengthS, format, figure]) =>
    tile(name, format(figure(totalOver(endS, lengthS))), unit, ({ atS }) => figure(totalOver(atS, lengthS))),
  );
  const requests = tile(
    "Requests",
    whole(last?.running),
    last?.waiting ? `and ${whole(last.waiting)} waiting` : "running",
    (each) => each.running + each.waiting,
  );
  return [problem(figures.trouble), h("section.tiles", { "aria-label": "Live rates" }, requests, tiles)];
}
