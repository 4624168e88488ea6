"""Which adapters a slice holds, and which of them each sequence's cache was computed with."""

from collections.abc import Collection, Mapping
from pathlib import Path

from baton_contract.worker_pb2 import Row
from baton_worker.engine.backend import ModelError, Slice


class Adapters:
    def __init__(self, layers: Slice) -> None:
        self._layers = layers
        self._held: set[str] = set()
        self._wanted: set[str] = set()
        self._used: dict[int, str] = {}  # by sequence
        # Sequences whose cache was computed without their adapter. It stays wrong, even if the adapter then arrives.
        self._spoilt: set[int] = set()

    def want(self, paths: Mapping[str, str]) -> None:
        """If one cannot be loaded, what is wanted stays as it was."""
        for adapter in sorted(paths.keys() - self._held):
            try:
                self._layers.hold(adapter, Path(paths[adapter]))
            except ModelError as error:
                raise ModelError(f"The adapter {adapter} cannot be loaded. {error}") from error
            self._held.add(adapter)
        self._wanted = set(paths)

    def drop_unused(self, kept: Collection[int]) -> None:
        """A kept sequence needs no weights, and its cache is still right if the same id returns."""
        if unwanted := self._held - self._wanted:
            for adapter in unwanted - {used for sequence, used in self._used.items() if sequence not in kept}:
                self._layers.drop(adapter)
                self._held.remove(adapter)

    def admit(self, row: Row) -> Row:
        """The row to compute. If its adapter is lacking it is marked as failed, and runs only to fill its pages."""
        if self._used.setdefault(row.sequence, row.adapter) != row.adapter:
            raise RuntimeError("A row would continue a cache that was computed with another adapter.")
        if not row.adapter or (row.adapter in self._held and row.sequence not in self._spoilt):
            return row
        self._spoilt.add(row.sequence)
        row.failure = f"A slice of the model does not hold the adapter {row.adapter}. Deploy the adapter again."
        return Row(sequence=row.sequence, start=row.start, tokens=row.tokens, outputs=row.outputs)

    def fork(self, source: int, sequence: int) -> None:
        self._used[sequence] = self._used[source]
        if source in self._spoilt:
            self._spoilt.add(sequence)

    def free(self, sequence: int) -> None:
        del self._used[sequence]
        self._spoilt.discard(sequence)
