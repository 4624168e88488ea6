"""How a child process ended, in words."""

import re
import signal
from pathlib import Path

_OUT_OF_MEMORY = "out of memory. Free some, or lower --context or --parallel"
_BUG = "a fault in native code"
_MEANINGS = {
    signal.SIGKILL: "another program or a person ended it",
    signal.SIGTERM: "another program or a person ended it",
    signal.SIGILL: "an illegal instruction. This processor lacks a feature that the runtime used; "
    "in a virtual machine, pass the host's CPU type through",
    signal.SIGBUS: "a mapped file was cut short or its disk failed. Check the disk, and import the model again",
    signal.SIGXCPU: "it used up its limit of processor time",
    signal.SIGABRT: "a library aborted it",
    signal.SIGSEGV: _BUG,
    signal.SIGFPE: _BUG,
}


def memory_kills() -> int:
    """How many processes the kernel has killed for memory, at the machine's limit or at any cgroup's."""
    count = re.search(r"^oom_kill (\d+)$", Path("/proc/vmstat").read_text(), re.MULTILINE)
    return int(count[1]) if count else 0


def signal_name(returncode: int) -> str | None:
    if returncode >= 0:
        return None
    return signal.Signals(-returncode).name if -returncode in signal.Signals else f"signal {-returncode}"


def describe(returncode: int, *, out_of_memory: bool) -> str:
    """A phrase to follow "the worker", for a return code as `subprocess` gives it.

    `out_of_memory` is whether `memory_kills()` rose since the process was last seen alive.
    """
    if returncode >= 0:
        return f"exited with status {returncode}"
    if -returncode not in signal.Signals:
        return f"was killed by signal {-returncode}"
    cause = signal.Signals(-returncode)
    meaning = _OUT_OF_MEMORY if cause is signal.SIGKILL and out_of_memory else _MEANINGS.get(cause)
    return f"was killed by {cause.name}" + (f" ({meaning})" if meaning else "")
