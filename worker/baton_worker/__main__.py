"""The worker program. `worker.proto` describes its command line."""

import argparse
import faulthandler
import os
import sys
from pathlib import Path

from baton_worker import sandbox, tuning


def main() -> None:
    parser = argparse.ArgumentParser(prog="baton_worker")
    parser.add_argument("job", choices=["serve", "inspect"])
    parser.add_argument("--parent", type=int, required=True)
    parser.add_argument("path", type=Path, nargs="?")
    arguments = parser.parse_intermixed_args()

    sandbox.die_with(arguments.parent)
    sandbox.deny_network()
    faulthandler.enable(all_threads=False)  # a crash in native code leaves a stack among the last lines
    tuning.apply()

    # Everything else is imported only now, inside the sandbox and under its settings.
    if arguments.job == "serve":
        from baton_worker.service import serve

        serve()
    else:
        _inspect(arguments.path)


def _inspect(path: Path) -> None:
    with os.fdopen(os.dup(sys.stdout.fileno()), "wb") as result:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what a library prints must not corrupt the result
        from baton_worker.backends import inspect

        result.write(inspect(path).SerializeToString())
    os._exit(0)  # unloading torch takes most of a second


if __name__ == "__main__":
    main()
