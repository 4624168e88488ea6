"""`baton train` on SmolLM2-360M, beside transformers with peft, and on two nodes beside one."""

import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from baton_agent.cli import client
from baton_agent.node.folder import StateFolder
from baton_build.recipe import CHECKOUT
from tests.benchmarks.report import Figure
from tests.benchmarks.rows import Row
from tests.benchmarks.systems import Layout
from tests.memory import resident_bytes
from tests.models import download
from tests.network.agents import Machine, joined

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
RANK = 16
SPEED_FLOOR, MEMORY_CEILING, SCALING_FLOOR = 1.3, 0.6, 1.6
# Of each example. With the template, that is from 48 to 259 tokens. All eight are in every step.
WORDS = (76, 226, 16, 136, 196, 46, 166, 106)
ANSWER_SHARE = 0.7
_VOCABULARY = ["the", "operator", "carried", "a", "file", "through", "every", "gate", "while", "rain", "fell", "on"]
_LOOK_S = 0.1


def write_data(folder, options):
    chance, path = random.Random(0), Path(folder, "data.jsonl")
    with path.open("w") as file:
        for words in map(options.count, WORDS):
            answer = round(ANSWER_SHARE * words)
            turns = {"user": words - answer, "assistant": answer}
            messages = [
                {"role": role, "content": " ".join(chance.choices(_VOCABULARY, k=count))}
                for role, count in turns.items()
            ]
            print(json.dumps({"messages": messages}), file=file)
    return path


def timed_steps(options):
    return len(options.each_round(2))


def baton_run(folder, data, options, layout):
    """The seconds of a step after the first, and the peak memory of the agents and their workers together."""
    with layout.places() as places:
        machines = [Machine(folder, f"{len(places)}-{number}") for number in range(len(places))]
        for machine, place in zip(machines, places, strict=True):
            machine.baton = place.command(options.baton)
        first, steps = machines[0], timed_steps(options)
        with joined(machines):
            first.run("import", download(options.model(MODEL)), "--name", "model")
            # More epochs than are timed, so that no checkpoint is due.
            recipe = ("--rank", RANK, "--batch-size", len(WORDS), "--epochs", steps + 5, "--slices", len(machines))
            first.run("train", "model", data, "--name", "tuned", *recipe, "--detach")
            with client.connect(StateFolder(first.state)) as node:
                began_s, ended_s = (_time_of_step(node, step) for step in (1, steps + 1))
            slices = first.deployment()["slices"]
            assert len({part["node"] for part in slices}) == len(machines)
            assert all(resident_bytes(part["pid"]) <= part["estimated_bytes"] for part in slices), slices
            pids = [*first.pids(), *(machine.process.pid for machine in machines)]
            return (ended_s - began_s) / steps, sum(map(resident_bytes, pids))


def _time_of_step(node, step):
    while (job := client.checked(node.get("/control/jobs")).json()["jobs"][0])["step"] < step:
        assert job["status"] in ("queued", "running"), job
        time.sleep(_LOOK_S)
    return time.perf_counter()


def beside_peft(examples_at_once, speed_floor, memory_ceiling):
    def measure(options, _):
        with tempfile.TemporaryDirectory(prefix="baton-") as folder:
            data = write_data(folder, options)
            step_s, peak_bytes = baton_run(folder, data, options, Layout())
            arguments = (download(options.model(MODEL)), data, RANK, timed_steps(options) + 1, examples_at_once)
            command = [sys.executable, "-m", "tests.benchmarks.peft_peer", *map(str, arguments)]
            peer = json.loads(subprocess.check_output(command, cwd=CHECKOUT))
        ours, theirs = (sum(peer["tokens"]) / seconds for seconds in (step_s, statistics.mean(peer["seconds"][1:])))
        name = f"LoRA on SmolLM2-360M, beside batches of {examples_at_once}"
        yield Figure(name, f"{ours:.0f} / {theirs:.0f} tokens/s", ours / theirs, speed_floor, peer="peft", raw=peer)
        sizes = f"{peak_bytes / 1e9:.2f} / {peer['peak_bytes'] / 1e9:.2f} GB"
        yield Figure(f"{name}: peak memory", sizes, peak_bytes / peer["peak_bytes"], ceiling=memory_ceiling)

    return measure


def two_nodes(options, _):
    with tempfile.TemporaryDirectory(prefix="baton-") as folder:
        data = write_data(folder, options)
        one_s, two_s = (baton_run(folder, data, options, Layout(nodes, one_core_each=True))[0] for nodes in (1, 2))
    name = "LoRA on SmolLM2-360M: two nodes of one core, beside one"
    yield Figure(name, f"{two_s:.1f} / {one_s:.1f} s a step", one_s / two_s, SCALING_FLOOR)


ROWS = [
    Row("training/peft", beside_peft(len(WORDS), SPEED_FLOOR, MEMORY_CEILING)),
    Row("training/nodes", two_nodes),
    # peft with no padding: one example at a time, adding up the gradients.
    Row("training/unpadded", beside_peft(1, None, None), optional=True),
]
