"""Whose request goes next, among the API keys that have some waiting. Pure."""

from collections import deque
from collections.abc import Callable, Collection

from baton_worker.engine.pool import Sequence


class Waiting:
    """A queue for each key, which a sequence's scope names. The key that holds least goes first, and equals in turn.

    A key's running requests end, and then it holds nothing. So it waits at most one turn of each other key.
    """

    def __init__(self) -> None:
        self._queues: dict[str, deque[Sequence]] = {}  # none is empty, and the one served last is last

    def __bool__(self) -> bool:
        return bool(self._queues)

    def add(self, sequence: Sequence) -> None:
        self._queues.setdefault(sequence.scope, deque()).append(sequence)

    def put_back(self, sequence: Sequence) -> None:
        self._queues.setdefault(sequence.scope, deque()).appendleft(sequence)

    def remove(self, sequence: Sequence) -> None:
        self._queues[sequence.scope].remove(sequence)
        if not self._queues[sequence.scope]:
            del self._queues[sequence.scope]

    def first(self, share: Callable[[str], float], passed_over: Collection[Sequence]) -> Sequence | None:
        """`share` says how much a key holds."""
        scopes = sorted(self._queues, key=share) if len(self._queues) > 1 else self._queues
        return next((each for scope in scopes for each in self._queues[scope] if each not in passed_over), None)

    def serve(self, sequence: Sequence) -> None:
        """It has had its key's turn."""
        self._queues[sequence.scope] = self._queues.pop(sequence.scope)
        self.remove(sequence)
