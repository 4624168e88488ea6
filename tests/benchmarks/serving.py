"""Baton beside its peers: the systems, the work and the floors."""

import statistics
import time
from dataclasses import replace

from tests.benchmarks.race import Versus, row
from tests.benchmarks.report import Figure
from tests.benchmarks.rows import Row
from tests.benchmarks.systems import Baton, Layout, LlamaCppPython, LlamaServer, Transformers
from tests.benchmarks.works import EDIT, LONG_PROMPT, TOTAL, eight_clients, one_client
from tests.memory import resident_bytes
from tests.models import GRANITE_MOE, SMOL, SMOL_LARGE

DEPLOY_S = 10
SPECULATION_FLOOR = 0.97
SLICES_FLOOR = 0.85
MEMORY_CEILING = 0.65
LONG_CONTEXT = 4608
# An edit takes a third fewer steps than with the default sizes, 12 and 48.
NGRAMS = ("--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", 3, "--spec-ngram-simple-size-m", 16)
# By default the last RPC server has the head, and sends back all the logits of every token.
HEAD_AT_HOME = ("--override-tensor", "^(output|token_embd)=CPU")


def without_speculation(baton):
    return replace(baton, name="Baton without speculation", flags=("--no-speculation",))


LARGE = Baton(SMOL_LARGE)
LARGE_SLICED = replace(LARGE, name="Baton in three slices", flags=("--slices", 3))
LARGE_DRAFTED = replace(LARGE, draft=SMOL)
LARGE_TRANSFORMERS = Transformers(SMOL_LARGE)
LARGE_LLAMA = LlamaServer(SMOL_LARGE)
LARGE_LLAMA_DRAFTED = replace(LARGE_LLAMA, name="llama-server with the draft", draft=SMOL, slots=1)

SMALL = Baton(SMOL, context=LONG_CONTEXT)
SMALL_PLAIN = without_speculation(SMALL)
SMALL_LLAMA = LlamaServer(SMOL, context=LONG_CONTEXT, slots=2)
# Flash attention, its default, is the faster for everything but decoding deep in a context.
DEEP_LLAMA = replace(SMALL_LLAMA, flags=("--flash-attn", "off"), slots=1)

QUANTISED = Baton(SMOL_LARGE, "q4_k_m")
QUANTISED_LLAMA = LlamaServer(SMOL_LARGE, "q4_k_m")
QUANTISED_LLAMA_NGRAM = replace(QUANTISED_LLAMA, name="llama-server with n-grams", flags=NGRAMS, slots=1)

TWO_CORES = Layout(2, one_core_each=True)
TWO_CORES_RPC = replace(QUANTISED_LLAMA, name="llama.cpp RPC", flags=HEAD_AT_HOME, layout=TWO_CORES)
SLOW_LINK = Layout(3, round_trip_ms=20)
DISTANT = Baton(SMOL, layout=SLOW_LINK)
DISTANT_RPC = LlamaServer(SMOL, name="llama.cpp RPC", flags=HEAD_AT_HOME, layout=SLOW_LINK)


def _memory(_, server):
    """Baton's peaks, agent and worker together, against transformers at rest, which is less than its peak."""
    ours = sum(map(resident_bytes, server(LARGE).pids())) / 1e9
    theirs = sum(resident_bytes(pid, "VmRSS") for pid in server(LARGE_TRANSFORMERS).pids()) / 1e9
    name = "1.7B, memory after eight clients: Baton against transformers"
    yield Figure(name, f"{ours:.2f} / {theirs:.2f} GB", ours / theirs, ceiling=MEMORY_CEILING)


def _warm_deploy(options, server):
    node, times_s = server(LARGE).node, []
    for _ in options.each_round(3):
        node.run("undeploy", "model")
        began_s = time.perf_counter()
        node.run("deploy", "model")
        times_s.append(time.perf_counter() - began_s)
    yield Figure.at_most("1.7B, a warm `baton deploy`", statistics.median(times_s), DEPLOY_S, "s", times_s=times_s)


