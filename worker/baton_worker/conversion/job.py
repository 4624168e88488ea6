"""The `convert` job."""

import dataclasses
import json
import sys
import tempfile
from pathlib import Path

from baton_contract.conversion import Order, Outcome
from baton_contract.jobs import Progress
from baton_worker.engine.backend import ModelError

CONVERTER = Path(sys.prefix) / "share/baton/llama.cpp"


def run(arguments: list[str], request: bytes, progress: Progress) -> bytes:
    order = Order(**json.loads(request))
    progress(f"Reading {order.name}", 0, 0)
    add_converter()
    return json.dumps(dataclasses.asdict(_convert(order, progress))).encode()


def add_converter() -> None:
    if not (CONVERTER / "conversion").is_dir():
        raise ModelError(
            f"This installation has no converter: {CONVERTER} is missing. It comes with the Baton package and with "
            "`make env`, but not with `pip install`. Convert on a host that has the package, and bring the result "
            "with `baton export`."
        )
    # Its own copy of the gguf library must come before any other. Its folder is no place for compiled files.
    sys.path[:0] = [str(CONVERTER), str(CONVERTER / "gguf-py")]
    sys.dont_write_bytecode = True


def _convert(order: Order, progress: Progress) -> Outcome:
    from baton_worker.conversion import checks, quantising
    from baton_worker.conversion.converter import DIRECT_TYPES, Converter
    from baton_worker.conversion.source import lay_out

    workspace, target = Path(order.workspace), Path(order.target)
    source = lay_out(Path(order.source), order.files, workspace / "source")
    is_direct = order.type in DIRECT_TYPES
    # The 16-bit step has no name on disk, so that the kernel frees it even if this process is killed.
    with tempfile.TemporaryFile(dir=workspace) as step:
        first = target if is_direct else workspace / "16-bit.gguf"
        if not is_direct:
            first.symlink_to(f"/proc/self/fd/{step.fileno()}")
        converter = Converter(order.name, source, first, order.type if is_direct else None)
        # All that can be refused is known from the header, long before a large model's weights are written.
        needed_bytes = converter.write_header()
        notes = checks.reconcile(order.name, source, converter, first)
        needed_bytes += 0 if is_direct else quantising.predict_bytes(first, order.type)
        if needed_bytes <= order.free_bytes:
            converter.write_weights(lambda done, total: progress(f"Converting {order.name}", done, total))
            if not is_direct:
                label = f"Quantising {order.name} to {order.type}"
                quantising.quantise(first, target, order.type, lambda done, total: progress(label, done, total))
    return Outcome(needed_bytes, notes)
