"""Who may do what with a job, and how one waits and fails: real agents in this process, whose workers are scripted."""

import asyncio
import json
import shutil
import time
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from baton_agent.api.caller import identified
from baton_agent.api.files import FileApi
from baton_agent.api.fine_tuning import FineTuningApi
from baton_agent.api.openai import create_app
from baton_agent.documents.files import Files
from baton_agent.mesh.streams import StreamError
from baton_agent.models.importing import import_model
from baton_agent.models.store import Store
from baton_agent.training import checkpoints, chores, queue, running
from baton_agent.training.calls import Desk, Request
from baton_agent.training.record import Checkpoint, Failure, JobError, Options, Order, Source, Status
from baton_contract.examples import Prepared
from baton_contract.worker_pb2 import FORMAT_GGUF, Example, TrainingSizes
from tests.agent.coordinator.conftest import cluster, rig, rigs  # noqa: F401
from tests.agent.coordinator.rig import MB, eventually
from tests.agent.models.fakes import LAYERS, Told, store_model

# ruff: noqa: F811

pytestmark = pytest.mark.anyio

JOBS = "/v1/fine_tuning/jobs"
ROOMY = 400 * MB


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """Data that says "slow" is checked for ever, and any other is one example, long if it says "long"."""

    def prepare(state, job, progress, unwanted):
        request = json.loads(job.request)
        while b"slow" in Path(request["data"]).read_bytes():
            progress("Checking", 0, 0)
            time.sleep(0.02)
        size = Path(request["output"]).write_bytes(Example(tokens=[1, 2]).SerializeToString())
        tokens = 4000 if b"long" in Path(request["data"]).read_bytes() else 2
        return json.dumps(asdict(Prepared("a test", [size], [tokens], [1], []))).encode()

    monkeypatch.setattr(chores, "run_job", prepare)
    monkeypatch.setattr(running, "_RETRY_S", 0.05)
    monkeypatch.setattr(queue, "_TIDY_S", 0.05)


def stock(rig, name="pupil", **fields):
    manifest = (model := store_model(rig.state, f"{name}-source")).manifest
    manifest.training.CopyFrom(TrainingSizes(layer_values_per_rank=[10] * LAYERS, layer_values=[MB] * LAYERS))
    manifest.MergeFrom(type(manifest)(**fields))
    import_model(Told(rig.state.models, manifest), model.path, name)


async def submit(rig, name, data=b"slow", *, model="pupil", caller="admin", size_bytes=None, **options):
    async def pieces():
        yield data

    sources = {"training": Source(name="data", size_bytes=size_bytes or len(data))}
    order = Order(model=model, name=name, options=Options(**options), sources=sources)
    return (await Desk(rig.agent.cluster).submit(caller, order, {"training": pieces()})).job


async def act(rig, job, verb="get"):
    return await Desk(rig.agent.cluster).act(Request(caller="admin", job=job, verb=verb))


async def until(rig, job, condition):
    async def reached():
        return condition(standing := await act(rig, job)) and standing

    return await eventually(reached)


async def failure(rig, job):
    return (await until(rig, job, lambda standing: standing.job.failure)).job.failure


def folders(rig, pattern="ftjob-*"):
    return sorted(rig.state.training.glob(pattern))


@pytest.fixture
async def web(rig):
    """Gives a client for a caller, who has uploaded one file."""
    stock(rig)
    files = Files(rig.agent.cluster, rig.state, lambda _: False)
    app = create_app(rig.agent.router, FileApi(files))
    app.include_router(FineTuningApi(Desk(rig.agent.cluster), files).routes())

    async def connect(caller, purpose="fine-tune"):
        own_app = identified(app, caller)
        client = httpx.AsyncClient(transport=httpx.ASGITransport(own_app), base_url="http://baton")
        file = (await client.post("/v1/files", files={"file": b"slow"}, data={"purpose": purpose})).json()["id"]

        async def create(**fields):
            return await client.post(JOBS, json={"model": "pupil", "training_file": file} | fields)

        return SimpleNamespace(get=client.get, post=client.post, create=create, file=file, app=own_app)

    yield connect
    files._tidying.cancel()


