"""A link with delay, loss and a rate between two network namespaces, for kernels without netem.

Run as `wire.py NAMESPACE DEVICE NAMESPACE DEVICE`. It makes a TUN device in each namespace and copies packets between
them. Each line on standard input is a `Shape` as JSON, and is answered with an empty line. It ends when the input does.
"""

import contextlib
import fcntl
import json
import os
import random
import select
import struct
import sys
import time
from collections import deque
from dataclasses import dataclass

TUNSETIFF = 0x400454CA
TUN_WITHOUT_HEADERS = 0x0001 | 0x1000


@dataclass(frozen=True)
class Shape:
    """Applies to each direction separately."""

    delay_ms: float = 0
    jitter_ms: float = 0
    """Uniform, either side of the delay. Packets keep their order, as they do in a real queue."""
    loss: float = 0
    megabits_per_s: float | None = None
    buffer_ms: float = 1000
    """How much may queue for the rate before packets are dropped."""


class Direction:
    def __init__(self, source, sink, seed):
        self.source = source
        self.sink = sink
        self.random = random.Random(seed)
        self.queue = deque()
        self.busy_until_s = 0

    def take(self, shape):
        with contextlib.suppress(BlockingIOError):
            for _ in range(64):
                packet, now_s = os.read(self.source, 2048), time.monotonic()
                if self.random.random() < shape.loss or self.busy_until_s > now_s + shape.buffer_ms / 1000:
                    continue
                sending_s = len(packet) * 8e-6 / shape.megabits_per_s if shape.megabits_per_s else 0
                self.busy_until_s = max(self.busy_until_s, now_s) + sending_s
                delay_ms = shape.delay_ms + self.random.uniform(-shape.jitter_ms, shape.jitter_ms)
                self.queue.append((self.busy_until_s + delay_ms / 1000, packet))

    def deliver(self):
        while self.queue and self.queue[0][0] <= time.monotonic():
            # A device that is down refuses the packet, which is then lost.
            with contextlib.suppress(OSError):
                os.write(self.sink, self.queue.popleft()[1])


def tun(namespace, device):
    os.setns(os.open(namespace, os.O_RDONLY), os.CLONE_NEWNET)
    descriptor = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(descriptor, TUNSETIFF, struct.pack("16sH", device.encode(), TUN_WITHOUT_HEADERS))
    return descriptor


def main():
    left, right = tun(*sys.argv[1:3]), tun(*sys.argv[3:5])
    directions = [Direction(left, right, seed=f"{sys.argv[2]}>"), Direction(right, left, seed=f"{sys.argv[2]}<")]
    shape = Shape()
    while True:
        due = [max(0, direction.queue[0][0] - time.monotonic()) for direction in directions if direction.queue]
        readable, _, _ = select.select([sys.stdin, left, right], [], [], min(due, default=None))
        if sys.stdin in readable:
            if not (line := sys.stdin.readline()):
                return
            shape = Shape(**json.loads(line))
            print(flush=True)
        for direction in directions:
            if direction.source in readable:
                direction.take(shape)
            direction.deliver()


if __name__ == "__main__":
    main()
