"""Gives several servers the same work, in turns, and compares them."""

import contextlib
import statistics
import time
import traceback
from dataclasses import dataclass, field, replace

import psutil

from tests.benchmarks.report import Figure, cause
from tests.benchmarks.rows import Row
from tests.benchmarks.works import SHARED_TOKENS, conversation

# Long enough for the last server's threads to stop spinning.
SETTLE_S = 0.25
DISTURBING_CORES = 0.15


@dataclass(frozen=True)
class Versus:
    ours: object
    theirs: object
    floor: float | None = None
    same_answers: bool = False


@dataclass
class Turns:
    """One system's part in a race."""

    replies: list = field(default_factory=list)
    """For each round."""
    other_cores: list = field(default_factory=list)
    problem: str = ""

    def values(self, metric):
        return [metric.of(replies) for replies in self.replies]

    def median(self, metric):
        return statistics.median(self.values(metric))

    def texts(self):
        return [reply.text for replies in self.replies for reply in replies]

    def raw(self):
        fields = ("tokens", "prompt_tokens", "cached_tokens", "wait_s", "whole_s")
        return [
            {"other_cores": cores} | {name: [round(getattr(reply, name), 4) for reply in replies] for name in fields}
            for replies, cores in zip(self.replies, self.other_cores, strict=True)
        ]


def row(name, label, work, *contests, also=None, then=None):
    """`also` is a name and a second metric for the same replies, with no floor. `then` is a further measure."""
    systems = tuple(dict.fromkeys(system for contest in contests for system in (contest.ours, contest.theirs)))

    def measure(options, server):
        turns = race(options, server, systems, name, work)
        yield from (compare(f"{label}, {work.name}", work.metric, contest, turns) for contest in contests)
        if also:
            title, metric = f"{label}, {work.name}, {also[0]}", also[1]
            yield from (compare(title, metric, replace(contest, floor=None), turns) for contest in contests)
        if then:
            yield from then(options, server)

    return Row(name, measure, systems)


def race(options, server, systems, label, work):
    """The order is reversed in every other round. A system that fails drops out, and the rest go on."""
    turns = {system: Turns() for system in systems}
    for system in systems:
        with _dropping_out(turns[system]):
            server(system)
    for system in systems:
        if not turns[system].problem:
            with _dropping_out(turns[system]):
                warm(server(system), label, work.name)
    for number in options.each_round(work.rounds):
        for system in systems[:: -1 if number % 2 else 1]:
            if not turns[system].problem:
                with _dropping_out(turns[system]):
                    _take_turn(options, server(system), turns[system], label, work, number)
    return turns


def warm(server, *ticket):
    """Brings the weights back into memory, should loading another server have pushed them out."""
    server.answer([conversation("Hello.", "warm", *ticket)], max_tokens=2)


def compare(title, metric, contest, turns):
    ours, theirs = turns[contest.ours], turns[contest.theirs]
    name = f"{title}: {contest.ours.name} against {contest.theirs.name}"
    pair = (contest.ours, contest.theirs)
    if problems := [f"{system.name}: {turns[system].problem}" for system in pair if turns[system].problem]:
        return Figure(name, "", None, contest.floor, problem="; ".join(problems))
    medians = ours.median(metric), theirs.median(metric)
    measured = f"{medians[0]:.3g} / {medians[1]:.3g} {metric.unit}"
    if (cores := max(ours.other_cores + theirs.other_cores)) > DISTURBING_CORES:
        measured += f" (disturbed: other work took up to {cores:.1f} cores)"
    differing = [texts for texts in zip(ours.texts(), theirs.texts(), strict=True) if texts[0] != texts[1]]
    return Figure(
        name,
        measured,
        metric.speed_ratio(*medians),
        contest.floor,
        problem=cause(ValueError(f"the answers differ: {differing[0]}")) if contest.same_answers and differing else "",
        peer=contest.theirs.name if contest.theirs.is_peer and not contest.ours.is_peer else "",
        raw={system.name: {"values": turns[system].values(metric), "rounds": turns[system].raw()} for system in pair},
    )


def _take_turn(options, server, turns, label, work, number):
    conversations = work.conversations(options, label, number)
    max_tokens = work.max_tokens if work.check else min(work.max_tokens, options.count(work.max_tokens))
    time.sleep(SETTLE_S)
    began_s, others_s = time.monotonic(), _others_cpu_s(server)
    replies = server.answer(conversations, max_tokens=max_tokens, **work.settings)
    other_cores = (_others_cpu_s(server) - others_s) / (time.monotonic() - began_s)
    for reply in replies:
        assert not work.cold or reply.cached_tokens <= SHARED_TOKENS, f"{reply.cached_tokens} tokens were cached"
        if work.check:
            work.check(number, reply.text)
    turns.replies.append(replies)
    turns.other_cores.append(round(other_cores, 2))


def _others_cpu_s(server):
    """A running total for every process but this one and the server's. The idle servers are among them."""
    ours = {psutil.Process().pid, *server.pids()}
    others = (process.info["cpu_times"] for process in psutil.process_iter(["cpu_times"]) if process.pid not in ours)
    # A process that has ended lives on in its parent's figures for children.
    return sum(times.user + times.system + times.children_user + times.children_system for times in others if times)


@contextlib.contextmanager
def _dropping_out(turns):
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        turns.problem = cause(error)
