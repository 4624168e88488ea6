"""A real pipeline cannot be stopped between an echo and the first token, which leave it together."""

import asyncio
from types import SimpleNamespace

import pytest

from baton_agent.api import recovery
from baton_agent.api.serving import Unavailable
from baton_agent.node.pipeline import Interrupted
from baton_contract import worker_pb2 as pb

ACCEPTED, ECHO = pb.GenerateEvent(accepted=pb.Accepted(prompt=[1])), pb.GenerateEvent(echo=pb.Echo(text="a"))
DELTA, FINISHED = pb.GenerateEvent(delta=pb.Delta(token=5)), pb.GenerateEvent(finished=pb.Finished())


@pytest.fixture
def answers(monkeypatch):
    """Given each try's digest and events, it gives a function that answers one choice of a request."""

    def prepare(*tries):
        remaining = iter(tries)

        async def next_placement(*_):
            digest, events = next(remaining)
            return SimpleNamespace(cargo=SimpleNamespace(digest=digest), events=events)

        async def generate_at(_mesh, placement, *_):
            for event in placement.events:
                yield event
            if event != FINISHED:
                raise Interrupted

        async def answer():
            return [event async for event in route.generate(pb.GenerateRequest(echo=True))]

        router = SimpleNamespace(draining=False, in_flight=0, cluster=SimpleNamespace(mesh=None), tries=set())
        route = recovery.Route(router, SimpleNamespace(name="m", placements=[]))
        monkeypatch.setattr(route, "_next_placement", next_placement)
        monkeypatch.setattr(recovery, "generate_at", generate_at)
        return lambda: asyncio.run(answer())

    return prepare


def test_an_echo_is_passed_on_once(answers):
    whole = [ACCEPTED, ECHO, DELTA, FINISHED]
    assert answers(("a", whole[:1]), ("a", whole[:2]), ("a", whole))() == whole


def test_the_choices_of_one_request_never_come_from_two_models(answers):
    answer = answers(("a", [ACCEPTED, FINISHED]), ("b", [ACCEPTED, FINISHED]))
    assert answer() == [ACCEPTED, FINISHED]
    with pytest.raises(Unavailable, match="replaced by another model"):
        answer()
