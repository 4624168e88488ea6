"""One model with several adapters, through the engine and real slices."""

import asyncio
import shutil

import numpy as np
import pytest

from baton_contract.worker_pb2 import CacheOrder, Fork, Row, Sampling, Step
from baton_worker.engine.backend import ModelError
from tests.parity.proof import Oracle
from tests.parity.tiny_adapters import PeftOracle
from tests.worker.engine.ring import Ring
from tests.worker.engine.test_entry import request

PROMPT_TOKENS, ANSWER_TOKENS = 60, 6


@pytest.fixture(scope="module")
def oracles(folder, tmp_path_factory):
    plain, names = Oracle(folder), ("a", "b", "retrained")
    return {"": plain} | {
        name: PeftOracle(plain, tmp_path_factory.mktemp(name), seed) for seed, name in enumerate(names)
    }


@pytest.fixture
def ring(slices, settings, whole):
    with Ring(slices, settings, speculates=True, draft=whole) as ring:
        yield ring
    adapt(ring.stages, {})


def adapt(stages, oracles, *names):
    for stage in stages:
        stage.adapt({name: str(oracles[name].folder) for name in names})


def asking(adapter, length=PROMPT_TOKENS, max_tokens=ANSWER_TOKENS):
    wanted = request(length, max_tokens)
    wanted.adapter = adapter
    return wanted


async def answer(ring, wanted):
    events = await ring.events(wanted)
    return [event.delta.token for event in events if event.HasField("delta")], events[-1].finished.cached_tokens


def is_greedy(oracle, wanted, tokens):
    logits = oracle.logits((*wanted.token_ids.ids, *tokens))[len(wanted.token_ids.ids) - 1 : -1]
    return len(tokens) == wanted.max_tokens and logits.argmax(-1).tolist() == tokens


def test_one_prompt_under_two_adapters_the_base_and_a_retrained_adapter_gives_each_its_cold_answer(
    ring, oracles, tmp_path
):
    def place(name):
        """At one path, as a store keeps an adapter that is trained again under its name."""
        shutil.copytree(oracles[name].folder, tmp_path / "a", dirs_exist_ok=True)
        for stage in ring.stages:
            stage.adapt({name: str(tmp_path / "a"), "b": str(oracles["b"].folder)})

    async def scene():
        place("a")
        answers = [await answer(ring, asking(name)) for name in ("a", "b", "", "a")]
        place("retrained")
        return [*answers, await answer(ring, asking("retrained"))]

    answers = ring.play(scene)
    for name, (tokens, _) in zip(("a", "b", "", "a", "retrained"), answers, strict=True):
        assert is_greedy(oracles[name], asking(name), tokens)
    assert len({tuple(tokens) for tokens, _ in answers}) == 4
    assert [cached for _, cached in answers] == [0, 0, 0, PROMPT_TOKENS - 1, 0]
    assert {row.adapter for step in ring.draft_steps for row in step.rows} == {""}
    assert sum(order.HasField("fork") for step in ring.draft_steps for order in step.orders) <= 1


def test_requests_that_share_steps_and_are_evicted_keep_their_adapters(ring, oracles):
    adapt(ring.stages, oracles, "a", "b")
    requests = [asking(name, 228 + at, 50) for at, name in enumerate(("a", "", "b", "a"))]
    answers = ring.play(lambda: asyncio.gather(*(answer(ring, each) for each in requests)))
    for wanted, (tokens, _) in zip(requests, answers, strict=True):
        assert is_greedy(oracles[wanted.adapter], wanted, tokens)
    assert any(len({row.adapter for row in step.rows}) == 3 for step in ring.steps)
    assert sum(row.HasField("sampling") for step in ring.steps for row in step.rows) > len(requests), "none was evicted"


def test_a_prompt_is_scored_by_its_adapter(ring, oracles):
    adapt(ring.stages, oracles, "a")
    wanted = asking("a", max_tokens=0)
    wanted.echo, wanted.sampling.top_logprobs = True, 0
    scored = ring.play(lambda: ring.events(wanted))[1].echo.tokens[1:]
    ids = tuple(wanted.token_ids.ids)
    logits = oracles["a"].logits(ids)
    expected = [row[token] - np.logaddexp.reduce(row) for row, token in zip(logits, ids[1:], strict=False)]
    assert [each.logprob for each in scored] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("lacking", range(3))
def test_an_adapter_that_any_slice_lacks_fails_alone_and_spoils_nothing(ring, oracles, lacking):
    adapt([stage for index, stage in enumerate(ring.stages) if index != lacking], oracles, "a")

    async def scene():
        failed, beside = await asyncio.gather(ring.events(asking("a", 300)), answer(ring, asking("")))
        adapt(ring.stages, oracles, "a")
        return failed, beside, await answer(ring, asking("a", 300))

    (_, failure), (beside, _), (later, cached) = ring.play(scene)
    assert "does not hold the adapter a" in failure.failure
    assert is_greedy(oracles[""], asking(""), beside)
    assert is_greedy(oracles["a"], asking("a", 300), later)
    assert cached == 0


def first_row(adapter):
    return Row(sequence=1, tokens=[5, 6], outputs=1, sampling=Sampling(), adapter=adapter)


def through(stages, step):
    for stage in stages:
        step = stage.run(step)
    return [sample.failure for sample in step.samples]


def test_a_cache_that_was_begun_without_its_adapter_fails_even_once_that_arrives(ring, oracles):
    assert through(ring.stages, Step(rows=[first_row("a")])) != [""]
    adapt(ring.stages, oracles, "a")
    rows = [Row(sequence=each, start=2, tokens=[7], outputs=1, sampling=Sampling(), adapter="a") for each in (1, 2)]
    failures = through(ring.stages, Step(orders=[CacheOrder(sequence=2, fork=Fork(source=1, tokens=2))], rows=rows))
    assert list(map(bool, failures)) == [True, True]


def test_an_adapter_that_is_left_out_stays_until_its_last_request_ends(ring, oracles):
    adapt(ring.stages, oracles, "a")
    assert through(ring.stages, Step(rows=[first_row("a")])) == [""]
    adapt(ring.stages, oracles)
    assert through(ring.stages, Step(rows=[Row(sequence=1, start=2, tokens=[7], outputs=1, adapter="a")])) == [""]
    another = first_row("a")
    another.sequence = 2
    assert through(ring.stages, Step(orders=[CacheOrder(sequence=1, keep=True)], rows=[another])) != [""]


def test_an_adapter_that_cannot_be_loaded_is_named_and_changes_nothing(ring, oracles, tmp_path):
    adapt(ring.stages, oracles, "a")
    with pytest.raises(ModelError, match=r"The adapter lost cannot be loaded\. adapter_config\.json is missing"):
        ring.stages[0].adapt({"b": str(oracles["b"].folder), "lost": str(tmp_path)})
    other = first_row("b")
    other.sequence = 2
    assert list(map(bool, through(ring.stages, Step(rows=[first_row("a"), other])))) == [False, True]


def test_a_row_that_changes_its_sequences_adapter_stops_the_worker(ring, oracles):
    adapt(ring.stages, oracles, "a")
    through(ring.stages, Step(rows=[first_row("")]))
    with pytest.raises(RuntimeError, match="another adapter"):
        ring.stages[0].run(Step(rows=[Row(sequence=1, start=2, tokens=[7], adapter="a")]))
