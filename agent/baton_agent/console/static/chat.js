// The chat tab. A model's output is shown as the text that it is.

import { poll } from "console/api.js";
import { cluster, feed, isShown, stored } from "console/cluster.js";
import { converse, forget, turns } from "console/conversation.js";
import { h } from "console/dom.js";
import { bytes, count, seconds } from "console/format.js";
import { button, empty, field, problem } from "console/parts.js";
import { focus, redraw } from "console/screen.js";

const NEAR_END_PX = 80;

let files = [];
let answering = null; // the AbortController of the turn that is open
let frame = null;

// A client's key may allow only one request at a time, so the list is not asked for beside an answer.
const served = feed(
  () => poll("/v1/models"),
  5000,
  () => isShown("chat") && !answering,
);

addEventListener("pagehide", forget);

const element = (id) => document.getElementById(id);

function chatModels() {
  const isMute = (name) => stored.value?.models.some((model) => model.name === name && model.embeds);
  return (served.value?.data ?? []).map(({ id }) => id).filter((name) => !isMute(name));
}

export function chat() {
  const names = chatModels();
  const hint = names.length
    ? "Ask anything, or attach a PDF. The conversation is kept only in this tab."
    : ["No model is deployed. ", cluster.admin && h("a", { href: "#models" }, "Choose one to serve.")];
  return h(
    "form.card.talk",
    { onsubmit: send, onkeydown: stopOnEscape },
    h(
      "header",
      {},
      h(
        "select",
        { name: "model", "aria-label": "Model", required: true },
        names.map((name) => h("option", { key: name, value: name }, name)),
      ),
      button("Settings", toggleSettings, { "aria-expanded": String(showsSettings), "aria-controls": "settings" }),
      button("New chat", restart),
    ),
    settings(),
    h(
      "div.transcript",
      { id: "transcript", role: "log", "aria-label": "Conversation", "aria-busy": answering && "true", tabindex: 0 },
      turns.length ? turns.map(exchange) : served.value && empty(hint),
    ),
    problem(served.trouble),
    composer(),
  );
}

function stopOnEscape({ key }) {
  if (key === "Escape") answering?.abort();
}

let showsSettings = false;

function toggleSettings() {
  showsSettings = !showsSettings;
  redraw();
}

// A browser cannot point at a wrong value that is hidden.
function reveal() {
  if (!showsSettings) toggleSettings();
}

function settings() {
  const amount = (name, props) =>
    h("input", { name, type: "number", placeholder: "Default", oninvalid: reveal, ...props });
  return h(
    "div.fields",
    { id: "settings", hidden: !showsSettings },
    field("System message", h("textarea", { name: "system", rows: 1 })),
    field("Temperature", amount("temperature", { min: 0, max: 2, step: "any" })),
    field("Most tokens", amount("max_tokens", { min: 1 })),
  );
}

function exchange({ prompt, documents, model, answer, reasoning, note, error, speed, isOpen }) {
  const figures =
    !isOpen &&
    speed &&
    `${count(speed.tokens, "token")} in ${seconds(speed.totalS)}, the first after ${seconds(speed.firstS)}.`;
  return [
    h(
      "div.said.user",
      {},
      h("span.unseen", {}, "You: "),
      documents.map(({ file }) => h("span.chip", {}, file.name)),
      h("p", { dir: "auto" }, prompt),
    ),
    h(
      "div.said.assistant",
      { class: isOpen && "open" },
      h("small", {}, model),
      reasoning && h("details", {}, h("summary", {}, "Thinking"), h("p", { dir: "auto" }, reasoning)),
      h("p.answer", { dir: "auto" }, answer),
      problem(error),
      h("small", {}, [note, figures].filter(Boolean).join(" ")),
    ),
  ];
}

function composer() {
  const onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    event.target.form.requestSubmit();
  };
  const onchange = ({ target }) => {
    files = [...files, ...target.files];
    target.value = "";
    redraw();
  };
  const chip = (file) => {
    const remove = () => {
      files = files.filter((each) => each !== file);
      redraw();
      focus("prompt");
    };
    return h(
      "span.chip",
      {},
      `${file.name} · ${bytes(file.size)}`,
      button("×", remove, { "aria-label": `Remove ${file.name}` }),
    );
  };
  const stopOrSend = () => (answering ? answering.abort() : element("prompt").form.requestSubmit());
  return h(
    "div.composer",
    {},
    files.length > 0 && h("div.chips", {}, files.map(chip)),
    h("textarea", {
      id: "prompt",
      rows: 2,
      "aria-label": "Message",
      placeholder: "Write a message",
      dir: "auto",
      onkeydown,
    }),
    h(
      "div.actions",
      {},
      h("input", { id: "picker", type: "file", multiple: true, hidden: true, onchange }),
      button("Attach a PDF", () => element("picker").click(), { title: "A PDF or a text file" }),
      h("small", {}, "Enter sends. Shift+Enter starts a line."),
      button(answering ? "Stop" : "Send", stopOrSend, { class: answering ? "danger" : "primary" }),
    ),
  );
}

async function send(event) {
  event.preventDefault();
  const { model, system, temperature, max_tokens: most, prompt } = event.target.elements;
  if (answering || !prompt.value.trim()) return;
  const given = (input) => (input.value ? input.valueAsNumber : null);
  const asked = {
    model: model.value,
    system: system.value,
    temperature: given(temperature),
    max_tokens: given(most),
    prompt: prompt.value,
    files,
  };
  [prompt.value, files, answering] = ["", [], new AbortController()];
  const ending = converse(asked, answering.signal, drawSoon);
  draw(true);
  const turn = await ending;
  answering = null;
  // A question that got no answer is handed back, unless the next has been begun.
  if (!turn.isKept && turns.includes(turn) && !prompt.value && !files.length)
    [prompt.value, files] = [asked.prompt, asked.files];
  draw();
}

function drawSoon() {
  frame ??= requestAnimationFrame(() => {
    frame = null;
    draw();
  });
}

// It follows the answer, unless the reader has scrolled away.
function draw(jumps = false) {
  const log = element("transcript");
  const follows = jumps || log.scrollHeight - log.scrollTop - log.clientHeight < NEAR_END_PX;
  redraw();
  if (follows) log.scrollTop = log.scrollHeight;
}

function restart() {
  answering?.abort();
  forget();
  redraw();
  focus("prompt");
}
