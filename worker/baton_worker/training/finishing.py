"""The `finish` job: makes a peft adapter, or a whole model, of a checkpoint. It holds one chunk at a time."""

import json
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path

from baton_contract.jobs import Progress
from baton_contract.training import Finished, Finishing, checkpoint_files
from baton_worker.engine.backend import ModelError
from baton_worker.reference.checkpoint import StoredTensor, read_checkpoint
from baton_worker.training import layout

_CONFIG_FILE, _WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"

# Reads bytes [start, start + count) of a file.
type _Reader = Callable[[Path, int, int], Iterator[bytes]]


def run(arguments: list[str], request: bytes, progress: Progress) -> bytes:
    order = Finishing(**json.loads(request))
    names = checkpoint_files(range(order.layer_count), order.layer_count)
    stamp, files = layout.read_files(Path(order.checkpoint), names)
    weights = {
        name: stored for file in files for name, stored in file.items() if not name.startswith(layout.MOMENT_PREFIXES)
    }
    try:
        total_bytes = sum(stored.size_bytes for stored in weights.values())
        if stamp.rank:
            written = _write_adapter(order, stamp, weights, _reader("Writing the adapter", total_bytes, progress))
        else:
            total_bytes += sum(Path(order.base, name).stat().st_size for name in order.base_files)
            written = _write_model(order, weights, _reader("Writing the model", total_bytes, progress))
    except OSError as error:
        raise ModelError(f"The result of the training cannot be written: {error}.") from error
    return json.dumps(asdict(Finished(written))).encode()


def _reader(label: str, total_bytes: int, progress: Progress) -> _Reader:
    done_bytes = 0

    def read(path: Path, start: int, count: int) -> Iterator[bytes]:
        nonlocal done_bytes
        with path.open("rb") as file:
            file.seek(start)
            for first in range(0, count, layout.CHUNK_BYTES):
                yield (chunk := file.read(min(layout.CHUNK_BYTES, count - first)))
                done_bytes += len(chunk)
                progress(label, done_bytes, total_bytes)

    return read


def _write_adapter(order: Finishing, stamp: layout.Stamp, weights: dict[str, StoredTensor], read: _Reader) -> list[str]:
    # Whole names: in a model with experts, peft would take `up_proj` for the routed experts' matrices too.
    modules = dict.fromkeys(name.removeprefix(layout.ADAPTER_PREFIX).rpartition(".lora_")[0] for name in weights)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": order.base_name,
        "r": stamp.rank,
        "lora_alpha": layout.ALPHA_PER_RANK * stamp.rank,
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": stamp.transposed,
        "inference_mode": True,
        "target_modules": list(modules),
    }
    Path(order.output, _CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n")
    chunks = (chunk for each in weights.values() for chunk in read(each.path, each.offset, each.size_bytes))
    shapes = {name: stored.shape for name, stored in weights.items()}
    layout.write_floats(Path(order.output, _WEIGHTS_FILE), shapes, chunks, {"format": "pt"})
    return [_CONFIG_FILE, _WEIGHTS_FILE]


def _write_model(order: Finishing, weights: dict[str, StoredTensor], read: _Reader) -> list[str]:
    """Copies the base, and writes each trained tensor over its own, in that one's type."""
    import torch  # an adapter needs none

    from baton_worker.reference.rounding import Rounder
    from baton_worker.reference.weights import DTYPES

    for name in order.base_files:
        source, target = Path(order.base, name), Path(order.output, name)
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as file:
            file.writelines(read(source, 0, source.stat().st_size))
    places, rounder = read_checkpoint(Path(order.output)).tensors, Rounder()
    for name, trained in weights.items():
        if (place := places.get(name)) is None or place.shape != trained.shape:
            raise ModelError(f"The checkpoint is not one of {order.base_name}, which has no tensor like its {name}.")
        with place.path.open("r+b") as file:
            file.seek(place.offset)
            for chunk in read(trained.path, trained.offset, trained.size_bytes):
                values = rounder.round(torch.frombuffer(bytearray(chunk), dtype=torch.float32), DTYPES[place.dtype])
                if not values.isfinite().all():
                    raise ModelError(
                        f"The trained tensor {name} has a value that {place.dtype} cannot hold. "
                        "Train again with a lower --learning-rate."
                    )
                file.write(values.view(torch.uint8).numpy().data)
    return order.base_files
