"""The child's loop: a line of JSON in, a line of JSON out."""

import importlib
import json
import os
import resource
import signal
import sys
from pathlib import Path

# Processor time, so that a busy host refuses nothing. The last slice compiles a grammar again, between two steps.
_SECONDS = {"rendering": 2.0, "trial": 1.0}
_SECONDS_PER_BYTE = 1e-6
# Address space, of which both libraries take 20 MiB. It is on top of what the process starts with, because glibc maps
# a host's whole locale archive, which can be hundreds of megabytes.
_MEMORY_BYTES = (72 << 20) + int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
_MEMORY_BYTES_PER_BYTE = 24
# Less than any thread of the worker has, so that what compiles here compiles there.
_STACK_BYTES = 1 << 20


def _limit(kind: int, most: int) -> None:
    hard = resource.getrlimit(kind)[1]
    resource.setrlimit(kind, (most if hard == resource.RLIM_INFINITY else min(most, hard), hard))


def _answer(line: bytes) -> tuple[bool, str]:
    job, *arguments = json.loads(line)
    try:
        run = importlib.import_module(f"{__package__}.{job}").run
        _limit(resource.RLIMIT_AS, _MEMORY_BYTES + _MEMORY_BYTES_PER_BYTE * len(line))
        signal.setitimer(signal.ITIMER_PROF, _SECONDS[job] + _SECONDS_PER_BYTE * len(line))  # its signal kills
        return True, run(*arguments)
    except MemoryError:
        os.abort()  # as llguidance does
    except Exception as error:  # a template is a program, and can raise anything
        return False, str(error)[:1000] or type(error).__name__
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        _limit(resource.RLIMIT_AS, sys.maxsize)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # A crash here is a refusal. In the worker's log, it would be taken for the cause of the worker's next failure.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    _limit(resource.RLIMIT_CORE, 0)
    _limit(resource.RLIMIT_STACK, _STACK_BYTES)
    for question in sys.stdin.buffer:
        print(json.dumps(_answer(question)), flush=True)
