"""A micro-batch's way forwards through a slice's layers, its loss, and its gradient's way back."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from baton_contract.worker_pb2 import Example
from baton_worker.engine.backend import Progress
from baton_worker.reference.skeleton import Skeleton
from baton_worker.reference.slice import Layers
from baton_worker.training.attention import ATTENTION
from baton_worker.training.batches import input_tokens
from baton_worker.training.shelf import Shelf
from baton_worker.training.sizes import loss_chunk_tokens


@dataclass
class _Link:
    """One layer's part of a micro-batch's graph. Each is apart, so that any can be dropped and computed again."""

    run: Callable[[Tensor], Tensor]
    x: Tensor
    y: Tensor | None  # if its graph is on the shelf


@dataclass
class _Tape:
    embedded: Tensor | None  # if the embedding is trained
    links: list[_Link]


class Passes(Layers):
    """Examples lie end to end, as [1, tokens, width]. Gradients are added to those that the weights have."""

    def __init__(
        self, model: Skeleton, layers: range, device: torch.device, graph_bytes: int, progress: Progress
    ) -> None:
        super().__init__(model, layers, device, progress)
        self._config._attn_implementation = ATTENTION
        self._tapes: deque[_Tape] = deque()
        weights = (each for index in layers for each in model.layers[index].parameters())
        self._shelf = Shelf(graph_bytes, weights, device)

    def forget(self) -> None:
        self._tapes.clear()
        self._shelf.clear()

    def forwards(self, examples: Sequence[Example], hidden: Tensor | None, *, learning: bool) -> Tensor:
        """`hidden` is None on the first slice. If `learning`, `backwards` must follow, in the same order."""
        lengths = [input_tokens(example) for example in examples]
        positions = self._integers([position for length in lengths for position in range(length)])[None]
        with torch.set_grad_enabled(learning):
            if hidden is None:
                tokens = [token for example in examples for token in example.tokens[: input_tokens(example)]]
                x = self._embed(self._integers(tokens)[None], positions)
            else:
                x = hidden
            tape = _Tape(x if x.requires_grad else None, [])
            for index, rotation in zip(self._layers, self._rotations(x, positions), strict=True):
                run = partial(self._run_layer, index, lengths, positions, rotation)
                if learning:
                    # Nothing needs the gradient of a frozen embedding.
                    x = x.detach().requires_grad_(index > 0 or x.requires_grad)
                    y, shelved = self._shelf.run(run, x)
                    tape.links.append(_Link(run, x, y if shelved else None))
                    x = y = y.detach()
                else:
                    x = run(x)
                self._progress.tick()
        if learning:
            self._tapes.append(tape)
        return x.detach()

    def backwards(self, gradient: Tensor) -> Tensor | None:
        """For the oldest micro-batch that has gone forwards. Gives the gradient of its input, if that has one."""
        tape = self._tapes.popleft()
        passed: Tensor | None = gradient
        shelved = sum(link.y is not None for link in tape.links)
        while tape.links:
            link = tape.links.pop()
            torch.autograd.backward(link.run(link.x) if link.y is None else link.y, passed)
            passed = link.x.grad
            self._progress.tick()
        self._shelf.release(shelved)
        if tape.embedded is not None:
            torch.autograd.backward(tape.embedded, passed)
        return passed

    def loss(self, examples: Sequence[Example], hidden: Tensor, weight: float) -> tuple[float, Tensor]:
        """The sum over the counted tokens, and `weight` times its gradient. Only a chunk's logits exist at a time."""
        places, targets, first = [], [], 0
        for example in examples:
            counted = [index for index, counts in enumerate(example.counted) if counts]
            places += [first + index - 1 for index in counted]
            targets += [example.tokens[index] for index in counted]
            first += input_tokens(example)
        total, gradient = 0.0, torch.zeros_like(hidden)
        chunks = -(-len(places) // loss_chunk_tokens(self._config.vocab_size))
        for rows, wanted in zip(*(self._integers(each).chunk(chunks) for each in (places, targets)), strict=True):
            x = hidden[0, rows].requires_grad_()
            with torch.set_grad_enabled(bool(weight)):
                total += self._chunk_loss(x, wanted, weight)
            if x.grad is not None:
                gradient[0, rows] = x.grad
            self._progress.tick()
        return total, gradient

    def _chunk_loss(self, x: Tensor, wanted: Tensor, weight: float) -> float:
        logits = self._rescale(self._model.head(self._model.final_norm(x)))
        logprobs, chosen = logits.detach().log_softmax(dim=1), (torch.arange(len(x), device=x.device), wanted)
        total = -float(logprobs[chosen].double().sum())
        if weight:
            # By hand, since autograd would make two more arrays of this size.
            gradient = logprobs.exp_()
            gradient[chosen] -= 1
            torch.autograd.backward(logits, gradient.mul_(weight))
        return total

    def _run_layer(self, index: int, lengths: list[int], positions: Tensor, rotation: object, x: Tensor) -> Tensor:
        mask = (lengths, self._model.settings.windows[index])
        result = self._model.layers[index](x, attention_mask=mask, position_ids=positions, position_embeddings=rotation)
        y: Tensor = result[0] if isinstance(result, tuple) else result
        return y
