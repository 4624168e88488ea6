"""The time and the memory that `baton bundle` takes over a million events, which a running coordinator holds."""

import contextlib
import os
import random
import subprocess
import tarfile
import tempfile
import time
from pathlib import Path

from baton_agent.diagnostics import events
from baton_agent.diagnostics.envelope import Record
from baton_agent.diagnostics.store import Store
from baton_agent.node.folder import StateFolder
from tests.agent.diagnostics.records import add_records
from tests.agent.diagnostics.report.stories import MEMORY, SEGFAULT, id_of
from tests.benchmarks.report import Figure
from tests.harness import Node
from tests.memory import resident_bytes

EVENTS, LIMIT_S, LIMIT_MB = 1_000_000, 30, 500
NAMES = [f"node-{number}" for number in range(8)]


def _records(name, count, end_s):
    """A busy node's. For each heartbeat there are about two requests and half a line of log, and a snapshot to 15."""
    chance, ahead_s, ids = random.Random(name), 40.0 * NAMES.index(name), list(map(id_of, NAMES))
    members = tuple(events.MemberView(id_of(each), each, "alive", 1, True) for each in NAMES)
    for sequence in range(1, count + 1):
        time_s, draw = end_s - 0.55 * (count - sequence), chance.random()
        if (name, sequence) == (NAMES[5], count - 100):
            event = SEGFAULT
        elif sequence == count:
            event = events.NodeStopped(True, "it was asked to stop")
        elif draw < 0.28:
            event = events.Heartbeat(
                2.0, 0.001, ids[0], ahead_s + chance.uniform(-1e-4, 1e-4), chance.uniform(1e-3, 9e-3)
            )
        elif draw < 0.30:
            traffic = [[chance.randrange(10**9) for _ in range(5)] for _ in ids]
            links = tuple(events.LinkView(peer, "direct", chance.random(), *traffic.pop()) for peer in ids[1:])
            event = events.Snapshot(members, (events.NameView("big", 2, ids[0], ids[0]),), links, MEMORY, 10**11, {})
        elif draw < 0.44:
            event = events.Logged(
                "big.layers-4-7", "output", f"A step of {chance.randrange(256)} tokens took {draw} s."
            )
        else:
            times_s = [round(chance.uniform(0, 9), 4) for _ in range(2)]
            event = events.RequestFinished("big", "ok", *times_s, *(chance.randrange(999) for _ in range(5)))
        yield Record("run", id_of(name), name, id_of(name * 2), sequence, time_s + ahead_s, time_s - 1e9, event)


def _peak_bytes(pid):
    """Returns when the process has ended. Its `ru_maxrss` would count this process's peak, from before its exec."""
    peak_bytes = 0
    while not os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        with contextlib.suppress(TypeError):  # it has just ended, and has no memory
            peak_bytes = resident_bytes(pid)
        time.sleep(0.02)
    return peak_bytes


def measure(options, _):
    each = options.count(EVENTS) // len(NAMES)
    with tempfile.TemporaryDirectory() as folder:
        node, path = Node(Path(folder) / "state", baton=options.baton), Path(folder) / "bundle.tar.gz"
        node.run("key")
        store = Store(StateFolder(node.state).collected)
        for name in NAMES:
            add_records(store, id_of(name), _records(name, each, time.time()))
        with node.running("--run", "run"):
            agent_bytes, began_s = resident_bytes(node.process.pid), time.monotonic()
            with node.start("bundle", "-o", path, stderr=subprocess.DEVNULL) as command:
                command_bytes = _peak_bytes(command.pid)
                lead = command.stdout.read()
                _, status, usage = os.wait4(command.pid, 0)
            seconds = time.monotonic() - began_s
            agent_bytes = resident_bytes(node.process.pid) - agent_bytes
        assert status == 0
        assert lead.startswith(f"First cause: The worker on node {NAMES[5]} "), lead
        with tarfile.open(path) as archive:
            assert sum(1 for _ in archive.extractfile("timeline.jsonl")) > each * len(NAMES)
        raw = {"command_cpu_s": usage.ru_utime + usage.ru_stime, "bundle_bytes": path.stat().st_size}
    what = f"A bundle of {each * len(NAMES):,} events"
    yield Figure.at_most(what, seconds, LIMIT_S, "s", **raw)
    yield Figure.at_most(
        f"{what}: its memory, and the node's rise", (command_bytes + agent_bytes) / 1e6, LIMIT_MB, "MB"
    )
