"""Describes an adapter to the agent, or says why it cannot be served."""

import math
from pathlib import Path

from baton_contract import worker_pb2 as pb
from baton_worker.adapters.options import CONFIG_FILE
from baton_worker.adapters.reading import WEIGHTS_FILE, read_adapter

# Beside a matrix's numbers: its allocation, rounded up, and the objects that describe it.
_TENSOR_OVERHEAD_BYTES = 4096


def inspect(folder: Path, base: Path | None) -> pb.Manifest:
    """With the folder of a `base`, it is also checked against that model."""
    adapter = read_adapter(folder)
    if base:
        from baton_worker.adapters.checking import check  # only this needs torch

        check(adapter, folder, base)
    layer_bytes = [0] * (1 + max(change.layer for change in adapter.changes))
    for change in adapter.changes:
        for tensor in (change.a, change.b):
            layer_bytes[change.layer] += 4 * math.prod(tensor.shape) + _TENSOR_OVERHEAD_BYTES
    return pb.Manifest(
        format=pb.FORMAT_SAFETENSORS,
        files=[CONFIG_FILE, WEIGHTS_FILE],
        adapter=pb.Adapter(base_hint=adapter.options.base_hint, layer_bytes=layer_bytes),
    )
