"""Guessing, on a clock that moves only by what each step is said to cost."""

import asyncio
import random

import pytest

from baton_contract.worker_pb2 import LoadRequest
from baton_worker.engine.guesses import Lookup
from tests.worker.engine.ring import Ring
from tests.worker.engine.test_pool import request, text
from tests.worker.engine.toy import continued, novel, toy

LOAD = LoadRequest(context_tokens=1024, parallel=8, cache_tokens=8192)
COSTS = {
    "bound by memory": lambda tokens: max(1, 0.5 + tokens / 8),
    "bound by arithmetic": lambda tokens: 0.1 + 0.9 * tokens,
    "in tiles": lambda tokens: 0.2 + 0.8 * (tokens % 4) + 2 * (tokens // 4),
    "a slow link": lambda tokens: 1 + tokens / 100,
}


def copying(tokens):
    """As an edit does: it repeats the prompt, with a change now and then."""
    return novel(tokens) if len(tokens) % 50 == 0 else tokens[-100]


def treacherous(tokens):
    """It repeats for just long enough to be believed."""
    return tokens[-100] if len(tokens) % 5 else novel(tokens)


def gain(successor, cost, *, clients=1, rounds=4, draft=None, draft_token_s=0.1, prompt_tokens=100):
    """How many times as fast the answers come with speculation."""

    def decoding_s(speculates):
        noise = random.Random(0)
        ring = Ring(
            [toy(LOAD, successor)],
            LOAD,
            speculates=speculates,
            draft=toy(LOAD, draft) if draft else None,
            cost_s=lambda tokens: COSTS[cost](tokens) * noise.uniform(0.9, 1.1) if tokens < 40 else 0,
        )
        ring.draft_token_s = draft_token_s

        async def client(number):
            for prompt in (text(100 * number + at, prompt_tokens) for at in range(rounds)):
                assert await ring.text(request(prompt, 200)) == continued(successor, prompt, 200)

        ring.play(lambda: asyncio.gather(*map(client, range(clients))))
        return ring.now_s

    return decoding_s(speculates=False) / decoding_s(speculates=True)


@pytest.mark.parametrize(("cost", "least"), [("bound by memory", 3), ("in tiles", 1.5), ("a slow link", 5)])
def test_an_edit_takes_far_less_time(cost, least):
    assert gain(copying, cost) > least


def test_a_draft_that_is_mostly_right_speeds_up_text_that_never_repeats():
    assert gain(novel, "bound by memory", draft=lambda tokens: novel(tokens) if novel([0, *tokens]) % 5 else 0) > 1.9


def test_a_draft_may_take_long_over_a_prompt_if_the_answer_pays_for_it():
    assert gain(novel, "bound by memory", rounds=2, draft=novel, draft_token_s=0.3, prompt_tokens=780) > 1.5


def test_what_a_draft_lost_over_a_long_prompt_does_not_stop_lookups():
    def successor(tokens):
        return novel(tokens) if len(tokens) > 900 else copying(tokens)

    slices, draft = [toy(LOAD, successor)], toy(LOAD, novel)
    ring = Ring(slices, LOAD, speculates=True, draft=draft, cost_s=COSTS["bound by memory"])
    ring.draft_token_s = 0.5

    async def scene():
        await ring.text(request(text(1, 1000), 8))
        return await ring.answer(request(text(2, 100), 200))

    assert ring.play(scene)[1].accepted_guesses > 150


@pytest.mark.parametrize("cost", COSTS)
@pytest.mark.parametrize("successor", [novel, treacherous])
@pytest.mark.parametrize("clients", [1, 4])
def test_lookup_never_costs_more_than_three_percent(successor, cost, clients):
    assert gain(successor, cost, clients=clients, rounds=4 // clients) > 0.97


@pytest.mark.parametrize(("draft", "draft_token_s"), [(lambda _: 0, 0.1), (novel, 1.2)], ids=["wrong", "slow"])
def test_a_useless_draft_never_costs_more_than_three_percent(draft, draft_token_s):
    assert gain(novel, "bound by memory", rounds=12, draft=draft, draft_token_s=draft_token_s) > 0.97


@pytest.mark.parametrize(
    ("tokens", "guessed"),
    [
        ([1, 2, 3], []),
        ([7], []),
        ([1, 2, 3, 4, 5, 6, 9, 2, 8, 1, 2], [3, 4, 5]),  # the longest repeat, and not the latest
        ([5, 1, 5, 2, 9, 5], [2, 9, 5]),  # of equals, the latest
        ([0xD800, 3, 0xD800], [3, 0xD800, 3]),
    ],
)
def test_lookup_guesses_what_followed_before(tokens, guessed):
    assert [guess.token for guess in Lookup().guess(tokens, 3)] == guessed
