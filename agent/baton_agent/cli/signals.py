"""Signals that end a long command."""

import signal


def clean_up_on_signals() -> None:
    """As after Ctrl-C, unfinished files are then deleted. nohup's choice stands."""
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) is signal.SIG_DFL:
            signal.signal(ending, signal.default_int_handler)
