import pytest

from baton_agent.coordinator.plan import Wishes
from baton_agent.coordinator.preview import PREVIEW, Question
from baton_agent.errors import BatonError
from baton_agent.models.foreseeing import Unstored
from baton_agent.models.store import Store
from baton_agent.node import gauge, resources
from baton_agent.node.inventory import Model
from baton_contract.speed import Speeds, Subject
from baton_contract.worker_pb2 import Work
from tests.agent.coordinator.rig import HALF, MB

pytestmark = pytest.mark.anyio
WISHES = Wishes(context=160, parallel=1)


def unstored(rig):
    """The stored alpha, as if only its config were here."""
    model = Model.of(Store(rig.state.models).get("alpha"))
    manifest = model.manifest
    manifest.layer_work.extend([Work(products=[Work.Product(values=10**7, size_bytes=10**7)])] * 6)
    model = model.but(
        name="future", digest="0" * 64, size_bytes=60 * MB, serialised_manifest=manifest.SerializeToString()
    )
    return Unstored(model=model, held_bytes=0, peak_bytes=60 * MB, free_bytes=99 * MB, notes=())


def disks(view):
    keys = ("held_bytes", "store_bytes", "slices_bytes", "peak_bytes")
    return {disk["node"]: [disk[key] for key in keys] for disk in view["disks"]}


async def test_a_plan_shows_each_nodes_disk_before_and_after_the_weights_are_there(cluster):
    a, b = await cluster(HALF, HALF)
    stored = await b.order(PREVIEW, Question(name="alpha", wishes=WISHES))
    assert disks(stored) == {"a": [6100, 0, 0, 6100], "b": [0, 0, 6100, 6100]}
    assert [disk["spares_bytes"] > 0 for disk in stored["disks"]] == [False, True]

    # The member that asks is the one that would fetch the weights.
    question = Question(name="future", wishes=WISHES, unstored=unstored(a), asker=b.agent.cluster.id)
    future = await b.order(PREVIEW, question)
    assert disks(future) == {"a": [0, 0, 30 * MB, 30 * MB], "b": [0, 60 * MB, 0, 60 * MB]}
    assert [part["layers"] for part in future["slices"]] == [part["layers"] for part in stored["slices"]]
    ((replica, prompt_tokens, first_token_s, tokens_per_s),) = (each.values() for each in future["predictions"])
    assert (replica, prompt_tokens) == (1, 80) and first_token_s > 0 and tokens_per_s > 0
    assert not list(b.state.copies.glob("*")) and not await a.statuses()

    with pytest.raises(BatonError, match="A prompt of 160 tokens leaves no room for an answer in a context of 160"):
        await b.order(PREVIEW, question.but(prompt_tokens=160))

    async def refuse(_):
        raise BatonError("It is too hot.")

    gauge.SPEEDS.serve(a.agent.cluster.mesh, refuse)
    untimed = await b.order(PREVIEW, question)
    assert untimed["predictions"] == []
    assert untimed["notes"].count("No speed is predicted, because a could not be timed. It is too hot.") == 1


async def test_figures_are_kept_unless_from_a_busy_moment_or_for_another_subject(rig, monkeypatch):
    answers = [Speeds(2, speed, speed, 1, {}, was_busy=speed == 1) for speed in (1, 2, 3)]
    monkeypatch.setattr(gauge.Gauge, "_measure", lambda *_: answers.pop(0))
    cluster = rig.agent.cluster
    subjects = [*[Subject([8], [], 64)] * 3, Subject([8], [], 64, quantised_cache=True)]
    found = [await gauge.SPEEDS.ask(cluster.mesh, cluster.id, subject) for subject in subjects]
    assert [each.memory_bytes_per_s for each in found] == [1, 2, 2, 3]


def test_a_host_with_no_memory_to_spare_is_not_timed(monkeypatch):
    monkeypatch.setattr(resources, "free_memory_bytes", lambda _: 10**8)
    with pytest.raises(BatonError, match=r"Timing it takes .* of free memory"):
        gauge.Gauge(None).speeds(Subject())
