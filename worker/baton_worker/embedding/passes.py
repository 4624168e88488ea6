"""Decides which inputs each pass holds. Pure."""

from collections import deque
from collections.abc import Sequence

from baton_worker.embedding.embedder import PASS_INPUTS, PASS_TOKENS


class Passes[Key]:
    """Requests take turns, an input at a time, so a small one is never behind the whole of a large one."""

    def __init__(self) -> None:
        # In the order of their turns: each request's inputs that are left, as (tokens, index).
        self._waiting: dict[Key, deque[tuple[int, int]]] = {}

    def add(self, request: Key, lengths: Sequence[int]) -> None:
        # Inputs of one length then lie side by side, and share a call of attention.
        self._waiting[request] = deque(sorted((length, index) for index, length in enumerate(lengths)))

    def remove(self, request: Key) -> None:
        self._waiting.pop(request, None)

    def next_pass(self) -> list[tuple[Key, int]]:
        """Requests, each with the index of an input, from the shortest input up. Empty if none waits."""
        taken: list[tuple[int, Key, int]] = []
        room = PASS_TOKENS
        while self._waiting and len(taken) < PASS_INPUTS:
            request, inputs = next(iter(self._waiting.items()))
            if taken and inputs[0][0] > room:
                break  # it keeps its turn, or short inputs could starve a long one
            length, index = inputs.popleft()
            taken.append((length, request, index))
            room -= length
            del self._waiting[request]
            if inputs:
                self._waiting[request] = inputs
        return [(request, index) for _, request, index in sorted(taken, key=lambda each: each[0])]
