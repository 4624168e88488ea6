// Deploying, with the plan shown first, and undeploying.

import { Refusal, ask, explain, lines, request } from "console/api.js";
import { refreshAll, status, stored } from "console/cluster.js";
import { h } from "console/dom.js";
import { bytes, estimate, percent } from "console/format.js";
import { button, field, nodeName, problem, progress, prose, table } from "console/parts.js";
import { capacity, layerBars, sliceKey, sliceLabel } from "console/placement.js";
import { announce, focus, redraw } from "console/screen.js";

const TYPING_MS = 350;
// A browser opens six connections to a host. Each deploy holds one, and the polling and the chat need the rest.
const MOST_FOLLOWED = 3;

const rollouts = new Map(); // by model: `{words, share}` while it goes on, and `{error}` if it failed
let asked = null; // what the dialog is open for

export function deployButton(model, deployment) {
  const verb = deployment ? "Redeploy" : "Deploy";
  const onclick = () => {
    open({ view: deployForm, model, deployment });
    preview();
  };
  const busy = Boolean(rollouts.get(model.name)?.words);
  return button(verb, onclick, { busy, class: !deployment && "primary", "aria-label": `${verb} ${model.name}` });
}

export function undeployButton(name) {
  return button("Undeploy", () => open({ view: undeployForm, name }), { "aria-label": `Undeploy ${name}` });
}

export function rollout(name) {
  const { words, share, error } = rollouts.get(name) ?? {};
  return words ? progress(words, share) : problem(error);
}

export function dialogs() {
  const onclose = ({ target }) => {
    if (target.open) return; // the event comes late, and it has been opened again
    asked?.planning?.abort();
    asked = null;
    redraw();
  };
  return h("dialog", { id: "dialog", "aria-labelledby": "dialog-title", onclose }, asked?.view(asked));
}

let openings = 0;

function open(question) {
  asked = { ...question, key: ++openings };
  redraw();
  document.getElementById("dialog").showModal();
}

const close = () => document.getElementById("dialog").close();

function form(title, onsubmit, props, content, confirm) {
  const submit = (event) => {
    event.preventDefault();
    onsubmit();
  };
  return h(
    "form",
    { key: asked.key, id: "dialog-form", onsubmit: submit, ...props },
    h("h2", { id: "dialog-title" }, title),
    content,
    problem(asked.error),
    h("div.actions", {}, button("Cancel", close), confirm),
  );
}

function deployForm({ model, deployment, plan, error }) {
  const amount = (label, name, placeholder = "Automatic") =>
    field(label, h("input", { name, type: "number", min: 1, max: 2 ** 31 - 1, placeholder }));
  const mayDraft = (each) =>
    each.name !== model.name && each.format === model.format && !each.embeds && !each.base && !each.problem;
  const drafts = [...new Set(stored.value.models.filter(mayDraft).map(({ name }) => name))];
  const draft = h(
    "select",
    { name: "draft" },
    h("option", { value: "" }, "None"),
    drafts.map((name) => h("option", { key: name, value: name }, name)),
  );
  const cache = h(
    "select",
    { name: "cache" },
    h("option", { value: "" }, "16-bit"),
    h("option", { value: "q8_0" }, "q8_0: half the memory, slower"),
  );
  const options = [
    h(
      "div.fields",
      {},
      amount("Slices", "slices"),
      amount("Context, in tokens", "context"),
      amount("Requests at once", "parallel"),
      amount("Replicas", "replicas", String(deployment?.replicas ?? 1)),
      !model.embeds && field("Draft model", draft),
      !model.embeds && model.format === "gguf" && field("Cache", cache),
    ),
    !model.embeds &&
      h(
        "label.check",
        {},
        h("input", { name: "speculation", type: "checkbox", checked: true }),
        "Guess tokens ahead, where that is quicker",
      ),
  ];
  const content = [
    deployment?.kind === "model" &&
      h("p.muted", {}, "It is deployed already. These settings replace all of the present ones."),
    model.base && h("p.muted", {}, `An adapter runs in the slices of its base, ${model.base}.`),
    !status.value.deployments.some(({ name }) => name === model.base) && options,
    h(
      "div.plan",
      { "aria-live": "polite", hidden: Boolean(error) },
      plan ? planned(plan) : h("p.muted", {}, "Planning…"),
    ),
  ];
  return form(
    `Deploy ${model.name}`,
    deploy,
    { oninput: () => preview(TYPING_MS) },
    content,
    h("button.primary", {}, "Deploy"),
  );
}

