import random

import pytest

from baton_agent.node.hangs import HangLimits, Observation, Vitals, Watch, advance, verdict

LIMITS = HangLimits()
SILENT = None


def seconds_to_verdict(second, slice_bytes=0):
    """`second(t)` gives the observation at each second. None if there is no verdict within two hours."""
    watch = Watch()
    for t in range(1, 7200):
        watch = advance(watch, second(t), LIMITS)
        if verdict(watch, LIMITS, slice_bytes):
            return t
    return None


def seen(progress, *, busy=True, elapsed_s=1.0, **vitals):
    return Observation(elapsed_s, Vitals(**vitals), progress, busy)


@pytest.mark.parametrize(
    ("second", "expected_s"),
    [
        pytest.param(lambda t: seen(7, busy=False), None, id="idle"),
        pytest.param(lambda t: seen(t // 5), None, id="advancing with an idle processor"),
        pytest.param(lambda t: seen(t // 200, cpu_s=t), None, id="minutes for each layer"),
        pytest.param(lambda t: seen(7 if t % 8 == 0 else SILENT, busy=False), None, id="answering now and then"),
        pytest.param(lambda t: seen(SILENT), 10, id="frozen"),
        pytest.param(lambda t: seen(SILENT, busy=False), 10, id="frozen while idle"),
        pytest.param(lambda t: seen(7, cpu_s=0.01 * t, io_bytes=100 * t), 11, id="deadlocked but answering"),
        pytest.param(lambda t: seen(7 if t % 2 else SILENT), 11, id="deadlocked and answering every other time"),
        pytest.param(lambda t: seen(7, working_threads=frozenset([t % 3])), 11, id="threads caught waking"),
        pytest.param(lambda t: seen(SILENT, cpu_s=min(t, 50)), 60, id="frozen after long work"),
        pytest.param(lambda t: seen(SILENT, cpu_s=t), 300, id="computing"),
        pytest.param(lambda t: seen(SILENT, cpu_s=0.1 * t), 300, id="computing on a tenth of a core"),
        pytest.param(lambda t: seen(SILENT, working_threads=frozenset([5])), 300, id="starved or waiting for a disk"),
        pytest.param(lambda t: seen(SILENT, major_faults=t // 3), 300, id="paging"),
        pytest.param(lambda t: seen(SILENT, io_bytes=10**6 * t), 300, id="reading"),
        pytest.param(lambda t: seen(SILENT, elapsed_s=3600.0), None, id="the agent is suspended"),
        pytest.param(lambda t: seen(SILENT, elapsed_s=60.0 if t <= 5 else 1.0), 15, id="the agent was starved"),
    ],
)
def test_a_worker_is_hung_after(second, expected_s):
    assert seconds_to_verdict(second) == expected_s


def test_the_limit_for_a_working_process_grows_with_its_slice():
    assert seconds_to_verdict(lambda t: seen(SILENT, cpu_s=t), slice_bytes=40 * 10**9) == 4300
    assert seconds_to_verdict(lambda t: seen(SILENT), slice_bytes=40 * 10**9) == 10


@pytest.mark.parametrize("seed", range(5))
def test_a_worker_that_works_and_advances_within_the_limit_is_never_hung(seed):
    chance = random.Random(seed)

    def second(t):
        progress = t // 250 if t % 250 == 0 or chance.random() < 0.3 else SILENT
        return seen(progress, elapsed_s=chance.choice([1.0, 1.0, 1.1, 500.0]), cpu_s=0.2 * t)

    assert seconds_to_verdict(second) is None
