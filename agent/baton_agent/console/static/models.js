// The tab of stored models.

import { status, stored } from "console/cluster.js";
import { deployButton, rollout, undeployButton } from "console/deploy.js";
import { h } from "console/dom.js";
import { NONE, bytes, count, whole } from "console/format.js";
import { badge, card, empty, nodeName, problem, prose, table } from "console/parts.js";

const COLUMNS = ["Model", "Size", "Context", "Stored on", "State", "Actions"];

export function models() {
  if (!stored.value || !status.value) return problem(stored.trouble) || empty("Asking the cluster…");
  const { models: all, unasked } = stored.value;
  return card(
    "Stored models",
    h("span.muted", {}, prose("Add one with `baton import` or `baton pull`")),
    problem(stored.trouble),
    all.length ? table("Stored models", COLUMNS, all.map(row)) : empty("The store is empty."),
    unasked.length > 0 && h("p.reason", {}, `${unasked.join(", ")} could not be asked, so some models may be missing.`),
  );
}

function row(model) {
  const deployment = status.value.deployments.find(({ name }) => name.toLowerCase() === model.name.toLowerCase());
  const kind = model.base
    ? [`adapter of ${model.base}`]
    : [model.architecture, model.format, model.layers && count(model.layers, "layer"), model.embeds && "embeddings"];
  return {
    key: `${model.name} ${model.digest} ${model.problem}`,
    cells: [
      [
        h("strong", {}, model.name),
        h("small", {}, kind.filter(Boolean).join(" · ")),
        model.problem && h("p.reason", {}, prose(model.problem)),
      ],
      bytes(model.size_bytes),
      model.max_context_tokens ? whole(model.max_context_tokens) : NONE,
      model.nodes.map((name) => nodeName(status.value, name)),
      [badge(deployment?.state ?? (model.problem ? "damaged" : "stored")), rollout(model.name)],
      h(
        "div.actions",
        {},
        !model.problem && deployButton(model, deployment),
        deployment && undeployButton(deployment.name),
      ),
    ],
  };
}
