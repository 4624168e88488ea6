// The picture of nodes and links.

import { h } from "console/dom.js";
import { layers, milliseconds } from "console/format.js";
import { colour, tone } from "console/parts.js";

const WIDTH = 400;
const RADIUS = 21;
const LABEL_HEIGHT = 20;
// Where along its link a label may stand, best first.
const SPOTS = [0.5, 0.4, 0.6, 0.3, 0.7];
const PATHS = ["direct", "relayed", "none"];

// One for each pair that either end has spoken of. Where the ends disagree, the worse path is the one that matters.
function links(status) {
  const found = new Map();
  const isGone = (node) => node.state === "dead" || node.state === "left";
  for (const node of status.nodes) {
    const lost = node.name === status.node ? status.nodes.filter((each) => each.state === "dead") : [];
    for (const link of [...(node.links ?? []), ...lost.map(({ name }) => ({ node: name, path: "none" }))]) {
      const peer = status.nodes.find((each) => each.name === link.node);
      if (!peer || (isGone(peer) && link.path !== "none")) continue;
      const ends = [node.name, peer.name].sort();
      const other = found.get(ends.join("\n"));
      const path = PATHS[Math.max(PATHS.indexOf(link.path), PATHS.indexOf(other?.path))];
      // This node's own figure comes first, since that is the one in the table.
      const [first, second] =
        node.name === status.node ? [link.round_trip_ms, other?.ms] : [other?.ms, link.round_trip_ms];
      found.set(ends.join("\n"), { ends, path, ms: first ?? second });
    }
  }
  return [...found.values()];
}

function layOut(names) {
  const height = names.length <= 2 ? 150 : names.length === 3 ? 250 : names.length <= 6 ? 320 : 420;
  const start = names.length === 2 ? Math.PI : -Math.PI / 2;
  const angles = names.map((_, index) => start + (2 * Math.PI * index) / names.length);
  const spread = (values, low, high) => {
    const [least, most] = [Math.min(...values), Math.max(...values)];
    return values.map((value) => low + (high - low) * (most - least < 0.01 ? 0.5 : (value - least) / (most - least)));
  };
  const xs = spread(angles.map(Math.cos), 75, WIDTH - 75);
  const ys = spread(angles.map(Math.sin), 62, height - 62);
  return { height, places: new Map(names.map((name, index) => [name, { x: xs[index], y: ys[index] }])) };
}

export function topology(status) {
  const { height, places } = layOut(status.nodes.map((node) => node.name));
  const all = links(status);
  const words = ({ path, ms }) =>
    path === "none" ? "no link" : `${path === "relayed" ? "relayed " : ""}${milliseconds(ms)}`;
  const line = (link) => {
    const [from, to] = link.ends.map((name) => places.get(name));
    return h(
      "line.link",
      { class: link.path, x1: from.x, y1: from.y, x2: to.x, y2: to.y },
      h("title", {}, `${link.ends.join(" and ")}: ${words(link)}`),
    );
  };
  const spoken = all.map(
    (link) => `${link.ends.join(" to ")}: ${link.path === "direct" ? "direct " : ""}${words(link)}.`,
  );
  return h(
    "svg.topology",
    { viewBox: `0 0 ${WIDTH} ${height}`, role: "img", "aria-label": ["Nodes and links.", ...spoken].join(" ") },
    all.map(line),
    labels(all, places, status.node, height),
    status.nodes.map((node) => mark(status, node, places.get(node.name), height)),
  );
}

// Labels never cover each other. This node's links choose first, and one that finds no room keeps only its tooltip.
function labels(all, places, own, pictureHeight) {
  const taken = [...places.values()].flatMap(({ x, y }) => [
    { x, y, width: 2 * RADIUS + 8, height: 2 * RADIUS + 8 },
    { x, y: captionY(y, pictureHeight) + y, width: 86, height: 28 },
  ]);
  const isFree = (box) =>
    taken.every(
      ({ x, y, width, height }) =>
        2 * Math.abs(x - box.x) > width + box.width || 2 * Math.abs(y - box.y) > height + box.height,
    );
  return all
    .toSorted((one, other) => other.ends.includes(own) - one.ends.includes(own))
    .map(({ ends, path, ms }) => {
      const words = path === "none" ? "no link" : milliseconds(ms);
      const [from, to] = ends.map((name) => places.get(name));
      const size = { width: 14 + 6.8 * words.length, height: LABEL_HEIGHT };
      const box = SPOTS.map((along) => ({
        x: from.x + along * (to.x - from.x),
        y: from.y + along * (to.y - from.y),
        ...size,
      })).find(isFree);
      if (!box) return null;
      taken.push(box);
      return h(
        "g.link-label",
        { class: path, transform: `translate(${box.x} ${box.y})` },
        h("rect", { x: -size.width / 2, y: -size.height / 2, ...size, rx: size.height / 2 }),
        h("text", { y: 4 }, words),
      );
    });
}

// The middle of a node's two lines of text, which stand on its outer side.
const captionY = (y, height) => (y < height / 2 - 1 ? -1 : 1) * (RADIUS + 22);

function mark(status, node, { x, y }, height) {
  const held = status.deployments.flatMap(({ slices }) => slices.filter((part) => part.node === node.name));
  const work =
    held.length === 1 ? `layers ${layers(held[0].layers)}` : held.length ? `${held.length} slices` : "no slices";
  const isAlive = node.state === "alive";
  return h(
    "g.node",
    { key: node.name, class: tone(node.state), style: colour(status, node.name), transform: `translate(${x} ${y})` },
    h("title", {}, `${node.name}: ${node.state}`),
    h("circle.halo", { r: RADIUS + 4 }),
    h("circle.disc", { r: RADIUS }),
    h("path", {
      d: node.state === "dead" ? "M-7-7 7 7M7-7-7 7" : "M-9-8h18v6h-18zM-9 2h18v6h-18zM-5.5-5h.1M-5.5 5h.1",
    }),
    h(
      "text.name",
      { y: captionY(y, height) - 3 },
      node.name.length > 17 ? `${node.name.slice(0, 7)}…${node.name.slice(-9)}` : node.name,
    ),
    h("text.note", { y: captionY(y, height) + 12 }, isAlive ? work : node.state),
  );
}
