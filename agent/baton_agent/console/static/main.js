// The page's frame: signing in, the tabs, and the warning when the node is silent.

import { explain, hasKey, signIn, signOut, takeFarewell } from "console/api.js";
import { bundleButton, bundleProblem } from "console/bundle.js";
import { chat } from "console/chat.js";
import { cluster, isShown, refreshAll, status } from "console/cluster.js";
import { forget } from "console/conversation.js";
import { dialogs } from "console/deploy.js";
import { h } from "console/dom.js";
import { moment } from "console/format.js";
import { models } from "console/models.js";
import { overview } from "console/overview.js";
import { button, field, logo, problem, prose } from "console/parts.js";
import { focus, redraw, show } from "console/screen.js";
import { training } from "console/training.js";

const TABS = {
  overview: ["Overview", overview],
  models: ["Models", models],
  training: ["Training", training],
  chat: ["Chat", chat],
};
const WRONG_KEY = "That is not a key of this cluster, or it was revoked.";

function askForKey(trouble) {
  const onsubmit = (event) => {
    event.preventDefault();
    const key = event.target.elements.key.value.trim();
    // A header can carry nothing else.
    if (/^[!-~]+$/.test(key)) enter(key);
    else askForKey(WRONG_KEY);
  };
  const input = h("input", { id: "key", type: "password", required: true, autocomplete: "current-password" });
  show(() =>
    h(
      "main.sign-in",
      {},
      h(
        "form.card",
        { onsubmit },
        h("h1.brand", {}, logo(), "Baton"),
        field("API key", input),
        h("p.muted", {}, prose("`baton key` prints it on any member. A client's key opens only the chat.")),
        problem(trouble),
        h("button.primary", {}, "Sign in"),
      ),
    ),
  );
  focus("key");
}

async function enter(key) {
  try {
    cluster.admin = (await signIn(key)).admin;
  } catch (error) {
    return askForKey(error.status === 401 ? WRONG_KEY : explain(error));
  }
  addEventListener("hashchange", navigate);
  document.addEventListener("visibilitychange", refreshAll);
  show(frame);
  navigate();
}

function navigate() {
  if (!Object.keys(TABS).some(isShown)) history.replaceState(null, "", "#overview");
  document.title = `${TABS[Object.keys(TABS).find(isShown)][0]} · Baton`;
  redraw();
  refreshAll();
}

function frame() {
  const link = ([name, [title]]) => h("a", { href: `#${name}`, "aria-current": isShown(name) && "page" }, title);
  // The chat stays in the page, so that it keeps what was typed in it.
  const panel = ([name, [title, view]]) =>
    h("div.panel", { key: name, class: name, hidden: !isShown(name) }, h("h1.unseen", {}, title), view());
  const tabs = Object.entries(TABS).filter(([name]) => cluster.admin || name === "chat");
  return h(
    "div.frame",
    { class: cluster.silent && "silent" },
    h(
      "header.top",
      {},
      h("span.brand", {}, logo(), "Baton"),
      h("nav", { "aria-label": "Sections" }, tabs.map(link)),
      h("span.pulse", {}, cluster.silent ? "No answer" : status.value ? `Live from ${status.value.node}` : "Live"),
      h("div.actions", {}, cluster.admin && bundleButton(), button("Sign out", leave, { class: "quiet" })),
    ),
    h(
      "main",
      { id: "content", tabindex: -1 },
      cluster.silent && problem(silence()),
      problem(bundleProblem()),
      tabs.filter(([name]) => name === "chat" || isShown(name)).map(panel),
    ),
    cluster.admin && dialogs(),
  );
}

function leave() {
  forget();
  signOut();
}

function silence() {
  const since = cluster.heardAt ? ` What you see is from ${moment(cluster.heardAt)}.` : "";
  return `${status.value ? `Node ${status.value.node}` : "This node"} is not answering.${since} The page keeps trying. Every other member serves this console too.`;
}

if (hasKey()) enter();
else askForKey(takeFarewell());
