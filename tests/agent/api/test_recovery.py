"""A real pipeline cannot be stopped between an echo and the first token, which leave it together."""

import asyncio
import contextlib
import math
from collections import Counter
from types import SimpleNamespace

import pytest

from baton_agent.api import recovery
from baton_agent.api.routing import Traffic
from baton_agent.api.serving import Unavailable
from baton_agent.coordinator.listings import Listing
from baton_agent.diagnostics.journal import Journal
from baton_agent.membership.effects import State
from baton_agent.node.pipeline import Interrupted
from baton_agent.waiting import Changes, race
from baton_contract import worker_pb2 as pb

ACCEPTED, ECHO = pb.GenerateEvent(accepted=pb.Accepted(prompt=[1])), pb.GenerateEvent(echo=pb.Echo(text="a"))
DELTA, FINISHED = pb.GenerateEvent(delta=pb.Delta(token=5)), pb.GenerateEvent(finished=pb.Finished())


@pytest.fixture
def answers(monkeypatch):
    """Given each try's letters for a model and an adapter, and its events, it gives a function that answers once."""

    def prepare(*tries):
        remaining = iter(tries)

        async def next_placement(*_):
            weights, events = next(remaining)
            # Replicas that were placed before and after an upgrade may have the same files in other pieces.
            cargo = SimpleNamespace(content=weights[0], digest=object())
            return SimpleNamespace(id="p", cargo=cargo, events=events), weights[1:]

        async def generate_at(_mesh, placement, *_):
            for event in placement.events:
                yield event
            if event != FINISHED:
                raise Interrupted

        async def answer():
            return [event async for event in route.generate(pb.GenerateRequest(echo=True))]

        cluster = SimpleNamespace(mesh=None, journal=Journal())
        router = SimpleNamespace(draining=False, cluster=cluster, tries=set(), delivered_tokens=Counter())
        router.traffic, router.holding_up_a_stop = Traffic(), contextlib.nullcontext
        route = recovery.Route(router, [Listing(name="m")])
        monkeypatch.setattr(route, "_next_placement", next_placement)
        monkeypatch.setattr(recovery, "generate_at", generate_at)
        return lambda: asyncio.run(answer())

    return prepare


def test_an_echo_is_passed_on_once(answers):
    whole = [ACCEPTED, ECHO, DELTA, FINISHED]
    assert answers(("a", whole[:1]), ("a", whole[:2]), ("a", whole))() == whole


def test_an_answer_goes_on_only_with_the_same_files_however_they_were_cut_into_pieces(answers):
    begun, rest = [ACCEPTED, DELTA], [ACCEPTED, FINISHED]
    assert answers(("a", begun), ("a", rest))() == [ACCEPTED, DELTA, FINISHED]
    with pytest.raises(Unavailable, match="replaced by another model"):
        answers(("a", begun), ("b", rest))()


@pytest.mark.parametrize(("first", "second"), [("a", "b"), ("ax", "ay"), ("ax", "a"), ("a", "ax")])
def test_the_choices_of_one_request_never_come_from_two_models(answers, first, second):
    answer = answers((first, [ACCEPTED, FINISHED]), (second, [ACCEPTED, FINISHED]))
    assert answer() == [ACCEPTED, FINISHED]
    with pytest.raises(Unavailable, match="replaced by another model"):
        answer()


@pytest.mark.parametrize(
    ("replicas", "heard_s", "may_leave", "leaves"),
    [
        (["ab", "c"], -math.inf, True, True),
        (["ab", "c"], math.inf, True, False),
        (["ab", "c"], -math.inf, False, False),
        (["c", "ab"], -math.inf, True, False),
        (["ab", "bc"], -math.inf, True, False),
        (["ab"], -math.inf, True, False),
    ],
)
def test_a_silent_answer_leaves_a_suspect_node_only_for_a_replica_without_it(replicas, heard_s, may_leave, leaves):
    """Each replica is the letters of its nodes. The answer is on the first, and b is the suspect."""
    membership = SimpleNamespace(members=lambda: {"b": SimpleNamespace(state=State.SUSPECT)})
    cluster = SimpleNamespace(membership=membership, changes=Changes(), absence=lambda _: None, name=str)
    cargo, router, reasons = SimpleNamespace(deployment="m"), recovery.Router(cluster), []
    placements = [SimpleNamespace(cargo=cargo, plan=SimpleNamespace(nodes=nodes)) for nodes in replicas]
    router.listings.replicas = lambda _: [SimpleNamespace(current=each, trouble=None) for each in placements]
    router.tries.add(recovery._Try(placements[0], heard_s, may_leave, [SimpleNamespace(abort=reasons.append)]))
    asyncio.run(race(router.run(), asyncio.sleep(0)))
    assert set(reasons) == ({"Node b has missed its probes."} if leaves else set())
