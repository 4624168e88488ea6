"""Keeps signals from ending a command while machines are being rented or destroyed."""

import contextlib
import os
import signal
from collections.abc import Callable, Iterator

from baton_agent.errors import BatonError

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_PLEA = b"\nBaton stops once nothing is left billing by mistake. Please wait.\n"


@contextlib.contextmanager
def holding_signals() -> Iterator[Callable[[], None]]:
    """Gives a check, which raises once a signal has come. One that was being ignored, as under nohup, still is."""
    heard: list[int] = []

    def hear(number: int, _: object) -> None:
        heard.append(number)
        with contextlib.suppress(OSError):
            os.write(2, _PLEA)  # the interrupted code may be inside sys.stderr

    def check() -> None:
        if heard:
            raise BatonError(f"Interrupted by {signal.Signals(heard[0]).name}.")

    before = {each: signal.signal(each, hear) for each in _SIGNALS if signal.getsignal(each) is not signal.SIG_IGN}
    try:
        yield check
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
