"""The one thread that does all of a worker's computing, so that the event loop only moves messages."""

import asyncio
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn, Protocol

from baton_contract import tracebacks
from baton_worker.engine.backend import ModelError, OutOfMemory, Progress


class Compute(Protocol):
    """Runs `work` on the thread that computes."""

    async def __call__[*Arguments, Result](
        self, work: Callable[[*Arguments], Result], *arguments: *Arguments
    ) -> Result: ...


class Computer:
    def __init__(self) -> None:
        self.progress = Progress()
        self.busy = False
        # Whose messages a crash may show. At first the worker has seen no request.
        self._harmless: tracebacks.Kinds = (Exception,)
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="compute")

    def expect_requests(self) -> None:
        self._harmless = (*tracebacks.HARMLESS, RuntimeError)  # torch's and llama.cpp's, which are given no text

    async def run[*Arguments, Result](self, work: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        """Raises ModelError and OutOfMemory. Any other error ends the process."""

        def guarded() -> Result:
            self.busy = True
            try:
                return work(*arguments)
            except (ModelError, OutOfMemory):
                raise
            except Exception as error:
                crash(error, self._harmless)
            finally:
                self.progress.tick()
                self.busy = False

        return await asyncio.get_running_loop().run_in_executor(self._thread, guarded)


def crash(error: Exception, harmless: tracebacks.Kinds = tracebacks.HARMLESS) -> NoReturn:
    """Nothing computed after an unforeseen error can be trusted. The agent reports these lines and starts afresh."""
    print(tracebacks.describe(error, harmless), file=sys.stderr, flush=True)
    os._exit(1)
