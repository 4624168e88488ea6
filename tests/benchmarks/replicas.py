"""What a second replica adds, when each node has a core to itself."""

import os
import statistics
import tempfile
from urllib.parse import urlsplit

from tests.benchmarks.client import Server
from tests.benchmarks.report import Figure
from tests.benchmarks.works import TOTAL, conversation, question
from tests.models import download
from tests.network.agents import Machine, joined

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
FLOOR = 1.8
PARALLEL = 8
# Enough to fill both. With fewer, one replica would gain from larger batches what two gain from a core.
CLIENTS = 2 * PARALLEL


def measure(options, _):
    """Without speculation, whose luck would only add noise."""
    cores = sorted(os.sched_getaffinity(0))
    assert len(cores) > 1, "this takes two cores"
    with tempfile.TemporaryDirectory() as folder:
        machines = [Machine(folder, name) for name in "ab"]
        for machine, core in zip(machines, (cores[0], cores[-1]), strict=True):
            machine.baton = ["taskset", "--cpu-list", str(core), *map(str, options.baton)]
        with joined(machines) as cluster:
            cluster["a"].run("import", download(options.model(MODEL)), "--name", "model")
            rates = {count: _rates(options, cluster, count) for count in (1, 2)}
    one, two = map(statistics.median, rates.values())
    name = f"360M, {CLIENTS} clients: two replicas on a core each, against one"
    yield Figure(name, f"{two:.3g} / {one:.3g} tokens/s", two / one, FLOOR, raw=rates)


def _rates(options, cluster, count):
    """The first replica's node is asked, so that one replica has no help from the other core's agent."""
    flags = ("--replicas", count, "--context", 256, "--parallel", PARALLEL, "--no-speculation")
    cluster["a"].run("deploy", "model", *flags)
    nodes = [part["node"] for part in cluster["a"].deployment()["slices"]]
    assert len(set(nodes)) == count, nodes
    server = Server(urlsplit(cluster[nodes[0]].url).port, key=cluster[nodes[0]].key)

    def answers(number, clients, max_tokens):
        chats = [conversation(question(client), count, number, client) for client in range(clients)]
        return server.answer(chats, max_tokens=max_tokens, ignore_eos=True)

    answers("warm", 4, 2)
    return [TOTAL.of(answers(number, CLIENTS, options.count(32))) for number in options.each_round(2)]
