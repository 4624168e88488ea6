"""All the time that renting reads or spends."""

import time


class Clock:
    def now_s(self) -> float:
        """Since the epoch, because a deadline is shared with other processes and other machines."""
        return time.time()

    def sleep(self, span_s: float) -> None:
        time.sleep(span_s)
