"""A job's steps and checkpoints, on a ring whose weights are the list of all the steps that it has taken."""

import asyncio
import json
import math
from dataclasses import asdict
from pathlib import Path
from random import Random

import pytest

from baton_agent.diagnostics.journal import Journal
from baton_agent.node.inventory import Model
from baton_agent.node.pipeline import Interrupted
from baton_agent.training import schedule
from baton_agent.training.folder import JobFolder
from baton_agent.training.intake import new_job
from baton_agent.training.logbook import Logbook
from baton_agent.training.record import Checkpoint, Event, JobError, Options, Order
from baton_agent.training.steps import Steps
from baton_contract.examples import Prepared
from baton_contract.worker_pb2 import Example, Trained
from tests.killing import killable

pytestmark = pytest.mark.anyio

FILES = ("first", "last")


class Ring:
    """It stands for the workers and for the mover. Any of its acts may be interrupted half done."""

    def __init__(self, chance=0.0, ruinous_step=None):
        self.weights = None
        self._random, self._chance, self._ruinous_step = Random(1), chance, ruinous_step

    def _perhaps_interrupt(self):
        if self._random.random() < self._chance:
            self.weights = None
            raise Interrupted

    async def train(self, train):
        firsts = [example.tokens[0] for example in train.examples]
        loss = math.nan if len(self.weights) == self._ruinous_step else sum(firsts) / len(firsts) + len(self.weights)
        if not train.evaluate:
            self.weights.append([firsts, train.learning_rate])
        self._perhaps_interrupt()
        return Trained(loss=loss, counted_tokens=len(firsts))

    async def save(self, folder):
        for name in FILES:
            (folder / name).write_text(json.dumps(self.weights))
            self._perhaps_interrupt()
        return {}

    async def restore(self, folder, checksums):
        self._perhaps_interrupt()
        self.weights = weights_in(folder) if folder else []


def weights_in(folder):
    (text,) = {(folder / name).read_text() for name in FILES}
    return json.loads(text)


def make_job(path, count=80):
    order = Order(model="m", name="n", options=Options(epochs=2, validation_share=0.5, batch_size=6), sources={})
    path.mkdir(exist_ok=True)
    folder = JobFolder(path / "job")
    folder.create(Model(name="m", digest="", content="", created=0, serialised_manifest=b""))
    examples = [Example(tokens=[number * 9, 1], counted=b"\0\1").SerializeToString() for number in range(count)]
    folder.tokens("training").write_bytes(b"".join(examples))
    prepared = Prepared("", list(map(len, examples)), [2] * count, [1] * count, [])
    folder.index("training").write_text(json.dumps(asdict(prepared)))
    recipe = schedule.make_recipe(order.options, prepared.tokens, []).but(evaluations=3)
    folder.write(new_job("admin", order, "m").but(recipe=recipe))
    return folder


def reopened(folder):
    return Logbook(folder, folder.open(), Journal())


def curve(folder):
    return [event.point for _, event in folder.events() if event.point]


@pytest.fixture(autouse=True)
def frequent_checkpoints(monkeypatch):
    random = Random(2)
    monkeypatch.setattr(schedule, "is_checkpoint_due", lambda *_: random.random() < 0.4)


async def test_however_a_job_is_interrupted_it_ends_with_the_weights_and_the_curve_of_an_undisturbed_one(tmp_path):
    async def run(name, ring):
        folder, interruptions = make_job(tmp_path / name), 0
        while True:
            try:
                await Steps(book := reopened(folder), 0).take(ring.train, ring)
                return (weights_in(folder.place_of(book.checkpoint)), curve(folder)), interruptions
            except Interrupted:
                interruptions += 1

    (weights, points), _ = calm = await run("calm", Ring())
    shaken, interruptions = await run("shaken", Ring(chance=0.2))
    assert interruptions > 10
    assert shaken == calm[0]
    assert [point.step for point in points] == list(range(1, 15)) == list(range(1, len(weights) + 1))
    assert len(list((tmp_path / "shaken/job").glob("checkpoint-*"))) == 1

    # The 40 held out are asked about in two batches of unequal size.
    held_out = {number * 9 for number in range(80)} - {first for firsts, _ in weights for first in firsts}
    measured = {point.step: point.valid_loss for point in points if point.valid_loss}
    assert measured == pytest.approx({step: sum(held_out) / 40 + step for step in (5, 10, 14)})


