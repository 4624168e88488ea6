"""What a cluster costs: a hop, an idle agent, the pause after a fault, and a copy over a long link."""

import contextlib
import itertools
import os
import signal
import statistics
import tempfile
import time
from pathlib import Path

import psutil

from tests.benchmarks.report import Figure
from tests.benchmarks.rows import Row
from tests.harness import wait_for
from tests.models import SMOL, download
from tests.network.agents import NO_ROOM, Machine, joined, on_loopback
from tests.network.harness import Network, Shape, obstacle
from tests.parity.tiny import save_model

NAMES = ("a", "b", "c")
STORY = "Write a long story about a cat."
HOP_MS = 2
HOP_ROUNDS = 9
RECOVERY_S = 20
IDLE_MB, IDLE_PERCENT, IDLE_S = 150, 2, 20
LONG_LINK = Shape(delay_ms=100, megabits_per_s=100, buffer_ms=200)
LONG_LINK_SHARE = 0.7


def _row(name, part):
    def measure(*_):
        with tempfile.TemporaryDirectory() as folder:
            yield from part(Path(folder))

    return Row(f"cluster/{name}", measure)


def hops(folder):
    """A tiny model shows the bare path. A real one also empties the processor's caches between one hop and the next."""
    tiny = save_model("llama", folder / "model", num_hidden_layers=6, eos_token_id=None)
    with on_loopback(folder, NAMES) as cluster:
        yield _hop(cluster["a"], "tiny", tiny, tokens=100)
        yield _hop(cluster["a"], "SmolLM2-135M", download(SMOL), tokens=30)


def idle_and_worker_faults(folder):
    with on_loopback(folder, NAMES) as cluster:
        asker, victim = _serve_smol(cluster)
        yield from _idle([psutil.Process(machine.process.pid) for machine in cluster.values()])
        for word, number in (("killed", signal.SIGKILL), ("frozen", signal.SIGSTOP)):
            (pid,) = (part["pid"] for part in asker.deployment()["slices"] if part["node"] == victim.name)
            yield _recovery(f"a worker is {word}", asker, lambda pid=pid, number=number: os.kill(pid, number))


def node_faults(folder):
    with on_loopback(folder / "killed", NAMES) as cluster:
        asker, victim = _serve_smol(cluster)
        yield _recovery("a node is killed", asker, victim.kill)
    with on_loopback(folder / "frozen", NAMES) as cluster, contextlib.ExitStack() as thaw:
        asker, victim = _serve_smol(cluster)
        yield _recovery("a node is frozen", asker, lambda: thaw.enter_context(victim.frozen()))


def in_namespaces(folder):
    assert not (reason := obstacle()), reason
    with Network() as network, joined([Machine(folder, name, network.host(name)) for name in NAMES]) as cluster:
        asker, victim = _serve_smol(cluster)
        yield _recovery("a node is cut off", asker, victim.host.cut)
    with Network() as network:
        near = Machine(folder, "near", network.host("near"))
        far = Machine(folder, "far", network.host("far", shape=LONG_LINK))
        with joined([near, far], founder=NO_ROOM):
            yield from _long_copy(near, far)


def _deploy(machine, name, slices):
    """Without speculation, so that a step is a token."""
    machine.run("deploy", name, "--slices", slices, "--context", 512, "--no-speculation")
    assert len({part["node"] for part in machine.deployment(name)["slices"]}) == slices


def _hop(machine, label, model, tokens):
    """The same layers on two nodes and on three, in turns."""
    names = {slices: f"{label}-in-{slices}" for slices in (2, 3)}
    for slices, name in names.items():
        machine.run("import", model, "--name", name)
        _deploy(machine, name, slices)

    def step_ms(name):
        began_s = time.perf_counter()
        reply = client.completions.create(model=name, prompt="Once upon", temperature=0, max_tokens=tokens)
        assert reply.usage.completion_tokens == tokens
        return 1000 * (time.perf_counter() - began_s) / tokens

    with machine.client() as client:
        rounds = [list(map(step_ms, names.values())) for _ in range(HOP_ROUNDS)]
    two_ms, three_ms = map(statistics.median, zip(*rounds, strict=True))
    measured = f"{three_ms - two_ms:.2f} ms (a step takes {two_ms:.2f} ms on two nodes, {three_ms:.2f} ms on three)"
    return Figure(
        f"one more hop on loopback, to {HOP_MS} ms: {label}", measured, (three_ms - two_ms) / HOP_MS, ceiling=1
    )


