"""What the OpenAI routes need from the node behind them."""

from collections.abc import AsyncGenerator, Sequence
from typing import Protocol

from baton_agent.errors import BatonError
from baton_contract.worker_pb2 import GenerateEvent, GenerateRequest


class Unavailable(BatonError):
    """A deployment cannot answer, or stopped answering. The message says why, with the worker's exit if it had one."""

    def __init__(self, message: str, *, temporary: bool) -> None:
        super().__init__(message)
        self.temporary = temporary  # whether it is expected back with no action from the operator


class Model(Protocol):
    """A deployment, in any state."""

    @property
    def name(self) -> str: ...

    @property
    def created(self) -> int:
        """Seconds since the epoch."""

    @property
    def parallel(self) -> int:
        """How many requests it runs at once."""

    def generate(self, request: GenerateRequest) -> AsyncGenerator[GenerateEvent]:
        """The first slice's events, through to its last; or `Unavailable`, raised at any point.

        Closing or cancelling the generator cancels the request.
        """


class Models(Protocol):
    def deployed(self) -> Sequence[Model]: ...
