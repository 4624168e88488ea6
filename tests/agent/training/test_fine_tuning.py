"""Whole jobs through the official SDK, on a real agent in this process. tests/acceptance has them with real workers.

What needs torch is stood in for. A worker's weights are the number of steps that it has taken.
"""

import asyncio
import json
import time
from pathlib import Path
from types import SimpleNamespace

import httpx2
import openai
import pytest

from baton_agent.coordinator.training import TrainingRing
from baton_agent.node.ring import Ring
from baton_agent.training import chores
from baton_agent.training.record import Status
from baton_contract.training import checkpoint_files
from baton_contract.worker_pb2 import Trained
from tests.agent.coordinator.conftest import rig, rigs  # noqa: F401
from tests.agent.coordinator.rig import eventually
from tests.agent.models.fakes import LAYERS
from tests.agent.training.data import holders_of
from tests.agent.training.test_queue import act, quick, submit, until, web  # noqa: F401

# ruff: noqa: F811

# The SDK marks all of fine-tuning as deprecated.
pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]

FILES = checkpoint_files(range(LAYERS), LAYERS)


@pytest.fixture(autouse=True)
def pupil(quick, monkeypatch):
    """`stored` has the weights of each model that was made. Until `may_finish`, none is."""
    pupil, prepare = SimpleNamespace(steps=None, taken=0, stored={}, may_finish=True), chores.run_job

    async def train(ring, train):
        if not train.evaluate:
            pupil.steps, pupil.taken = pupil.steps + 1, pupil.taken + 1
        return Trained(loss=1 / pupil.steps, counted_tokens=1)

    def save(checkpoint):
        for name in FILES:
            Path(checkpoint.path, name).write_text(str(pupil.steps))

    def restore(checkpoint):
        pupil.steps = int(Path(checkpoint.path, FILES[0]).read_text()) if checkpoint.path else 0

    def run_job(state, job, progress, unwanted):
        if job.arguments == ["prepare"]:
            return prepare(state, job, progress, unwanted)
        while not pupil.may_finish:
            progress("Finishing", 0, 0)
            time.sleep(0.02)
        request = json.loads(job.request)
        Path(request["output"], "weights").hardlink_to(Path(request["checkpoint"], FILES[-1]))
        return b""

    def store_trained(store, folder, name, **_):
        pupil.stored[name] = int((folder / "weights").read_text())

    worker = SimpleNamespace(ask=lambda *_: asyncio.sleep(0), stub=SimpleNamespace(Save=save, Restore=restore))
    monkeypatch.setattr(Ring, "worker", lambda *_: worker)
    monkeypatch.setattr(TrainingRing, "train", train)
    monkeypatch.setattr(chores, "run_job", run_job)
    monkeypatch.setattr(chores, "store_trained", store_trained)
    return pupil


async def has_ended(rig, job):
    return (await until(rig, job, lambda standing: standing.job.status.has_ended)).job


async def test_a_job_turns_uploaded_files_into_a_stored_model_and_a_curve(pupil, web, rig):
    http = openai.DefaultAsyncHttpxClient(transport=httpx2.ASGITransport((await web("ann")).app), trust_env=False)
    client = openai.AsyncOpenAI(base_url="http://baton/v1", api_key="ann", http_client=http, max_retries=0)
    jobs, file = client.fine_tuning.jobs, await client.files.create(file=("drill", b"zebra"), purpose="fine-tune")
    chosen = {"n_epochs": 12, "batch_size": 1, "learning_rate_multiplier": 20}
    fields = {"method": {"type": "supervised", "supervised": {"hyperparameters": chosen}}, "metadata": {"by": "ann"}}
    job = await jobs.create(model="PUPIL", training_file=file.id, suffix="zoo", seed=3, **fields)
    assert (job.status, job.model, job.fine_tuned_model) == ("validating_files", "pupil", None)
    await client.files.delete(file.id)

    await has_ended(rig, job.id)
    (job,) = [each async for each in jobs.list(limit=1, metadata={"by": "ann"})]
    type(job).model_validate(job.to_dict())
    assert (job.status, job.error, job.seed, job.hyperparameters.to_dict()) == ("succeeded", None, 3, chosen)
    assert job.fine_tuned_model.startswith("pupil-ft-zoo-")
    assert pupil.stored == {job.fine_tuned_model: 12}

    events = [event async for event in jobs.list_events(job.id, limit=5)]
    assert events == (await jobs.list_events(job.id, limit=100)).data
    curve = [(event.data["step"], event.data["train_loss"]) for event in reversed(events) if event.type == "metrics"]
    assert curve == [(step, 1 / step) for step in range(1, 13)]
    assert f"baton deploy {job.fine_tuned_model}" in events[0].message
    (checkpoint,) = [each async for each in jobs.checkpoints.list(job.id)]
    for each in (checkpoint, *events):
        type(each).model_validate(each.to_dict())
    assert (checkpoint.step_number, checkpoint.fine_tuned_model_checkpoint) == (12, job.fine_tuned_model)

    with pytest.raises(openai.BadRequestError, match="has succeeded"):
        await jobs.cancel(job.id)
    assert await rig.statuses() == {}
    # The folder, two records and the events.
    await eventually(lambda: asyncio.sleep(0, len(list(rig.state.training.rglob("*"))) == 4))
    assert not holders_of(rig.state.root, b"zebra")

    nulls = dict.fromkeys(["validation_file", "suffix", "seed", "metadata", "integrations"])
    job = await jobs.create(model="pupil", training_file=(await web("ann")).file, **nulls)
    assert (await jobs.cancel(job.id)).status == "cancelled"


async def test_a_coordinator_that_stops_while_it_stores_the_result_stores_it_later_and_takes_no_step(pupil, web, rig):
    pupil.may_finish = False
    await submit(rig, "late", b"quick", epochs=5)
    await until(rig, "late", lambda standing: standing.activity and standing.activity.label == "Finishing")
    await rig.boot()
    assert (await act(rig, "late")).job.status is Status.RUNNING
    pupil.may_finish = True
    assert (await has_ended(rig, "late")).status is Status.SUCCEEDED
    assert (pupil.stored, pupil.taken) == ({"late": 5}, 5)
