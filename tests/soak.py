"""`make soak`: three hosts behind NAT serve one model over slow, lossy lines, with clients on every one of them.

It exits non-zero if a node is declared dead, a request fails, or an answer is not that of transformers.
"""

import argparse
import contextlib
import itertools
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import openai

from tests.benchmarks.serving import TOPICS
from tests.models import SMOL, download
from tests.network.agents import behind_nat
from tests.network.harness import obstacle
from tests.oracle import Oracle

NAMES = ("home", "office", "shed")
CLIENTS_EACH = 2
TOKENS = 24
PATIENCE_S = 120


@dataclass(frozen=True)
class Outcome:
    seconds: float
    failure: str | None = None
    is_wrong: bool = False


def ask(machine, prompt, expected):
    began_s = time.monotonic()
    try:
        answer = "".join(machine.stream("smol", prompt, temperature=0, max_tokens=TOKENS, timeout=PATIENCE_S))
    except openai.APIError as error:
        time.sleep(1)  # or else one outage would count as thousands of requests
        return Outcome(time.monotonic() - began_s, f"{machine.name}: {error}")
    failure = None if answer == expected else f"{machine.name} answered {answer!r} in place of {expected!r}"
    return Outcome(time.monotonic() - began_s, failure, is_wrong=bool(failure))


def load(machines, answers, seconds):
    deadline_s = time.monotonic() + seconds

    def client(number, machine):
        turns = itertools.islice(itertools.cycle(answers.items()), number, None)
        return [ask(machine, *turn) for turn in itertools.takewhile(lambda _: time.monotonic() < deadline_s, turns)]

    with ThreadPoolExecutor(CLIENTS_EACH * len(machines)) as clients:
        return [each for done in clients.map(client, itertools.count(), CLIENTS_EACH * machines) for each in done]


def report(machines, outcomes):
    """The lines to print, and whether the soak passed. Nothing was stopped, so every death is a false one."""
    status = machines[0].status()
    nodes, (deployment,) = status["nodes"], status["deployments"]
    counters = [node["counters"] for node in nodes if node["counters"]]
    deaths = [f"{machine.name}: {line}" for machine in machines for line in machine.verdicts("dead")]
    failures = [outcome.failure for outcome in outcomes if outcome.failure]
    times_s = [outcome.seconds for outcome in outcomes]
    figures = {
        "False deaths": len(deaths),
        "Suspicions": sum(len(machine.verdicts("suspect")) for machine in machines),
        "Incarnations": ", ".join(str(node["incarnation"]) for node in nodes),
        "Refutations": sum(each["refutations"] for each in counters),
        "Probes": sum(each["probes"] for each in counters),
        "Failed probes": sum(each["failed_probes"] for each in counters),
        "Largest probe": f"{max(each['largest_probe_bytes'] for each in counters)} bytes",
        "Round trips": ", ".join(f"{node['round_trip_ms']} ms {node['path']}" for node in nodes if node["path"]),
        "Worker restarts": sum(part["restarts"] for part in deployment["slices"]),
        "Requests": len(outcomes),
        "Failed requests": len(failures),
        "Wrong answers among them": sum(outcome.is_wrong for outcome in outcomes),
        f"Time for {TOKENS} tokens": f"median {statistics.median(times_s):.1f} s, longest {max(times_s):.1f} s",
    }
    lines = [f"{name}: {figure}" for name, figure in figures.items()]
    return [*lines, *deaths, *dict.fromkeys(failures)], not (deaths or failures)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    options = parser.parse_args()
    if reason := obstacle():
        return reason

    oracle = Oracle(model := download(SMOL))
    prompts = [f"Explain in detail {topic}." for topic in TOPICS]
    answers = {prompt: oracle.reply([{"role": "user", "content": prompt}], TOKENS) for prompt in prompts}
    with (
        contextlib.redirect_stdout(sys.stderr),
        tempfile.TemporaryDirectory() as folder,
        behind_nat(folder, NAMES) as cluster,
    ):
        machines = list(cluster.values())
        # Each has its own copy, since loss holds a transfer far below the line's rate.
        for machine in machines:
            machine.run("import", model, "--name", "smol")
        machines[0].run("deploy", "smol", "--slices", len(NAMES), "--context", 512)
        assert {part["node"] for part in machines[0].deployment()["slices"]} == set(NAMES)
        print(f"Soaking for {options.minutes:g} minutes.", flush=True)
        lines, passed = report(machines, load(machines, answers, 60 * options.minutes))
    print(*lines, sep="\n")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
