"""Where a slice keeps what autograd saves for the way back.

Left among the results that a layer frees at once, those tensors take twice their size of malloc's heap. So they are
copied into one block, which also bounds them: a layer whose graph finds no room there is computed again.
"""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

_ALIGNMENT_BYTES = 64


@dataclass
class _Saved:
    tensor: Tensor


class Shelf:
    """A circular buffer. Graphs leave it in the order that they came."""

    def __init__(self, size_bytes: int, weights: Iterable[Tensor], device: torch.device) -> None:
        self._block = torch.empty(size_bytes - size_bytes % _ALIGNMENT_BYTES, dtype=torch.uint8, device=device)
        self._weight_addresses = set(map(_address, weights))
        self._taken: deque[range] = deque()

    def run(self, work: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, bool]:
        """The result, and whether its graph has been shelved. If not, the caller must let go of that."""
        saved: list[_Saved] = []

        def note(tensor: Tensor) -> _Saved:
            saved.append(_Saved(tensor.detach()))
            return saved[-1]

        with torch.autograd.graph.saved_tensors_hooks(note, lambda each: each.tensor):
            y = work(x)
        # Several may be views of one storage. `x` stays where it is, since the caller keeps it anyway.
        moving = [each for each in saved if _address(each.tensor) not in self._weight_addresses]
        moving = [each for each in moving if _address(each.tensor) != _address(x) and each.tensor.device == x.device]
        storages = {_address(each.tensor): each.tensor.untyped_storage() for each in moving}
        sizes = [storage.nbytes() + -storage.nbytes() % _ALIGNMENT_BYTES for storage in storages.values()]
        if (room := self._take(sum(sizes))) is None:
            return y, False
        copies = dict(zip(storages, self._block[room.start : room.stop].split_with_sizes(sizes), strict=True))
        for address, storage in storages.items():
            copies[address][: storage.nbytes()] = self._block.new_empty(0).set_(storage)
        for each in moving:
            old = each.tensor
            new = copies[_address(old)].view(old.dtype)
            each.tensor = new.as_strided(old.shape, old.stride(), new.storage_offset() + old.storage_offset())
        return y, True

    def release(self, count: int) -> None:
        """The oldest graphs, which have been used."""
        for _ in range(count):
            self._taken.popleft()

    def clear(self) -> None:
        self._taken.clear()

    def _take(self, size_bytes: int) -> range | None:
        """An empty shelf starts from its beginning, so a slice with one micro-batch at a time touches no more."""
        gaps = [range(len(self._block))]
        if self._taken:
            oldest, end = self._taken[0].start, self._taken[-1].stop
            gaps = [range(end, len(self._block)), range(oldest)] if end > oldest else [range(end, oldest)]
        for gap in gaps:
            if len(gap) >= size_bytes:
                self._taken.append(gap[:size_bytes])
                return self._taken[-1]
        return None


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