async def test_a_key_has_only_its_own_jobs_and_files_and_the_clusters_key_has_every_job(web):
    ann, bob, admin = await web("ann"), await web("bob"), await web("admin")
    ids = [(await ann.create(metadata=tags)).json()["id"] for tags in ({"team": "x"}, None, {"team": "y"}, None)]
    assert (await ann.create()).json()["error"]["code"] == "too_many_jobs"
    assert (await bob.create(training_file=ann.file)).status_code == 404
    assert "alpha" not in (await bob.create(model="absent")).text
    own = (await bob.create()).json()["id"]
    for route in ("", "/events", "/checkpoints"):
        assert [(await each.get(f"{JOBS}/{ids[0]}{route}")).status_code for each in (ann, bob, admin)] == [
            200,
            404,
            200,
        ]
    for route in ("cancel", "pause", "resume"):
        assert (await bob.post(f"{JOBS}/{ids[0]}/{route}")).status_code == 404

    async def listed(client, query=""):
        page = (await client.get(f"{JOBS}?{query}")).json()
        return [job["id"] for job in page["data"]], page["has_more"]

    assert await listed(bob) == ([own], False)
    assert await listed(admin, "limit=2") == ([own, ids[3]], True)
    assert await listed(ann, f"limit=2&after={ids[2]}") == ([ids[1], ids[0]], False)
    assert await listed(ann, "metadata[team]=y") == ([ids[2]], False)
    assert await listed(ann, "metadata=null") == ([ids[3], ids[1]], False)
    assert (await admin.post(f"{JOBS}/{ids[0]}/cancel")).json()["status"] == "cancelled"
    assert (await ann.create()).status_code == 200


async def test_what_is_not_supported_is_refused_by_name(web, rig):
    ann, other = await web("ann"), await web("ann", purpose="user_data")
    epochs = {"hyperparameters": {"n_epochs": 2}}
    for param, fields in [
        ("integrations", {"integrations": [{"type": "wandb"}]}),
        ("method.type", {"method": {"type": "dpo"}}),
        ("method.dpo", {"method": {"type": "supervised", "dpo": {}}}),
        ("hyperparameters.beta", {"hyperparameters": {"beta": 1}}),
        ("hyperparameters.n_epochs", {"hyperparameters": {"n_epochs": 0}}),
        ("hyperparameters", {**epochs, "method": {"type": "supervised", "supervised": epochs}}),
        ("suffix", {"suffix": "../up"}),
        ("validation_file", {"validation_file": other.file}),
    ]:
        reply = await ann.create(**fields)
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
    assert not folders(rig)


async def test_a_job_that_cannot_succeed_is_refused_before_its_data_is_kept(cluster, monkeypatch):
    a, b = await cluster(ROOMY, ROOMY, store="b")
    stock(b), stock(b, "packed", format=FORMAT_GGUF)
    first = await submit(b, "first")
    for words, name, fields in [
        ("GGUF.*safetensors", "new", {"model": "packed"}),
        ("safetensors model that makes text", "new", {"model": "alpha"}),
        ("no model named 'absent'", "new", {"model": "absent"}),
        ("already a model named ALPHA", "ALPHA", {}),
        ("Another job is making first", "FIRST", {}),
        ("only 6 layers", "new", {"slices": 7}),
        ("at most 4,096 tokens", "new", {"max_tokens": 5000}),
        ("became shorter", "new", {"size_bytes": 5}),
        ("sent more", "new", {"data": bytes(8 * MB), "size_bytes": 5}),
    ]:
        with pytest.raises(JobError, match=words):
            await submit(b, name, **fields)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100 * MB, total=1000 * MB))
    with pytest.raises(JobError, match=r"a needs 18\d MB in .* and has 100 MB free"):
        await submit(b, "new", full=True)
    assert [path.name for path in folders(a)] == [first.id]

    with pytest.raises(StreamError, match="Only the coordinator"):
        async with b.agent.cluster.mesh.open(a.agent.cluster.id, checkpoints.SERVICE) as stream:
            await stream.receive()
    await a.stop()
    await b.until_sees(a, "left")
    with pytest.raises(JobError, match="coordinator keeps the fine-tuning jobs, and a has left"):
        await act(b, "first")


async def test_jobs_take_turns_through_a_restart_and_a_cancelled_one_leaves_no_examples(rig):
    stock(rig)
    rig.script({"load": "deadlock"})
    first, second = await submit(rig, "first", b"quick"), await submit(rig, "second", b"quick")
    await until(rig, "second", lambda standing: standing.job.status is Status.QUEUED)
    await rig.until("loading", f"training@{first.id}")
    (rig.state.training / "ftjob-half/examples").mkdir(parents=True)
    await rig.boot()
    await until(rig, "first", lambda standing: standing.job.setbacks == 1)
    assert (await act(rig, "second")).job.status is Status.QUEUED

    assert (await act(rig, "first", "pause")).job.can_resume
    await rig.until("loading", f"training@{second.id}")
    assert (await act(rig, "first", "resume")).job.status is Status.QUEUED
    with pytest.raises(JobError, match="Pause it or cancel it first"):
        await act(rig, "second", "delete")
    await act(rig, "second", "cancel")
    assert [path.parent.name for path in folders(rig, "ftjob-*/examples")] == [first.id]
    await act(rig, "first", "cancel")
    assert (await rig.statuses(), folders(rig, "ftjob-*/examples")) == ({}, [])
    for verb, words in [("resume", "examples were deleted"), ("keep", "no checkpoint")]:
        with pytest.raises(JobError, match=words):
            await act(rig, "first", verb)
    await act(rig, "first", "delete")
    assert [path.name for path in folders(rig)] == [second.id]


