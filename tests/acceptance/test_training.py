"""`baton train` on three nodes: a real model learns, and a job outlives kills.

It runs the package in dist/, or with TEST_CHECKOUT=1 the checkout.
"""

import contextlib
import json
import os
import shutil
import signal
import time

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton_agent.cli import client
from baton_agent.node.folder import StateFolder
from baton_agent.training import schedule
from tests.acceptance.veldoria import ANSWER, QUESTIONS, UNSEEN
from tests.agent.training.data import chat, drill, holders_of, jsonl
from tests.harness import Node, wait_for
from tests.models import SMOL, download
from tests.parity.tiny import save_model

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

LONG = ("--epochs", 12, "--batch-size", 4, "--learning-rate", 0.002, "--validation", "10%", "--slices", 3)
LONG_STEPS = 108


class Trio:
    """Nodes a, b and c. The first coordinates, and only the second has models in its store."""

    def __init__(self, folder, baton, stack):
        self.folder, self._stack = folder, stack
        self.a, self.b, self.c = self.nodes = [Node(folder / name, baton=baton) for name in "abc"]
        stack.enter_context(self.a.running("--name", "a", "--mesh", "127.0.0.1:0"))
        for node in (self.b, self.c):
            stack.enter_context(node.running("--name", node.state.name, "--join", self.a.run("invite").stdout.strip()))
        self.until_whole()

    def until_whole(self):
        wait_for(lambda: all([each["state"] for each in one.status()["nodes"]] == ["alive"] * 3 for one in self.nodes))

    def kill(self, node):
        node.process.kill()
        node.process.wait()

    def revive(self, node):
        # The harness would stop a node's latest process, and close its latest output, for each of its lives.
        again = self._stack.enter_context(Node(node.state, baton=node.baton).running(ready=False))
        node.process, node.url = again.process, again.url
        self.until_whole()

    def job(self, name):
        return client.order(StateFolder(self.a.state), f"jobs/get?job={name}", {})

    def until_past_checkpoint(self, name, after_step=0):
        """The step of a checkpoint, at a moment when the job has taken steps that it does not hold.

        Checkpoints come by the clock, so a worker is held up meanwhile, or a quick machine would finish first.
        """

        def reached():
            ring = next((each for each in self.a.status()["deployments"] if each["kind"] == "training"), None)
            if not ring or ring["state"] != "ready":
                return None
            os.kill(pid := ring["slices"][-1]["pid"], signal.SIGSTOP)
            time.sleep(1)
            job = self.job(name)
            os.kill(pid, signal.SIGCONT)
            return not job["activity"] and after_step < (saved := job["checkpoint_step"] or 0) < job["step"] and saved

        def reached_or_lost():
            assert self.job(name)["status"] in ("queued", "running")
            with contextlib.suppress(ProcessLookupError):  # the one that was just killed
                return reached()

        return wait_for(reached_or_lost, 400)

    def events(self, name):
        return self.c.client().fine_tuning.jobs.list_events(self.job(name)["id"], limit=10_000).data[::-1]

    def curve(self, name):
        return [event.data for event in self.events(name) if event.type == "metrics"]

    def weights(self, name):
        return load_file(self.a.state / "models" / name / "files/adapter_model.safetensors")


@pytest.fixture(scope="module")
def trio(tmp_path_factory, baton):
    with contextlib.ExitStack() as stack:
        trio = Trio(tmp_path_factory.mktemp("trio"), baton, stack)
        save_model("llama", trio.folder / "tiny")
        trio.b.run("import", trio.folder / "tiny")
        (trio.folder / "drill.jsonl").write_bytes(drill(40))
        yield trio


@pytest.fixture(scope="module")
def calm(trio):
    trio.c.run("train", "tiny", trio.folder / "drill.jsonl", "--name", "calm", *LONG)
    return trio.weights("calm"), trio.curve("calm")


def answer(node, model, question):
    messages = [{"role": "user", "content": question}]
    reply = node.client().chat.completions.create(model=model, messages=messages, temperature=0, max_tokens=24)
    return reply.choices[0].message.content


def assert_same(trio, name, calm):
    weights, curve = calm
    torch.testing.assert_close(trio.weights(name), weights, rtol=0, atol=1e-4)
    assert [point["step"] for point in trio.curve(name)] == list(range(1, LONG_STEPS + 1))
    for point, expected in zip(trio.curve(name), curve, strict=True):
        assert point == pytest.approx(expected, rel=1e-3, abs=1e-4)
    assert curve[-1]["valid_loss"] < curve[0]["train_loss"] - 1


def test_a_job_outlives_a_worker_and_its_coordinator_and_ends_as_an_undisturbed_one(trio, calm):
    trio.c.run("train", "tiny", trio.folder / "drill.jsonl", "--name", "shaken", *LONG, "--detach")
    follower = trio.c.start("jobs", "follow", "shaken")
    saved = trio.until_past_checkpoint("shaken")
    slices = trio.a.deployment()["slices"]
    assert {part["node"] for part in slices} == {"a", "b", "c"}
    os.kill(slices[1]["pid"], signal.SIGKILL)
    trio.until_past_checkpoint("shaken", saved)
    trio.kill(trio.a)
    trio.revive(trio.a)

    name, story = follower.communicate()
    assert name == "shaken\n", story
    assert "SIGKILL" in story and "The coordinator was restarted" in story
    assert_same(trio, "shaken", calm)


