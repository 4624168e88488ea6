import dataclasses
import random
import sys

import psutil
import pytest

from baton_agent.errors import BatonError
from baton_agent.node import runtime
from baton_agent.node.folder import StateFolder
from baton_agent.node.jobs import Job, JobRefused, run_job

JOB = Job(["test"], "is tested", memory_limit_bytes=10**9, stall_limit_s=60, remedy="Try less.")


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Runs a program as a job, and checks that it has ended. The program may call `report`."""

    def run(program, progress=lambda *_: None, **changes):
        start = "import os, sys, time; report = lambda *r: os.write(2, b'\\n\\x1eprogress [\"%s\", %d, %d]\\n' % r)\n"
        monkeypatch.setattr(runtime, "command", lambda *_: [sys.executable, "-S", "-c", start + program])
        children = psutil.Process().children()
        try:
            return run_job(StateFolder(tmp_path), dataclasses.replace(JOB, **changes), progress)
        finally:
            assert psutil.Process().children() == children

    return run


def test_a_request_and_a_result_larger_than_a_pipe_pass_whole(run):
    request = random.Random(0).randbytes(10**6)
    assert run("while data := os.read(0, 999): os.write(1, data)", request=request) == request


@pytest.mark.parametrize(
    ("program", "limits", "words"),
    [
        ("os.write(2, b'last words'); os.kill(os.getpid(), 4)", {}, r"(?s)SIGILL \(an illegal .*last words"),
        ("raise SystemExit(3)", {"request": bytes(10**6)}, "^The job that is tested exited with status 3. Try less.$"),
        ("time.sleep(600)", {"stall_limit_s": 0.2}, "limit of 0.2 seconds without progress"),
        ("os.close(1); os.close(2); time.sleep(600)", {"stall_limit_s": 0.2}, "without progress"),
        ("while 1: report(b'Stuck', 1, 2); time.sleep(0.01)", {"stall_limit_s": 0.2}, "without progress"),
        ("held = b'x' * 10**8; time.sleep(600)", {"memory_limit_bytes": 5 * 10**7}, "limit of 50 MB of memory"),
    ],
)
def test_a_job_that_goes_wrong_is_ended_and_described(run, program, limits, words):
    with pytest.raises(BatonError, match=words):
        run(program, **limits)


def test_a_job_that_keeps_making_progress_outlives_its_limit(run):
    seen = []
    program = "for n in range(25): os.write(2, b'open line'); report(b'Working', n, 25); time.sleep(0.1)"
    run(program, lambda *report: seen.append(report), stall_limit_s=2)
    assert seen == [("Working", done, 25) for done in range(25)]


def test_a_refusal_is_given_in_the_jobs_own_words(run):
    with pytest.raises(JobRefused, match=r"^Not this one\.$"):
        run("os.write(1, b'Not this one.'); sys.exit(65)")


def test_an_interrupted_caller_ends_the_job(run):
    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run("report(b'Working', 0, 0); time.sleep(600)", interrupt)
