"""Real agents, whose figures are read with Prometheus's own parser."""

import asyncio
import json
import os
import re
import signal

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from baton_agent.api import server
from baton_agent.diagnostics import metrics
from baton_agent.diagnostics.events import RequestFinished, RequestRecovered
from baton_agent.training.queue import Queue
from tests.agent.coordinator.conftest import anyio_backend, cluster, rig, rigs  # noqa: F401
from tests.agent.coordinator.rig import HALF, eventually
from tests.agent.coordinator.test_training import held

# ruff: noqa: F811
pytestmark = pytest.mark.anyio


class Scrape:
    def __init__(self, text):
        self.families = list(text_string_to_metric_families(text))
        self.samples = [sample for family in self.families for sample in family.samples]

    def __call__(self, name, **labels):
        return [s.value for s in self.samples if s.name == f"baton_{name}" and labels.items() <= s.labels.items()]


async def scrape(rig):
    return Scrape((await metrics.exposition(rig.agent.cluster)).decode())


async def test_the_figures_need_the_key_and_follow_the_journal_and_the_naming_rules(rig):
    await rig.deploy()
    assert (await scrape(rig))("requests_total", outcome="ok") == [0]
    counts = {"prompt_tokens": 100, "cached_tokens": 60, "accepted_guesses": 3, "rejected_guesses": 4}
    for event in (
        RequestFinished("alpha", "ok", 2.5, first_token_s=0.5, completion_tokens=11, **counts),
        RequestFinished("alpha", "cancelled", 999.0, first_token_s=700.0, completion_tokens=1),
        RequestRecovered("alpha", "a worker died", 1.0, 5),
        RequestFinished("no such model", "refused", 0.1),
    ):
        rig.agent.cluster.journal.record(event)

    with server.listen("127.0.0.1:0") as listener:
        async with (
            server.serving(rig.agent, rig.state, listener, None),
            httpx.AsyncClient(base_url=server.url_of(listener), trust_env=False, timeout=90) as client,
        ):
            assert (await client.get("/metrics")).status_code == 401
            response = await client.get("/metrics", headers={"Authorization": f"Bearer {rig.state.key()}"})
    assert response.headers["content-type"].startswith("text/plain; version=0.0.4")
    seen = Scrape(response.text)
    totals = ("prompt_tokens", "cached_prompt_tokens", "draft_tokens", "accepted_draft_tokens")
    assert [seen(f"{name}_total") for name in (*totals, "recoveries")] == [[100], [60], [7], [3], [1]]
    assert [seen("requests_total", outcome=outcome) for outcome in ("ok", "cancelled", "refused")] == [[1], [1], [0]]
    buckets = [seen("time_to_first_token_seconds_bucket", le=le) for le in ("0.25", "0.5", "600.0", "+Inf")]
    assert buckets == [[0], [1], [1], [2]]
    assert (seen("time_per_output_token_seconds_sum"), seen("request_duration_seconds_sum")) == ([0.2], [2.5])
    for family in seen.families:
        assert re.fullmatch("baton(_[a-z]+)+", family.name) and family.documentation
        assert family.type in ("counter", "gauge") or family.name.endswith("_seconds")
    assert len({(sample.name, *sample.labels.items()) for sample in seen.samples}) == len(seen.samples)

    await rig.undeploy()
    assert not [sample for sample in (await scrape(rig)).samples if "deployment" in sample.labels]


async def test_one_member_shows_a_compute_nodes_slice_the_queue_restarts_links_and_who_is_gone(cluster):
    a, b = await cluster(HALF, HALF, compute="b")
    await a.deploy()
    await a.answer()
    seen = await scrape(a)
    assert (seen("node_up"), seen("requests_total", outcome="ok")) == ([1, 1], [1])
    assert seen("time_to_first_token_seconds_count") == [1]
    steps = dict(zip(await a.column("node"), await a.column("steps"), strict=True))
    assert seen("slice_step_seconds_count") == [steps["a"], steps["b"]] != [0, 0]
    assert sorted(s.labels["layers"] for s in seen.samples if s.name.endswith("restarts_total")) == ["0-2", "3-5"]

    (before,) = seen("generated_tokens_total")
    streams = [await a.open_stream() for _ in range(3)]
    seen = await scrape(a)
    assert seen("generated_tokens_total") == [before + 3]  # one of each, though none has ended
    assert (seen("requests_running"), seen("requests_waiting")) == ([3], [0])
    for stream in streams:
        await stream.aclose()

    os.kill(dict(zip(await a.column("node"), await a.column("pid"), strict=True))["b"], signal.SIGKILL)

    async def shows_restart_and_link():
        seen = await scrape(a)
        return seen("worker_restarts_total", node="b") == [1] and seen("link_round_trip_seconds", node="b", peer="a")

    await eventually(shows_restart_and_link)
    await b.stop()
    await a.until_sees(b, "left")
    seen = await scrape(a)
    assert (seen("node_up", node="b"), seen("link_round_trip_seconds")) == ([0], [])
    nodes = json.loads(json.dumps(await metrics.cluster_figures(a.agent.cluster)))["nodes"]
    assert (nodes["b"], nodes["a"]["deployments"]["alpha"]["requests"]["cancelled"]) == (None, 3)


async def test_the_figures_which_any_key_may_read_tell_nothing_of_a_fine_tuning_job(cluster, monkeypatch):
    monkeypatch.setattr(Queue, "run", lambda _: asyncio.Event().wait())  # it would release a ring that is not its own
    (rig,) = await cluster(None)
    await held(rig)
    assert [each["kind"] for each in (await rig.statuses()).values()] == ["training"]
    assert not [sample for sample in (await scrape(rig)).samples if "deployment" in sample.labels]
