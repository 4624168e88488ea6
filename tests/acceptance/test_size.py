"""`make size`: a model of 4.9 GB, under memory limits that the kernel enforces. It prints each step's time and peak.

The tests are steps of one story, and each deletes what the next does not need.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import gguf
import numpy as np
import pytest
from tokenizers import Tokenizer

from baton_agent.durable import delete
from baton_agent.sizes import format_bytes
from tests.acceptance import large_model
from tests.cgroups import memory_group
from tests.harness import wait_for
from tests.network.agents import NO_ROOM, Machine, joined

pytestmark = pytest.mark.timeout(1800)

GIB = 2**30
# Of each node that runs a slice: what it is told that its workers may use, and what the kernel lets it all have.
# A GGUF's last slice is planned with room for its head twice, since some processors repack it.
MEMORY = {"large": ("3.9GB", 4_100_000_000), "large-f16": ("4.75GB", 4_900_000_000)}
DISK_BYTES = 20_000_000_000
PROMPT = [1, 504, 70_000, large_model.VOCABULARY - 1]
# In nats. llama.cpp rounds each product's input to the weights' 16 bits.
TOLERANCE = {"large": 0.002, "large-f16": 0.02}


class Story:
    def __init__(self, folder, baton):
        self.folder, self._baton = folder, baton

    def machine(self, name, group=None):
        machine = Machine(self.folder, name)
        machine.baton = group.command(self._baton) if group else list(self._baton)
        return machine

    @contextlib.contextmanager
    def step(self, title, *groups):
        """Files that others have cached would cost these groups nothing, so they are dropped from memory first."""
        for path in files_in(self.folder):
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        began_s = time.monotonic()
        with contextlib.ExitStack() as stack:
            samples = [stack.enter_context(group.sampled()) for group in groups]
            yield
        self.report(title, time.monotonic() - began_s, samples)
        assert not any(group.kills() for group in groups)

    def report(self, title, took_s, samples):
        used_bytes = disk_bytes(self.folder)
        peaks = ", ".join(format_bytes(max(each)) for each in samples) or "-"
        print(f"\n{title}: {took_s:.0f} s. Private memory at its peak: {peaks}. Disk: {format_bytes(used_bytes)}.")
        assert used_bytes < DISK_BYTES

    def within_a_gibibyte(self, title, *command):
        with memory_group(GIB) as group, self.step(title, group):
            self.machine("a", group).run(*command)
            assert group.times_full(), "it never came up against the limit"

    def disband(self):
        """Leaves nothing of the cluster but the first node's models."""
        for path in self.folder.glob("?/*"):
            if path != self.folder / "a/models":
                delete(path)


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def disk_bytes(folder):
    total = 0
    for path in files_in(folder):
        with contextlib.suppress(FileNotFoundError):  # a running node's draft
            total += 512 * path.stat().st_blocks
    return total


@pytest.fixture(scope="module", autouse=True)
def limits_work():
    """Skipped, `make size` would pass with nothing shown."""
    try:
        with memory_group(GIB):
            pass
    except pytest.skip.Exception as reason:
        pytest.fail(str(reason))


@pytest.fixture(scope="module")
def story(tmp_path_factory, baton):
    folder = tmp_path_factory.mktemp("size")
    try:
        assert shutil.disk_usage(folder).free > DISK_BYTES, f"{folder} needs {format_bytes(DISK_BYTES)}"
        yield Story(folder, baton)
    finally:
        shutil.rmtree(folder)


@pytest.fixture(scope="module")
def oracle():
    """The right logprobs, and those with each layer left out, or replaced by the one before it."""
    layers = list(range(large_model.LAYERS))
    without = [layers[:layer] + layers[layer + 1 :] for layer in layers]
    replaced = [[*layers[:layer], layers[layer - 1], *layers[layer + 1 :]] for layer in layers]
    right, *wrong = large_model.logprobs(PROMPT, [layers, *without, *replaced])
    return right, wrong


