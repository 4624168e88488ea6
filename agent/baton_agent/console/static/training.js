// The tab of fine-tuning jobs, each with its loss curve.

import { poll } from "console/api.js";
import { curve } from "console/chart.js";
import { administering, feed } from "console/cluster.js";
import { h } from "console/dom.js";
import { moment, number, whole } from "console/format.js";
import { badge, button, card, empty, problem, progress, prose } from "console/parts.js";

const FIRST_PAGE_EVENTS = 1000;
const PAGE_EVENTS = 100;
const PAGE_JOBS = 5;
const ENDED = ["succeeded", "failed", "cancelled"];

let shownCount = PAGE_JOBS;
const histories = new Map(); // by job: `{newest, metrics, words, finishedS}, and what is drawn of them`

const jobs = feed(readJobs, 3000, administering("training"));

async function readJobs() {
  const page = await poll(`/v1/fine_tuning/jobs?${query(shownCount)}`);
  for (const job of page.data)
    if (!job.finished_at || histories.get(job.id)?.finishedS !== job.finished_at) await readEvents(job);
  return page;
}

const query = (limit, last) => new URLSearchParams({ limit, ...(last && { after: last.id }) });

// Events come newest first, so it reads back only as far as the newest that it has.
async function readEvents(job) {
  const known = histories.get(job.id);
  const news = [];
  for (let more = true; more;) {
    const page = await poll(
      `/v1/fine_tuning/jobs/${job.id}/events?${query(known ? PAGE_EVENTS : FIRST_PAGE_EVENTS, news.at(-1))}`,
    );
    const end = page.data.findIndex(({ id }) => id === known?.newest);
    news.push(...(end < 0 ? page.data : page.data.slice(0, end)));
    more = end < 0 && page.has_more;
  }
  // A job that resumes from a checkpoint takes some steps again, and the later figures stand.
  const metrics = new Map(known?.metrics);
  for (const { type, data } of news.toReversed())
    if (type === "metrics") metrics.set(data.step, { ...metrics.get(data.step), ...data });
  const words = news.find(({ type }) => type !== "metrics")?.message ?? known?.words;
  histories.set(job.id, {
    newest: news[0]?.id ?? known?.newest,
    metrics,
    words,
    finishedS: job.finished_at,
    ...drawing(metrics),
  });
}

function drawing(metrics) {
  const steps = [...metrics.values()].sort((one, other) => one.step - other.step);
  const pointsOf = (key) => steps.filter((each) => Number.isFinite(each[key])).map((each) => [each.step, each[key]]);
  const series = Object.entries({ training: pointsOf("train_loss"), validation: pointsOf("valid_loss") }).filter(
    ([, points]) => points.length,
  );
  return {
    last: steps.at(-1),
    series: series.map(([name, points]) => ({ name, points })),
    losses: series
      .map(([name, points]) => `${name} loss from ${number(points[0][1])} to ${number(points.at(-1)[1])}`)
      .join(", "),
  };
}

export function training() {
  if (!jobs.value) return problem(jobs.trouble) || empty("Asking the cluster…");
  const more = () => {
    shownCount += PAGE_JOBS;
    jobs.refresh();
  };
  return card(
    "Fine-tuning jobs",
    h("span.muted", {}, prose("Start one with `baton train`")),
    problem(jobs.trouble),
    jobs.value.data.length ? jobs.value.data.map(job) : empty("There are none yet."),
    jobs.value.has_more && button("Show older jobs", more),
  );
}

function job({
  estimated_finish: endS,
  id,
  model,
  status,
  created_at: createdS,
  fine_tuned_model: result,
  trained_tokens: tokens,
  error,
}) {
  const { words, last, series, losses } = histories.get(id);
  const facts = [
    id,
    result && `from ${model}`,
    `created ${moment(createdS)}`,
    tokens && `${whole(tokens)} tokens`,
    losses,
  ];
  const isLive = !ENDED.includes(status);
  return h(
    "article.job",
    { key: id, "aria-label": id },
    h("header", {}, h("h3", {}, result ?? model), badge(status)),
    h("p.muted", {}, facts.filter(Boolean).join(" · ")),
    error?.message ? h("p.reason", {}, prose(error.message)) : isLive && words && h("p", {}, prose(words)),
    isLive &&
      last &&
      progress(
        `Step ${whole(last.step)} of ${whole(last.total_steps)}${endS ? `, until about ${moment(endS)}` : ""}`,
        last.step / last.total_steps,
      ),
    series.length > 0 && curve(`Loss curve: ${losses}`, series, last.total_steps),
  );
}