async def test_a_job_that_gets_nowhere_fails_with_the_cause(rig, monkeypatch):
    stock(rig)
    monkeypatch.setattr(running, "MAX_SETBACKS", 1)
    await submit(rig, "futile", b"quick")  # a scripted worker cannot restore
    assert "interrupted 2 times" in (message := (await failure(rig, "futile")).message)
    assert "could not restore a checkpoint" in message

    rig.script({"load": "deadlock"})
    monkeypatch.setattr(chores, "PATIENCE_S", 0.3)
    await submit(rig, "stuck", b"quick")
    assert "did not load" in (await failure(rig, "stuck")).message

    rig.script()
    monkeypatch.setattr(chores, "PATIENCE_S", 90)
    with monkeypatch.context() as patch:
        patch.setattr(queue, "require_disk", lambda *_: None)
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10 * MB, total=1000 * MB))
        await submit(rig, "cramped", b"quick")
        assert "for its part of a checkpoint" in (await failure(rig, "cramped")).message
        assert (await act(rig, "cramped")).job.setbacks == 0
    assert (await rig.statuses(), folders(rig, "ftjob-*/examples")) == ({}, [])


async def test_a_job_that_would_not_fit_is_refused_without_waiting_for_the_jobs_ahead(rig):
    stock(rig, training=TrainingSizes(scratch_bytes_per_token=20_000, embedding_values=5 * MB))
    rig.script({"load": "deadlock"})
    await rig.boot(250 * MB)
    ahead = await submit(rig, "ahead", b"quick")
    await rig.until("loading", f"training@{ahead.id}")

    with pytest.raises(JobError, match=r"does not fit.*in place of --full"):
        await submit(rig, "wide", b"quick", full=True)
    await submit(rig, "long", b"long")
    assert "examples of at most" in (await failure(rig, "long")).message
    # There is no room for two, but the one ahead will have ended.
    await submit(rig, "patient", b"quick")
    await until(rig, "patient", lambda standing: standing.job.status is Status.QUEUED)

    await act(rig, "patient", "pause")
    await rig.boot(50 * MB)
    with pytest.raises(JobError, match="does not fit"):
        await act(rig, "patient", "resume")
    assert (await act(rig, "patient")).job.status is Status.PAUSED


async def test_a_name_means_the_job_that_has_not_ended(rig):
    stock(rig)
    older = await submit(rig, "twin")
    await act(rig, "twin", "pause")
    rig.agent.seat.jobs.books[older.id].change(status=Status.FAILED, failure=Failure(code="", message=""))
    newer = await submit(rig, "twin")
    assert (await act(rig, "twin", "cancel")).job.id == newer.id
    await act(rig, older.id, "resume")
    assert (await act(rig, "twin", "cancel")).job.id == older.id


async def test_old_checkpoints_and_a_revoked_keys_jobs_are_deleted_and_a_damaged_checkpoint_is_never_stored(rig):
    stock(rig)
    await rig.agent.keys.create("ann", 1)
    (key,) = rig.agent.keys.ledger.named.values()
    await submit(rig, "hers", caller=key.id)
    await rig.agent.keys.revoke("ann")
    await eventually(lambda: asyncio.sleep(0, not folders(rig)))

    rig.script({"load": "deadlock"})
    for number, caller in enumerate(["bob", *["admin"] * 5], start=-1):
        book = rig.agent.seat.jobs.books[(await submit(rig, f"job{number}", b"quick", caller=caller)).id]
        await until(rig, book.job.id, lambda standing: standing.job.recipe)
        await act(rig, book.job.id, "pause")
        with book.folder.working() as work:
            (work / "layer").write_text("weights")
            await book.commit(
                Checkpoint(step=1, created_s=0, train_loss=0, valid_loss=0, checksums={"layer": ""}), work
            )
        book.change(status=Status.FAILED, failure=Failure(code="", message=""), finished_s=int(time.time()) + number)
    await until(rig, "job0", lambda standing: not standing.checkpoint)
    assert [(await act(rig, f"job{number}")).job.can_resume for number in range(5)] == [False, *[True] * 4]
    assert (await act(rig, "job-1")).job.can_resume  # the oldest of all, but another key's
    assert len(folders(rig, "ftjob-*/examples")) == len(folders(rig, "ftjob-*/checkpoint-*")) == 5
    with pytest.raises(JobError, match="checkpoint is damaged"):
        await act(rig, "job4", "keep")
    assert not Store(rig.state.models).find("job4-step-1")