function planned(plan) {
  const row = (part) => ({
    key: sliceKey(part),
    cells: [
      sliceLabel(plan, part),
      nodeName(status.value, part.node),
      ...["weights", "cache", "estimated"].map((name) => estimate(part[`${name}_bytes`])),
    ],
  });
  const columns = ["Layers", "Node", "Weights", "Cache", "At most"];
  return [
    plan.slices.length > 0 && [
      capacity(plan),
      layerBars(status.value, plan.slices),
      table("Plan", columns, plan.slices.map(row)),
    ],
    plan.notes.map((note) => h("p.muted", {}, prose(note))),
  ];
}

function order() {
  const { elements } = document.getElementById("dialog-form");
  const { slices, context, parallel, replicas, cache, draft, speculation } = elements;
  const given = (input) => (input?.value ? input.valueAsNumber : null);
  const wishes = { slices: given(slices), context: given(context), parallel: given(parallel) };
  return {
    name: asked.model.name,
    replicas: given(replicas),
    wishes: {
      ...wishes,
      cache: cache?.value || null,
      draft: draft?.value || null,
      speculation: speculation?.checked ?? true,
    },
  };
}

async function preview(delayMs = 0) {
  const question = asked;
  question.planning?.abort();
  const { signal } = (question.planning = new AbortController());
  const isValid = document.getElementById("dialog-form").checkValidity();
  Object.assign(question, { plan: null, error: isValid ? null : "Give whole numbers from 1 up, or leave them out." });
  redraw();
  await new Promise((resolve) => setTimeout(resolve, delayMs));
  if (signal.aborted || !isValid) return;
  try {
    question.plan = await ask("/console/api/plan", { json: order(), signal });
  } catch (error) {
    if (!signal.aborted) question.error = explain(error);
  }
  redraw();
}

async function deploy() {
  if ([...rollouts.values()].filter(({ words }) => words).length >= MOST_FOLLOWED) {
    asked.error = `${MOST_FOLLOWED} deploys are under way. Wait for one to end.`;
    return redraw();
  }
  const json = order();
  const note = (news) => {
    rollouts.set(json.name, news);
    redraw();
  };
  close();
  note({ words: "Planning" });
  try {
    const outcome = await follow(await request("/console/api/deploy", { json }), note);
    note(outcome.withdrawn ? {} : { error: outcome.error });
    if (outcome.ready) announce(`${outcome.ready} is ready.`);
  } catch (error) {
    note({ error: `${explain(error)}${error instanceof Refusal ? "" : " The deploy may be going on."}` });
  }
  refreshAll();
}

// Gives the deploy's last event.
async function follow(response, note) {
  for await (const batch of lines(response)) {
    for (const event of batch.map((line) => JSON.parse(line))) {
      if ("ready" in event || "error" in event) return event;
      if ("waiting" in event) note({ words: "Waiting to load" });
      if ("copied" in event)
        note({ words: `Copying ${bytes(event.copied)} of ${bytes(event.of)}`, share: event.copied / event.of });
      if ("loaded" in event) note({ words: `Loading, ${percent(event.loaded)}`, share: event.loaded });
    }
  }
  throw new Error("it hung up");
}

function undeployForm({ name, busy }) {
  const content = h("p", {}, "Its requests end, and its memory is freed. It stays in the store.");
  return form(
    `Undeploy ${name}?`,
    undeploy,
    {},
    content,
    h("button.danger", { "aria-disabled": busy && "true" }, "Undeploy"),
  );
}

async function undeploy() {
  const question = asked;
  if (question.busy) return;
  Object.assign(question, { busy: true, error: null });
  redraw();
  try {
    await request("/console/api/undeploy", { json: { name: question.name } });
    announce(`${question.name} is undeployed.`);
    if (asked === question) {
      close();
      focus("content"); // its own button is about to go
    }
  } catch (error) {
    Object.assign(question, { busy: false, error: explain(error) });
    redraw();
  }
  refreshAll();
}
