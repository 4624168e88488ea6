// What the page knows of the cluster, and the polling that keeps it fresh.

import { explain, poll } from "console/api.js";
import { announce, redraw } from "console/screen.js";

export const cluster = {
  admin: false,
  heardAt: null, // in seconds since the epoch
  silent: false,
};

// A route that is asked again and again while `wanted()`. It keeps its last answer when the next one fails.
export function feed(read, everyMs, wanted = () => true) {
  let round = 0;
  let timer;
  const self = {
    value: null,
    error: null,
    async refresh() {
      clearTimeout(timer);
      const mine = ++round;
      if (!document.hidden && wanted()) {
        const outcome = await read().then(
          (value) => ({ value, error: null }),
          (error) => ({ error }),
        );
        if (mine !== round) return;
        Object.assign(self, outcome);
        self.changed?.();
        redraw();
      }
      timer = setTimeout(self.refresh, everyMs);
    },
    get trouble() {
      return self.error && !cluster.silent ? explain(self.error) : null;
    },
  };
  feeds.push(self);
  return self;
}

const feeds = [];

export function refreshAll() {
  for (const each of feeds) each.refresh();
}

export const isShown = (name) => (cluster.admin ? location.hash.slice(1) || "overview" : "chat") === name;
export const administering =
  (...names) =>
  () =>
    cluster.admin && (!names.length || names.some(isShown));

export const status = feed(() => poll("/console/api/status"), 2000, administering());
export const stored = feed(() => poll("/console/api/models"), 5000, administering("models", "chat"));

// It needs no key, so it never counts against a client's limit of requests.
const health = feed(() => poll("/health"), 2000);
health.changed = () => {
  const silent = health.error !== null;
  const hasReturned = cluster.silent && !silent;
  cluster.silent = silent;
  if (!silent) cluster.heardAt = Date.now() / 1000;
  if (hasReturned) {
    announce("The node is answering again.");
    refreshAll();
  }
};

let states = null;
status.changed = () => {
  if (!status.value) return;
  const now = [...status.value.nodes, ...status.value.deployments].map(({ name, state }) => `${name}: ${state}.`);
  const news = states ? now.filter((each) => !states.includes(each)) : [];
  if (news.length) announce(news.join(" "));
  states = now;
};
