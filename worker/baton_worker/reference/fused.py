"""A slice's layers and head as one program of kernels, so that a step on a CPU spends no time in Python.

The program is built once, from the addresses of the weights, the caches and a few buffers that every layer shares.
A step with adapters runs a second program: the same, with two low-rank stages after each product that they can change.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from baton_contract.worker_pb2 import MAX_STEP_TOKENS
from baton_worker.adapters.fitting import Updates
from baton_worker.adapters.options import MAX_RANK
from baton_worker.adapters.tables import AdapterTables
from baton_worker.engine.backend import Floats, Progress
from baton_worker.reference.anatomy import FeedForward, Head, Layer, Matrix, Norm, Unforeseen
from baton_worker.reference.inputs import Embedding, RotaryPages
from baton_worker.reference.kernels import lowrank, paged, products, rowwise, tuning
from baton_worker.reference.kernels.attention import (
    NO_WINDOW,
    PagedCache,
    Rule,
    StepLayout,
    tuned_job,
    untouched_floats,
)
from baton_worker.reference.kernels.machine import AVX512, Target
from baton_worker.reference.kernels.team import SHARED_ELEMENTS, Program, Stage, address_of, program_kernel
from baton_worker.reference.paging import LayerCache

# A step returns to Python, to report its progress, with the layer that reaches this many multiplications.
_TICK_PRODUCTS = 1 << 34
# Reading a weight takes as long as multiplying it by about this many tokens.
_FREE_TOKENS = 8
# Only for judging whether a low-rank stage is worth sharing among threads.
_USUAL_RANK = 16
# A product has at most the queries, keys and values.
_MOST_PARTS = 3


def warm_up(target: Target, layers: Sequence[Layer]) -> None:
    """Compile or load what a program needs beside `tuning.warm_up`'s kernels. The layers need no weights yet."""
    program_kernel()
    rowwise.add_kernel()
    rowwise.rotate_kernel()
    rowwise.norm_kernel(target)
    rowwise.gate_kernel(target)
    if any(layer.feed_forward.router for layer in layers):
        rowwise.route_kernel()
        tuning.warm_up([torch.float32])


def buffer_floats(layers: Sequence[Layer]) -> dict[str, int]:
    """The size of each buffer that a program for these layers needs, the logits' apart."""
    needs, width = [], len(layers[0].before_attention.weight)
    for layer in layers:
        attention, feed_forward, router = layer.attention, layer.feed_forward, layer.feed_forward.router
        queries, chosen = attention.heads * attention.head_width, router.chosen if router else 1
        packed_tokens = MAX_STEP_TOKENS * chosen + AVX512.lanes * len(feed_forward.down)
        per_token = {
            "hidden": width,
            "kept": width,
            "normed": width,
            "qkv": queries + 2 * attention.kv_heads * attention.head_width,
            "partial": queries + attention.heads * paged.STATE_FLOATS,
            "attended": queries,
            "scores": len(feed_forward.down),
            "shares": chosen,
            "inner": 2 * chosen * feed_forward.inner_width,
            "updates": chosen * width,
        }
        packed = max(packed_tokens * max(width, feed_forward.inner_width), MAX_STEP_TOKENS * queries)
        needs.append({name: MAX_STEP_TOKENS * count for name, count in per_token.items()} | {"packed": packed})
    return {name: max(need[name] for need in needs) for name in needs[0]}


class _Tokens:
    """Some of a step's tokens, as the kernels read them: a product's groups, and the rows that they are taken from."""

    def __init__(self, groups: int = 1, sources: int = 0) -> None:
        self.table, self.rows = np.zeros(2 + 2 * groups, np.int64), np.zeros(sources, np.int64)
        # The groups start with the count.
        self.groups = self.count_at = address_of(self.table)
        self.sources = address_of(self.rows) if sources else 0
        self.owners = np.zeros(MAX_STEP_TOKENS, np.int64)  # each one's adapter

    def set_count(self, count: int) -> None:
        self.table[:] = count, count > 0, 0, count


@dataclass(frozen=True)
class _Span:
    """One layer in the program."""

    end: int  # of its stages
    weights: int