def test_the_limit_kills_a_program_that_holds_a_gibibyte():
    def hold(size_bytes):
        return subprocess.run(group.command([sys.executable, "-c", f"b'x' * {size_bytes}"]), check=False).returncode

    with memory_group(GIB) as group:
        assert (hold(GIB // 2), group.kills()) == (0, 0)
        assert (hold(GIB), group.kills()) == (-9, 1)


def test_a_wrong_or_missing_layer_would_show(oracle):
    right, wrong = oracle
    likeliest = np.argsort(-right)[:5]
    assert min(np.abs(each - right)[likeliest].max() for each in wrong) > 10 * max(TOLERANCE.values())


def test_it_is_imported(story):
    with story.step("Write the model"):
        source = large_model.write(story.folder / "source")
    sizes = [path.stat().st_size for path in source.glob("*.safetensors")]
    assert len(sizes) > 2 and sum(sizes) > 4 * GIB and max(sizes) > 2 * 10**9
    story.within_a_gibibyte("Import", "import", source, "--name", "large")
    shutil.rmtree(source)


def test_it_is_carried_in_parts(story):
    (stick := story.folder / "stick").mkdir()
    (before,) = story.machine("a").json("models")["models"]
    story.within_a_gibibyte("Export", "export", "large", "-o", stick / "large.tar", "--part-size", "4GB")
    story.machine("a").run("remove", "large")
    story.within_a_gibibyte("Import the carried parts", "import", min(stick.iterdir()))
    assert story.machine("a").json("models")["models"][0]["digest"] == before["digest"]
    shutil.rmtree(stick)


def test_it_is_sliced_copied_and_served_as_safetensors(story, oracle):
    serve(story, "large", oracle[0])


def test_it_is_quantised(story):
    story.within_a_gibibyte("Convert to q4_0", "convert", "large", "--quantize", "q4_0")
    story.machine("a").run("remove", "large-q4_0")


def test_it_is_converted(story):
    story.within_a_gibibyte("Convert to f16", "convert", "large", "--quantize", "f16")
    story.machine("a").run("remove", "large")
    (path,) = (story.folder / "a/models/large-f16/files").iterdir()
    assert sum(tensor.data_offset > 4 * GIB for tensor in gguf.GGUFReader(path).tensors) > 9  # over a layer's


def test_it_is_sliced_copied_and_served_as_a_gguf(story, oracle):
    serve(story, "large-f16", oracle[0])


def serve(story, name, expected):
    """Node a has the store and 1 GiB. The others have too little for the model, and only 1 GiB while they copy."""
    memory, node_bytes = MEMORY[name]
    assert node_bytes < sum(path.stat().st_size for path in (story.folder / "a/models" / name / "files").iterdir())
    with contextlib.ExitStack() as stack:
        limits = {"a": GIB} | dict.fromkeys("bcd", node_bytes)
        groups = {node: stack.enter_context(memory_group(limit)) for node, limit in limits.items()}
        machines = [story.machine(node, group) for node, group in groups.items()]
        stack.callback(story.disband)
        cluster = stack.enter_context(joined(machines, "--memory", memory, founder=NO_ROOM))
        a, options = cluster["a"], ("--context", 128, "--parallel", 4, "--no-speculation")
        assert "does not fit" in a.refusal("plan", name, "--slices", 1, *options)

        with story.step(f"Deploy {name} (a, b, c, d)", *groups.values()), ThreadPoolExecutor() as threads:
            deploy = threads.submit(a.run, "deploy", name, *options)
            watch = partial(copy_within_a_gibibyte, story, deploy, node_bytes)
            copied = list(threads.map(watch, machines[1:], list(groups.values())[1:]))
            deploy.result()
        slices = a.deployment()["slices"]
        print(*(f"{part['node']} has layers {part['layers']}." for part in slices))
        assert len(slices) > 1 and sum(size_bytes > 2 * GIB for size_bytes in copied) >= 2, copied

        with story.step(f"Answer from {name} (a, b, c, d)", *groups.values()):
            check_answer(cluster["d"], name, expected)

        with memory_group(2 * GIB) as group, story.step(f"Verify {name}", group):
            report = story.machine("a", group).json("verify", name, "--prompt-tokens", 80)
        assert report["passed"]
        assert [part["restarts"] for part in a.deployment()["slices"]] == [0] * len(slices)
        assert not any(group.kills() for group in groups.values())


def check_answer(machine, name, expected):
    with machine.client() as client:
        reply = client.completions.create(model=name, prompt=PROMPT, max_tokens=1, temperature=0, logprobs=5)
    spell = Tokenizer.from_str(large_model.tokenizer()).decode
    likeliest = {spell([int(token)]): expected[token] for token in np.argsort(-expected)[:20]}
    (found,) = reply.choices[0].logprobs.top_logprobs
    assert len(found) == 5 and reply.choices[0].text == next(iter(likeliest))
    error = max(abs(logprob - likeliest[token]) for token, logprob in found.items())
    print(f"\nIts five likeliest tokens are within {error:.5f} nats of the oracle's.")
    assert error < TOLERANCE[name]


def copy_within_a_gibibyte(story, deploy, node_bytes, machine, group):
    """From when the plan has counted the node's memory until its worker starts. Gives the bytes copied meanwhile."""
    wait_for(lambda: deploy.done() or any(machine.state.glob("copies/*/files")), timeout_s=600)
    if deploy.done():
        return 0
    group.limit(GIB)
    began_s, before_bytes = time.monotonic(), disk_bytes(machine.state)
    with group.sampled() as samples:
        try:
            wait_for(lambda: deploy.done() or any(machine.state.glob("workers/*")), timeout_s=1200)
        finally:
            group.limit(node_bytes)
    story.report(f"Copy to {machine.name}", time.monotonic() - began_s, [samples])
    return disk_bytes(machine.state) - before_bytes
