import os
from typing import NamedTuple

import numpy as np
import pytest

from baton_worker.reference.kernels import machine
from baton_worker.reference.kernels.compiling import Kernel
from baton_worker.reference.kernels.team import SHARED_ELEMENTS, Program, Stage, address_of, claim, fetch_add, peek
from baton_worker.reference.kernels.tiles import integers

pytestmark = pytest.mark.skipif(machine.TARGET is None, reason="this CPU runs no kernels")


class Count(NamedTuple):
    done: int  # tasks that have ended, in all stages
    seen: int  # for each task, `done` as it began
    tasks: int
    rounds: int


@pytest.fixture(scope="module")
def kernel():
    def count(pointer):
        job = pointer[0]
        task = claim(pointer)
        while task < job.tasks:
            integers(job.seen)[task] = peek(job.done)
            for _ in range(job.rounds):
                peek(job.done)
            fetch_add(job.done, 1)
            task = claim(pointer)

    return Kernel(count, Count)


@pytest.mark.parametrize("threads", [1, 2, 4 * len(os.sched_getaffinity(0))], ids=["one", "two", "more_than_cores"])
def test_every_task_runs_once_and_only_after_the_stages_before_it(kernel, threads):
    """Some stages are empty, some too small to share, and some long enough that the other threads fall asleep."""
    chance = np.random.default_rng(0)
    tasks, rounds = chance.choice([0, 1, 2, 9], 300), chance.choice([0, 100, 400_000], 300, p=[0.5, 0.4, 0.1])
    done, seen = np.zeros(1, np.int64), np.zeros((300, 9), np.int64)
    jobs = [Count(address_of(done), address_of(row), *sizes) for row, *sizes in zip(seen, tasks, rounds, strict=True)]
    program = Program([Stage(kernel, job, chance.choice([1, SHARED_ELEMENTS])) for job in jobs])
    ends = tasks.cumsum()
    for cut in (1, 150, 299):
        done[:], seen[:] = 0, -1
        program.run(range(cut), 1, threads)
        assert done[0] == ends[cut - 1]
        program.run(range(cut, 300), 1, threads)
        assert done[0] == ends[-1]
        for row, count, end in zip(seen, tasks, ends, strict=True):
            assert ((end - count <= row[:count]) & (row[:count] < end)).all()
