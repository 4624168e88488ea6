"""The worker program. `worker.proto` and `baton_contract.jobs` describe its command line."""

import argparse
import faulthandler
import os
import sys
from collections.abc import Callable
from pathlib import Path

from baton_contract.jobs import REFUSED_STATUS, Progress, progress_line
from baton_worker import sandbox, tuning

# Takes its arguments, its request and a way to report, and gives its result. A ModelError is its refusal.
type Job = Callable[[list[str], bytes, Progress], bytes]


def _inspect(arguments: list[str], request: bytes, progress: Progress) -> bytes:
    from baton_worker.backends import inspect

    return inspect(*map(Path, arguments)).SerializeToString()


def _from(module: str) -> Job:
    return lambda *arguments: tuning.import_heavy(module).run(*arguments)


JOBS: dict[str, Job] = {
    "inspect": _inspect,
    "convert": _from("baton_worker.conversion.job"),
    "foresee": _from("baton_worker.foreseeing.job"),
    "speed": _from("baton_worker.speed"),
    "cards": _from("baton_worker.cards"),
    "compare": _from("baton_worker.comparison.job"),
    "prepare": _from("baton_worker.examples.job"),
    "finish": _from("baton_worker.training.finishing"),
    "merge": _from("baton_worker.adapters.merging"),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="baton_worker")
    parser.add_argument("job", choices=["serve", "stub", "extract", *JOBS])
    parser.add_argument("--parent", type=int, required=True)
    parser.add_argument("arguments", nargs="*")
    options = parser.parse_intermixed_args()

    sandbox.die_with(options.parent)
    sandbox.deny_network()
    faulthandler.enable(all_threads=False)  # a crash in native code leaves a stack among the last lines
    tuning.apply()

    # Everything else is imported only now, inside the sandbox and under its settings.
    if options.job == "serve":
        from baton_worker.service import serve

        serve()
    elif options.job == "stub":
        from baton_worker import stub

        stub.serve()
    elif options.job == "extract":  # it confines itself further before it reads its request
        from baton_worker.documents.job import extract

        extract(options.arguments, _report)
    else:
        _run(JOBS[options.job], options.arguments)


def _run(job: Job, arguments: list[str]) -> None:
    with os.fdopen(os.dup(sys.stdout.fileno()), "wb") as output:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what a library prints must not corrupt the result
        from baton_worker.engine.backend import ModelError

        try:
            status, result = 0, job(arguments, b"" if os.isatty(0) else sys.stdin.buffer.read(), _report)
        except ModelError as refusal:
            status, result = REFUSED_STATUS, str(refusal).encode(errors="replace")
        output.write(result)
    os._exit(status)  # unloading torch takes most of a second


def _report(label: str, done: int, total: int) -> None:
    os.write(sys.stderr.fileno(), progress_line(label, done, total))


if __name__ == "__main__":
    main()
