"""The real stub, with the fault that its first argument names."""

import signal
import sys

from baton_worker import stub

stamped = stub.stamped


def faulty(payload):
    match sys.argv[1]:
        case "flip" if len(payload) > 1 << 19:
            middle = len(payload) // 2
            return stamped(payload[:middle] + bytes([payload[middle] ^ 1]) + payload[middle + 1 :])
        case "freeze":
            signal.raise_signal(signal.SIGSTOP)
        case "segfault":
            signal.raise_signal(signal.SIGSEGV)
    return stamped(payload)


stub.stamped = faulty
stub.serve()