def _edit(name, label, *contests):
    return row(name, label, EDIT, *contests, also=("prompt included", TOTAL))


def _beside_both(transformers_floor, llama_floor):
    return Versus(LARGE, LARGE_TRANSFORMERS, transformers_floor, same_answers=True), Versus(
        LARGE, LARGE_LLAMA, llama_floor
    )


_SLICES = Versus(LARGE_SLICED, LARGE, SLICES_FLOOR, same_answers=True)
_SPECULATION = Versus(SMALL, SMALL_PLAIN, SPECULATION_FLOOR, same_answers=True)

# In the order that keeps the fewest large models in memory at once.
LARGE_ROWS = [
    row("large/one", "1.7B", one_client(32), *_beside_both(2, 1.45)),
    row("large/eight", "1.7B", eight_clients(32), *_beside_both(3, 1.6), then=_memory),
    row("large/prompt", "1.7B", LONG_PROMPT, *_beside_both(1, 1.5)),
    _edit("large/edit", "1.7B", Versus(LARGE, LARGE_LLAMA, 3)),
    row("large/slices-one", "1.7B", one_client(32, rounds=2), _SLICES),
    row("large/slices-eight", "1.7B", eight_clients(32), _SLICES),
    Row("large/deploy", _warm_deploy, (LARGE,)),
    row(
        "large/draft",
        "1.7B",
        one_client(48, name="one client, 135M draft"),
        Versus(LARGE_DRAFTED, LARGE_LLAMA, 2.3),
        Versus(LARGE_DRAFTED, LARGE_LLAMA_DRAFTED, 1.25),
    ),
]
SMALL_ROWS = [
    row(
        "small/one",
        "135M",
        one_client(64),
        Versus(SMALL, Transformers(SMOL), 1.8, same_answers=True),
        Versus(SMALL, SMALL_LLAMA, 0.9),
    ),
    row("small/speculation-one", "135M", one_client(64, rounds=9), _SPECULATION),
    row("small/speculation-eight", "135M", eight_clients(32, rounds=5), _SPECULATION),
]
OTHER_ROWS = [
    row(
        "experts/one",
        "Granite MoE 1B",
        one_client(32),
        Versus(Baton(GRANITE_MOE), Transformers(GRANITE_MOE), 2, same_answers=True),
    ),
    row(
        "quantised/one",
        "1.7B Q4_K_M",
        one_client(48),
        Versus(QUANTISED, QUANTISED_LLAMA, 0.95),
        Versus(QUANTISED, without_speculation(QUANTISED), SPECULATION_FLOOR),
    ),
    row(
        "quantised/eight",
        "1.7B Q4_K_M",
        eight_clients(32),
        Versus(QUANTISED, QUANTISED_LLAMA, 1),
        Versus(QUANTISED, LlamaCppPython(SMOL_LARGE, "q4_k_m"), 2),
    ),
    _edit(
        "quantised/edit",
        "1.7B Q4_K_M",
        Versus(QUANTISED, QUANTISED_LLAMA, 2),
        Versus(QUANTISED, QUANTISED_LLAMA_NGRAM, 1),
    ),
    row(
        "two-cores/eight",
        "1.7B Q4_K_M on 2 nodes of one core",
        eight_clients(32),
        Versus(replace(QUANTISED, layout=TWO_CORES), TWO_CORES_RPC, 1.7),
    ),
    row("slow-link/one", "135M on 3 nodes, 20 ms", one_client(48), Versus(DISTANT, DISTANT_RPC, 1.15)),
    row("slow-link/eight", "135M on 3 nodes, 20 ms", eight_clients(32, rounds=3), Versus(DISTANT, DISTANT_RPC, 2)),
    _edit("slow-link/edit", "135M on 3 nodes, 20 ms", Versus(DISTANT, DISTANT_RPC, 2.5)),
]
