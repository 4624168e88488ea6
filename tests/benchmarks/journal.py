"""What the journal takes from decoding, and that a collector in trouble takes nothing.

Two runs' token rates differ by more than 1% by chance. So a real node gives the pace of its records, and the journal's
processor time at that pace is measured alone. All of it is counted as if decoding had waited for it.
"""

import asyncio
import contextlib
import signal
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock
from urllib.parse import urlsplit

from baton_agent.diagnostics.events import Heartbeat, Snapshot
from tests.agent.coordinator.rig import Rig
from tests.agent.diagnostics.records import own_records
from tests.benchmarks.client import Server
from tests.benchmarks.report import Figure
from tests.benchmarks.works import conversation
from tests.harness import Node, serving
from tests.models import SMOL, download

# The smallest model and short answers give the most events for each second of decoding.
TOKENS, ANSWERS, REPLAY_S = 64, 8, 30
SHARE_PERCENT, TROUBLED_FLOOR = 1, 0.9


def measure(options, _):
    with tempfile.TemporaryDirectory() as folder, _collector(Path(folder, "collector"), options) as (collector, word):
        with serving(download(SMOL), "--no-speculation", "--collector", word, baton=options.baton) as node:
            server = Server(urlsplit(node.url).port, node.deployment()["name"], node.key)
            _rate(server, 2)
            began_s, rates = time.time(), {"running": _rate(server, options.count(ANSWERS))}
            span_s = time.time() - began_s
            for trouble, number in (("frozen", signal.SIGSTOP), ("gone", signal.SIGKILL)):
                collector.send_signal(number)
                rates[trouble] = _rate(server, options.count(ANSWERS))
            records = [each for each in own_records(node.state / "journal") if 0 <= each.wall_s - began_s <= span_s]
        events = [each.event for each in records if not isinstance(each.event, Heartbeat | Snapshot)]
        assert len(events) >= options.count(ANSWERS)
        shares = {}
        for name, journal in (("without", _no_journal()), ("with", contextlib.nullcontext())):
            with journal:
                replay = _replay(Path(folder, name), events, span_s / len(events), options.count(REPLAY_S))
                shares[name] = asyncio.run(replay)
    percent = 100 * (shares["with"] - shares["without"])
    title = f"the journal's and the collector's share of decoding, at {rates['running']:.0f} tokens/s"
    yield Figure.at_most(title, percent, SHARE_PERCENT, "%", shares=shares, events_per_s=len(events) / span_s)
    for trouble in ("frozen", "gone"):
        measured = f"{rates[trouble]:.1f} / {rates['running']:.1f} tokens/s"
        yield Figure(f"decoding, the collector {trouble}", measured, rates[trouble] / rates["running"], TROUBLED_FLOOR)


def _rate(server, count):
    replies = [server.ask(conversation("Tell a long story.", n), max_tokens=TOKENS) for n in range(count)]
    return statistics.median(reply.tokens / reply.whole_s for reply in replies)


@contextlib.contextmanager
def _collector(folder, options):
    with Node(folder, baton=options.baton).start("collector", "--listen", "127.0.0.1:0") as process:
        try:
            yield process, process.stdout.readline().strip().partition("=")[2]
        finally:
            process.kill()


@contextlib.contextmanager
def _no_journal():
    with (
        mock.patch("baton_agent.node.agent.attached", lambda recorder, mesh, *_: mesh),
        mock.patch("baton_agent.diagnostics.recorder.Keeper"),
        mock.patch("baton_agent.diagnostics.recorder.HEARTBEAT_S", 1e6),
    ):
        yield


async def _replay(folder, events, pause_s, span_s):
    """The share of one core that an agent takes, which is its own collector, while these events recur."""
    await (rig := Rig(folder, models=())).boot()
    try:
        await asyncio.sleep(3)
        began_s, began_cpu_s = time.monotonic(), time.process_time()
        for number in range(max(1, round(span_s / pause_s))):
            rig.agent.cluster.journal.record(events[number % len(events)])
            await asyncio.sleep(pause_s)
        return (time.process_time() - began_cpu_s) / (time.monotonic() - began_s)
    finally:
        await rig.stop()