@dataclass(frozen=True)
class _Routine:
    program: Program
    places: Sequence[int]  # in it, of each of the plain program's stages and of their end

    def run(self, start: int, end: int, tokens: int, threads: int) -> None:
        self.program.run(range(self.places[start], self.places[end]), tokens, threads)


class FusedLayers:
    """Builds a slice's program and its caches' stores. The first slice has an embedding, and the last a head."""

    def __init__(
        self,
        target: Target,
        embedding: Embedding | None,
        layers: Sequence[Layer],
        head: Head | None,
        caches: Sequence[LayerCache],
        rotary: RotaryPages,
    ) -> None:
        if any(rotary.tables(0).shape[-1] != layer.attention.head_width for layer in layers):
            raise Unforeseen("heads that are not wholly rotated")
        self._embedding, self._rotary = embedding, rotary
        self._target, self._threads = target, torch.get_num_threads()
        self._width = width = len(layers[0].before_attention.weight)
        self._kv_heads = layers[0].attention.kv_heads
        sizes = buffer_floats(layers)
        self._buffers = {name: untouched_floats(count, huge_pages=True) for name, count in sizes.items()}
        self._hidden = self._buffers["hidden"].view(MAX_STEP_TOKENS, width).numpy()
        self._step = np.zeros(len(paged.Step._fields), np.int64)
        self._all, self._wanted = _Tokens(), _Tokens(sources=MAX_STEP_TOKENS)
        self._logits: Floats | None = None
        # Everything else that a job points to.
        self._held: list[Any] = [layers, head, caches]
        self._stages: list[Stage] = []
        self._spans: list[_Span] = []
        self._adapters = AdapterTables()
        self._low = untouched_floats(MAX_STEP_TOKENS * _MOST_PARTS * MAX_RANK, huge_pages=False)
        self._low_ranks: dict[int, lowrank.LowRank] = {}  # by the stage that each follows
        for index, (layer, cache) in enumerate(zip(layers, caches, strict=True)):
            # Once the last keys and values are stored, nothing depends on a token that has no output.
            tokens = self._wanted if head and index == len(layers) - 1 else self._all
            weights = self._add_layer(layer, cache, rotary.tables(index), tokens)
            self._spans.append(_Span(len(self._stages), weights))
        if head:
            vocabulary = len(head.matrix[0].weight)
            logits = untouched_floats(MAX_STEP_TOKENS * vocabulary, huge_pages=False)
            self._logits = logits.view(MAX_STEP_TOKENS, vocabulary).numpy()
            self._normalise(self._wanted, self._at("normed"), self._at("kept"), head.norm)
            self._multiply(self._wanted, logits.data_ptr(), self._at("normed"), [head.matrix])
        self._plain = _Routine(Program(self._stages), range(len(self._stages) + 1))
        self._adapted: _Routine | None = None  # its kernels are compiled only for a slice that needs them

    def hold(self, adapter: str, updates: Updates) -> None:
        self._adapted = self._adapted or self._with_low_ranks()
        self._adapters.hold(adapter, updates)

    def drop(self, adapter: str) -> None:
        self._adapters.drop(adapter)

    def run(
        self,
        ids: Sequence[int],
        owners: Sequence[str],
        hidden: Floats | None,
        layout: StepLayout,
        wanted: Sequence[int],
        progress: Progress,
    ) -> Floats:
        """The hidden states, or with a head the logits of the `wanted` tokens. The next run overwrites them.

        `owners` has each token's adapter, or an empty id.
        """
        tokens, x = layout.tokens, self._embedding.look_up(ids) if self._embedding else hidden
        # The kernels see only addresses, so a mismatch here would give wrong numbers instead of an error.
        if x is None or x.shape != (tokens, self._width) or tokens > MAX_STEP_TOKENS:
            raise ValueError(f"A step of {tokens} tokens is too long, or its hidden states do not match it.")
        self._hidden[:tokens] = x
        self._rotary.fill(layout.rows)
        self._step[:] = layout.for_kernels(self._kv_heads, self._threads)
        self._all.set_count(tokens)
        self._wanted.set_count(len(wanted))
        self._wanted.rows[: len(wanted)] = wanted
        routine = self._plain
        if any(owners):
            self._all.owners[:tokens] = self._adapters.addresses(owners)
            self._wanted.owners[: len(wanted)] = self._all.owners[self._wanted.rows[: len(wanted)]]
            assert self._adapted
            routine = self._adapted
        start = weights = 0
        for layer in self._spans[:-1]:
            weights += layer.weights
            if weights * max(tokens, _FREE_TOKENS) >= _TICK_PRODUCTS:
                routine.run(start, layer.end, tokens, self._threads)
                progress.tick()
                start, weights = layer.end, 0
        routine.run(start, len(self._stages), tokens, self._threads)
        progress.tick()
        return self._hidden[:tokens] if self._logits is None else self._logits[: len(wanted)]

    def _with_low_ranks(self) -> _Routine:
        stages, places = [], [0]
        for index, stage in enumerate(self._stages):
            stages.append(stage)
            if job := self._low_ranks.get(index):
                stages.append(Stage(lowrank.reduce_kernel(self._target), job, _USUAL_RANK * job.parts * job.width))
                stages.append(Stage(lowrank.expand_kernel(self._target), job, _USUAL_RANK * job.y_stride // 4))
            places.append(len(stages))
        return _Routine(Program(stages), places)

    def _at(self, buffer: str) -> int:
        return self._buffers[buffer].data_ptr()

    def _add_layer(self, layer: Layer, cache: LayerCache, rotation: Floats, tokens: _Tokens) -> int:
        """After attention only `tokens` go on, side by side. Returns the layer's number of weights."""
        hidden, normed, updates = self._at("hidden"), self._at("normed"), self._at("updates")
        kept = self._at("kept") if tokens.sources else hidden
        self._normalise(self._all, normed, hidden, layer.before_attention)
        self._attend(layer, cache, rotation)
        self._multiply(tokens, updates, self._at("attended"), [layer.attention.out], sources=tokens.sources)
        if layer.after_attention:
            self._normalise(tokens, updates, updates, layer.after_attention)
        scale = layer.residual_scale
        self._add(rowwise.Add(tokens.count_at, kept, hidden, tokens.sources, self._width, updates, 1, 0, 0, scale))
        self._normalise(tokens, normed, kept, layer.before_feed_forward)
        chosen, places = self._feed_forward(layer.feed_forward, tokens)
        if layer.after_feed_forward:
            self._normalise(tokens, updates, updates, layer.after_feed_forward)
        shares = self._at("shares")
        self._add(rowwise.Add(tokens.count_at, kept, kept, 0, self._width, updates, chosen, places, shares, scale))
        matrices = [layer.attention.qkv, layer.attention.out, *layer.feed_forward.gate_up, *layer.feed_forward.down]
        return sum(part.weight.numel() for matrix in matrices for part in matrix)

    def _attend(self, layer: Layer, cache: LayerCache, rotation: Floats) -> None:
        """From `normed` to `attended`."""
        attention, qkv = layer.attention, self._at("qkv")
        heads, kv_heads, width = attention.heads, attention.kv_heads, attention.head_width
        cache.store = PagedCache(cache.pages, kv_heads, width, width, torch.device("cpu"))
        stride = 4 * (heads + 2 * kv_heads) * width
        self._multiply(self._all, qkv, self._at("normed"), [attention.qkv])
        for norm, first, count in ((attention.query_norm, 0, heads), (attention.key_norm, heads, kv_heads)):
            if norm:
                self._normalise(self._all, qkv + 4 * first * width, qkv + 4 * first * width, norm, count, stride)
        rotate = rowwise.Rotate(self._all.count_at, qkv, stride, heads + kv_heads, width, *map(address_of, rotation))
        self._stages.append(Stage(rowwise.rotate_kernel(), rotate, stride // 4))
        # Only the strides of its tokens matter, so two stand for all.
        shaped = self._buffers["qkv"][: 2 * stride // 4].view(1, 2, -1, width).transpose(1, 2)
        job = tuned_job(
            address_of(self._step), self._buffers["attended"], self._buffers["partial"],
            shaped.split_with_sizes([heads, kv_heads, kv_heads], 1), cache.store,
            Rule(attention.scale, cache.window or NO_WINDOW, 0.0, None),
        )  # fmt: skip
        # A key is scattered over a cache line for each of its numbers.
        elements = 16 * kv_heads * width, SHARED_ELEMENTS, heads * width
        self._stages += map(Stage, paged.kernels(self._target), [job] * 3, elements)

    def _feed_forward(self, feed_forward: FeedForward, tokens: _Tokens) -> tuple[int, int]:
        """From `normed` to `updates`. Returns the number of updates for each token, and the address of their places."""
        normed, inner, router = self._at("normed"), self._at("inner"), feed_forward.router
        chosen, places, sources = 1, 0, 0
        if router:
            experts, chosen = len(feed_forward.down), router.chosen
            routed = _Tokens(experts, MAX_STEP_TOKENS * chosen)
            place_list = np.zeros_like(routed.rows)
            self._held += [routed, place_list]
            places, sources = address_of(place_list), routed.sources
            self._multiply(tokens, self._at("scores"), normed, [router.matrix])
            route = rowwise.Route(
                tokens.count_at, self._at("scores"), experts, chosen, router.among_chosen, routed.groups, sources,
                places, self._at("shares"),
            )  # fmt: skip
            self._stages.append(Stage(rowwise.route_kernel(), route, 1))
            tokens = routed
        width = feed_forward.inner_width
        self._multiply(tokens, inner, normed, feed_forward.gate_up, sources=sources, copies=chosen)
        gate = rowwise.Gate(tokens.count_at, inner, width, *feed_forward.activation)
        self._stages.append(Stage(rowwise.gate_kernel(self._target), gate, 2 * chosen * width))
        self._multiply(tokens, self._at("updates"), inner, feed_forward.down, x_stride=8 * width, copies=chosen)
        return chosen, places

    def _normalise(self, tokens: _Tokens, y: int, x: int, norm: Norm, heads: int = 1, stride: int = 0) -> None:
        width, weight = len(norm.weight), norm.weight.data_ptr()
        job = rowwise.Norm(tokens.count_at, y, x, stride or 4 * width, heads, width, weight, norm.offset, norm.epsilon)
        self._stages.append(Stage(rowwise.norm_kernel(self._target), job, heads * width))

    def _add(self, job: rowwise.Add) -> None:
        self._stages.append(Stage(rowwise.add_kernel(), job, job.chosen * job.width))

    def _multiply(
        self,
        tokens: _Tokens,
        y: int,
        x: int,
        matrices: Sequence[Matrix],
        *,
        sources: int = 0,
        x_stride: int = 0,
        copies: int = 1,
    ) -> None:
        """Each token of the step is among `tokens` up to `copies` times."""
        parts = [part for matrix in matrices for part in matrix]
        rows = [
            (part.weight.data_ptr(), 0 if part.bias is None else part.bias.data_ptr(), len(part.weight))
            for part in parts
        ]
        table = np.array(rows, np.int64)
        self._held.append(table)
        height = sum(len(part.weight) for part in matrices[0])
        width, dtype = parts[0].weight.shape[1], parts[0].weight.dtype
        job = products.Product(
            y, 4 * height, x, x_stride or 4 * width, sources, self._at("packed"), tokens.groups, address_of(table),
            len(matrices[0]), width * dtype.itemsize, False, width, self._threads,
        )  # fmt: skip
        self._stages += [
            Stage(products.pack_kernel(self._target, dtype), job, copies * width),
            Stage(products.product_kernel(self._target, dtype), job, copies * width * height),
        ]
        if modules := [part.module for part in parts if part.module]:
            self._low_ranks[len(self._stages) - 1] = lowrank.LowRank(
                tokens.count_at, address_of(tokens.owners), self._adapters.enter(modules), len(parts), job.matrices,
                x, job.x_stride, sources, width, self._low.data_ptr(), MAX_RANK, y, job.y_stride,
            )  # fmt: skip
