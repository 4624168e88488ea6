"""Takes the place of a release's `runtime/bin/python`, so that the agent's workers and jobs run under qemu-user.

qemu-user refuses seccomp. So the worker's own filter is set here, natively, and qemu inherits it. The one thing left
out of the emulated program is the call that would set it a second time.
"""

import os
import sys

from baton_worker import sandbox

EMULATED = """
from baton_worker import __main__, sandbox
sandbox.deny_network = lambda: None
__main__.main()
"""


def main(qemu, cpu, *arguments):
    options, rest = arguments[: arguments.index("-m")], arguments[arguments.index("baton_worker") + 1 :]
    sandbox.deny_network()
    os.execv(qemu, [qemu, "-cpu", cpu, sys.executable, *options, "-c", EMULATED, *rest])


if __name__ == "__main__":
    main(*sys.argv[1:])