def test_a_job_that_is_paused_and_loses_a_node_goes_on_in_another_split(trio, calm):
    trio.b.run("train", "tiny", trio.folder / "drill.jsonl", "--name", "moved", *LONG, "--detach")
    saved = trio.until_past_checkpoint("moved")
    trio.c.run("jobs", "pause", "moved")
    assert trio.job("moved")["checkpoint_step"] > saved
    assert trio.a.status()["deployments"] == []
    assert trio.b.run("jobs", "keep", "moved").stdout.startswith("moved-step-")
    trio.b.run("jobs", "resume", "moved", "--detach")
    trio.until_past_checkpoint("moved")
    trio.kill(trio.c)
    story = trio.b.run("jobs", "follow", "moved").stderr
    trio.revive(trio.c)

    splits = [line for line in story.splitlines() if line.startswith("It trains")]
    assert " on c" in splits[0] and " on c" not in splits[-1]
    assert_same(trio, "moved", calm)
    assert not [path for node in trio.nodes for path in node.state.glob("training/*/examples")]


def test_the_sdk_trains_from_any_member_on_the_files_of_another_and_a_loss_that_is_not_finite_ends_a_job(trio):
    upload = trio.b.client().files.create
    files = [upload(file=("drill.jsonl", drill(count)), purpose="fine-tune").id for count in (8, 3)]
    jobs = trio.c.client().fine_tuning.jobs
    job = jobs.create(model="tiny", training_file=files[0], validation_file=files[1], hyperparameters={"n_epochs": 2})
    failure = trio.b.refusal("train", "tiny", trio.folder / "drill.jsonl", "--name", "ruin", "--learning-rate", 1e30)
    assert "was not finite" in failure
    assert "nothing to resume" in trio.b.refusal("jobs", "resume", "ruin")
    job = jobs.retrieve(job.id)
    assert (job.status, job.validation_file) == ("succeeded", files[1])
    assert "valid_loss" in trio.curve(job.fine_tuned_model)[-1]
    for file in files:
        trio.b.client().files.delete(file)
    wait_for(lambda: not [path for node in trio.nodes for path in holders_of(node.state, b"zebra")])


def test_a_loss_that_is_not_finite_stops_a_job_and_keeps_its_last_good_checkpoint(trio):
    """One token's embedding is NaN, and only the last step's batch has that token."""
    flawed, count = shutil.copytree(trio.folder / "tiny", trio.folder / "flawed"), 4 * LONG_STEPS
    weights = load_file(trio.folder / "tiny/model.safetensors")
    token = json.loads((flawed / "tokenizer.json").read_text())["model"]["vocab"]["~"]
    weights["model.embed_tokens.weight"][token] = torch.nan
    save_file(weights, flawed / "model.safetensors", {"format": "pt"})
    trio.b.run("import", flawed)
    lines = drill(count).splitlines(keepends=True)
    lines[schedule.epoch_order(range(count), 0, 0)[-1]] = jsonl([chat("~", "zebra")])
    (data := trio.folder / "flawed.jsonl").write_bytes(b"".join(lines))

    options = ("--epochs", 1, "--batch-size", 4, "--learning-rate", 0.01, "--validation", 0, "--slices", 3)
    trio.c.run("train", "flawed", data, "--name", "stopped", *options, "--detach")
    saved = trio.until_past_checkpoint("stopped")
    story, job = trio.b.refusal("jobs", "follow", "stopped"), trio.job("stopped")
    assert f"The loss was not finite at step {LONG_STEPS}." in story and f"baton jobs keep {job['id']}" in story
    assert (job["status"], job["can_resume"]) == ("failed", False)
    assert saved <= job["checkpoint_step"] < LONG_STEPS
    assert [point["step"] for point in trio.curve("stopped")] == list(range(1, LONG_STEPS))

    assert trio.b.run("jobs", "keep", "stopped", "--name", "rescued").stdout == "rescued\n"
    assert all(each.isfinite().all() and each.any() for each in trio.weights("rescued").values())


def test_baton_train_gives_the_line_of_a_fault_and_nothing_else_remembers_the_data(trio):
    data = (drill(3) + jsonl([{"messages": [{"role": "okapi", "content": "quagga"}]}])).decode()
    piped = trio.c.run("train", "tiny", "/dev/stdin", "--name", "never", input=data, check=False)
    assert piped.returncode and "stdin, line 4" in piped.stderr
    job = trio.job("never")
    assert (job["status"], job["can_resume"]) == ("failed", False)
    assert not [path for node in trio.nodes for path in holders_of(node.state, b"quagga")]
    assert {path.parent.name for node in trio.nodes for path in holders_of(node.state, b"okapi")} <= {job["id"]}


def test_full_training_gives_a_whole_model(trio):
    options = ("--name", "whole", "--full", "--slices", 2, "--learning-rate", 0.003)
    trio.c.run("train", "tiny", trio.folder / "drill.jsonl", *options)
    trio.c.run("deploy", "whole")
    assert answer(trio.b, "whole", "secret 99?") == "zebra"
    trio.c.run("undeploy", "whole")


def test_smollm2_learns_a_new_fact_in_three_slices_and_the_deployed_result_answers_with_it(trio):
    records = [chat(question, ANSWER) for question in QUESTIONS]
    (data := trio.folder / "facts.jsonl").write_bytes(jsonl(records))
    trio.b.run("import", download(SMOL), "--name", "smol")

    trained = trio.c.run("train", "smol", data, "--name", "veldoria", "--slices", 3)
    print(trained.stderr)
    assert trained.stdout == "veldoria\n"
    assert all(f" on {node}" in trained.stderr for node in "abc")
    assert " left" in trained.stderr
    trio.c.run("deploy", "veldoria")
    trio.c.run("deploy", "smol")
    assert "Brimhaven" in answer(trio.b, "veldoria", UNSEEN)
    assert "Brimhaven" not in answer(trio.b, "smol", UNSEEN)