def _serve_smol(cluster):
    """The coordinator, which holds the model, and whichever other node runs the most layers."""
    coordinator = cluster[NAMES[0]]
    coordinator.run("import", download(SMOL), "--name", "smol")
    _deploy(coordinator, "smol", len(cluster))
    others = [part for part in coordinator.deployment()["slices"] if part["node"] != coordinator.name]
    return coordinator, cluster[max(others, key=lambda part: len(range(*part["layers"])))["node"]]


def _story(machine):
    return machine.stream("smol", STORY, temperature=0, max_tokens=32)


def _recovery(event, asker, fault):
    """A token or two may be on their way when the fault comes, so the one that counts ends the longest silence."""
    pids, expected, pieces = asker.pids(), list(_story(asker)), _story(asker)
    answer, times_s = list(itertools.islice(pieces, 8)), [time.monotonic()]
    fault()
    for piece in pieces:
        answer.append(piece)
        times_s.append(time.monotonic())
    assert answer == expected, f"the answers differ: {answer}, {expected}"
    after = asker.deployment()
    assert after["state"] == "ready" and asker.pids() != pids, f"the answer ended before the fault: {after}"
    pause_s = max(itertools.pairwise(times_s), key=lambda pair: pair[1] - pair[0])[1] - times_s[0]
    return Figure.at_most(f"next token after {event}", pause_s, RECOVERY_S, "s")


def _idle(agents):
    """The worst of the agents, in each measure."""
    for agent in agents:
        agent.cpu_percent()
    time.sleep(IDLE_S)
    percent = max(agent.cpu_percent() for agent in agents)
    megabytes = max(agent.memory_info().rss for agent in agents) / 1e6
    yield Figure.at_most("an idle agent's memory", megabytes, IDLE_MB, "MB")
    yield Figure.at_most("an idle agent's CPU", percent, IDLE_PERCENT, "% of a core")


def _long_copy(near, far):
    """From the moment that the far node knows what to fetch, so the slow start counts."""

    def progress():
        time.sleep(0.2)
        parts = [part for deployment in near.status()["deployments"] for part in deployment["slices"]]
        return next(((time.monotonic(), part) for part in parts if part["copy_bytes"]), None)

    near.run("import", download(SMOL), "--name", "smol")
    with near.start("deploy", "smol", "--context", 512) as deploy:
        began_s, first = ended_s, last = wait_for(progress)
        while last["copied_bytes"] < last["copy_bytes"] and deploy.poll() is None:
            ended_s, last = wait_for(progress)
        assert deploy.wait() == 0, deploy.stderr.read()
    megabits_per_s = 8e-6 * (last["copied_bytes"] - first["copied_bytes"]) / (ended_s - began_s)
    name = f"a slice's copy over {LONG_LINK.megabits_per_s} Mbit/s with a round trip of {2 * LONG_LINK.delay_ms} ms"
    yield Figure(name, f"{megabits_per_s:.0f} Mbit/s", megabits_per_s / LONG_LINK.megabits_per_s, floor=LONG_LINK_SHARE)
    trusted = sum(not machine.verdicts("suspect") for machine in (near, far))
    yield Figure("nodes that suspected nobody meanwhile", f"{trusted} of 2", trusted / 2, floor=1)


ROWS = [
    _row("hop", hops),
    _row("workers", idle_and_worker_faults),
    _row("nodes", node_faults),
    _row("links", in_namespaces),
]
