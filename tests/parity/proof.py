"""Runs a model through Baton's slices and through transformers' own forward, and measures how far they differ."""

import functools
import random
from itertools import pairwise

import numpy as np
import pytest
import torch
from transformers import AutoConfig

from baton_contract.worker_pb2 import FORMAT_SAFETENSORS, PAGE_TOKENS, LoadRequest, Row
from baton_worker.engine.backend import Progress
from baton_worker.reference.loading import load
from tests.parity.tiny import auto_class

TOLERANCE = 1e-4
DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
on_every_device = pytest.mark.parametrize("device", DEVICES)


def load_request(folder, layers, layer_count, device="cpu", context_tokens=48, pages=7):
    return LoadRequest(
        path=str(folder),
        format=FORMAT_SAFETENSORS,
        first_layer=layers.start,
        end_layer=layers.stop,
        layer_count=layer_count,
        card_layers=[len(layers)] if device == "cuda" else [],
        context_tokens=context_tokens,
        parallel=4,
        cache_tokens=pages * PAGE_TOKENS,
        threads=torch.get_num_threads(),
    )


class Pipeline:
    """The slices of one model, cut before each layer in `cuts`."""

    def __init__(self, folder, cuts=(), device="cpu", **sizes):
        count = AutoConfig.from_pretrained(folder).get_text_config().num_hidden_layers
        self.slices = [
            load(load_request(folder, range(first, end), count, device, **sizes), Progress()).slice
            for first, end in pairwise([0, *cuts, count])
        ]

    def forward(self, rows):
        result = None
        for each in self.slices:
            result = each.forward(rows, result)
        return result

    def free(self, sequence):
        for each in self.slices:
            each.free(sequence)


class Oracle:
    """transformers' eager float32 forward on a CPU, over one whole sequence at a time and with no cache."""

    def __init__(self, folder):
        self.model, report = auto_class(AutoConfig.from_pretrained(folder)).from_pretrained(
            folder,
            dtype=torch.float32,
            attn_implementation="eager",
            experts_implementation="eager",
            output_loading_info=True,
        )
        assert not report["missing_keys"]
        self.logits = functools.cache(self._logits)

    @torch.inference_mode()
    def _logits(self, tokens):
        return self.model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()


def random_tokens(count, seed):
    return tuple(random.Random(seed).choices(range(256), k=count))


A, B, C, D = (random_tokens(count, seed) for seed, count in enumerate((48, 35, 18, 40)))
REVISED_B = B[:14] + random_tokens(6, seed=4)

# Each step is the sequences to free, then rows of (sequence, its text, start, end, outputs). The pool has 7 pages.
STEPS = [
    ([], [(1, A, 0, 19, 19), (2, B, 0, 5, 0)]),
    ([], [(2, B, 5, 33, 28), (3, C, 0, 1, 1), (1, A, 19, 20, 1)]),  # prefill beside decoding
    ([], [(1, A, 20, 21, 1), (2, B, 33, 34, 1), (3, C, 1, 2, 1)]),  # decoding alone
    ([], [(3, C, 2, 17, 0)]),  # no output is wanted, and the pool is now full
    ([], [(1, A, 21, 37, 3), (2, REVISED_B, 14, 18, 4), (3, C, 17, 18, 1)]),  # 1 takes the page that 2 rewinds from
    ([1], [(4, D, 0, 39, 39), (2, REVISED_B, 18, 19, 1)]),  # pages that still hold another sequence's keys
    ([], [(4, D, 39, 40, 1)]),
    ([3, 4], [(1, A, 0, 47, 2), (2, REVISED_B, 19, 20, 1)]),
    ([], [(1, A, 47, 48, 1)]),  # the context's last position
]


def largest_error(pipeline, oracle, steps=STEPS):
    """The largest difference in any logit. It is infinite if one is not a number, so no comparison passes by it."""
    errors = [0.0]
    for freed, parts in steps:
        for sequence in freed:
            pipeline.free(sequence)
        rows = [
            Row(sequence=sequence, start=start, tokens=text[start:end], outputs=outputs)
            for sequence, text, start, end, outputs in parts
        ]
        expected = np.concatenate([oracle.logits(text)[end - outputs : end] for _, text, _, end, outputs in parts])
        logits = pipeline.forward(rows)
        assert (logits.shape, logits.dtype) == (expected.shape, np.float32)
        errors.append(np.nan_to_num(np.abs(logits - expected), nan=np.inf).max(initial=0))
    return float(max(errors))