@pytest.mark.parametrize("ruinous_step", [4, 5, 14])
async def test_weights_whose_loss_is_not_finite_never_replace_the_last_checkpoint(tmp_path, monkeypatch, ruinous_step):
    monkeypatch.setattr(schedule, "is_checkpoint_due", lambda *_: True)
    folder, ring = make_job(tmp_path), Ring(ruinous_step=ruinous_step)
    with pytest.raises(JobError, match=f"loss was not finite after step {ruinous_step}") as caught:
        await Steps(reopened(folder), 0).take(ring.train, ring)
    assert caught.value.failure.final
    assert len(weights_in(folder.place_of(folder.checkpoint()))) == ruinous_step - 1
    assert all(math.isfinite(point.train_loss) for point in curve(folder))


async def test_a_loss_that_is_not_finite_before_any_step_is_blamed_on_the_base(tmp_path):
    ring = Ring(ruinous_step=0)
    with pytest.raises(JobError, match="base model is at fault"):
        await Steps(reopened(make_job(tmp_path, count=2)), 0).take(ring.train, ring)


async def test_a_job_that_is_killed_just_after_its_last_checkpoint_knows_its_last_loss(tmp_path, monkeypatch):
    def commit_and_die(self, checkpoint, work, commit=JobFolder.commit):
        commit(self, checkpoint, work)
        raise Interrupted

    monkeypatch.setattr(schedule, "is_checkpoint_due", lambda *_: False)
    monkeypatch.setattr(JobFolder, "commit", commit_and_die)
    folder, ring = make_job(tmp_path), Ring()
    with pytest.raises(Interrupted):
        await Steps(reopened(folder), 0).take(ring.train, ring)
    assert reopened(folder).job.latest == curve(folder)[-1]


def commit(path, step):
    folder, ring = JobFolder(Path(path)), Ring()
    ring.weights = [0] * int(step)
    with folder.working() as work:
        asyncio.run(ring.save(work))
        folder.commit(Checkpoint(step=step, created_s=0, train_loss=0, valid_loss=None, checksums={}), work)


def test_a_kill_at_any_point_of_a_commit_leaves_one_whole_checkpoint(tmp_path):
    steps = []
    with killable(__name__) as run:
        for point in range(1, 100):
            folder = make_job(tmp_path / str(point), count=2)
            commit(folder.path, 9)
            has_finished = run("commit", folder.path, 10, point=point) is not None
            checkpoint = reopened(folder).checkpoint
            assert list(folder.path.glob("checkpoint-*")) == [folder.place_of(checkpoint)]
            assert len(weights_in(folder.place_of(checkpoint))) == checkpoint.step
            steps.append(checkpoint.step)
            if has_finished:
                break
    assert steps == sorted(steps)
    assert (steps[0], steps[-2:]) == (9, [10, 10])


def test_an_event_that_was_cut_short_spoils_no_other_and_numbers_never_change(tmp_path):
    folder = make_job(tmp_path, count=2)
    folder.add(Event(created_s=0, message="one"))
    (first,) = folder.events()
    with (folder.path / "events.jsonl").open("ab") as file:
        file.write(b'\n{"created_s": 0, "mess')
    folder.add(Event(created_s=0, message="two\nlines"))
    assert folder.events() == [first, *folder.events(after=first[0])]
    assert [event.message for _, event in folder.events()] == ["one", "two\nlines"]
