"""Finds what an adapter changes, from its config and the header of its weights. It needs neither a model nor torch."""

import re
from dataclasses import dataclass
from pathlib import Path

from baton_worker.adapters.options import CONFIG_FILE, MERGE_IT, Options, read_options
from baton_worker.engine.backend import ModelError
from baton_worker.reference.checkpoint import StoredTensor, read_checkpoint
from baton_worker.reference.files import COPY_AGAIN, is_there
from baton_worker.reference.wrappers import adapted_name

WEIGHTS_FILE = "adapter_model.safetensors"
_PICKLE_FILE = "adapter_model.bin"
# A module in one of the layers, and which of its two matrices this is.
_TENSOR = re.compile(
    r"base_model\.model\.(?P<module>\w+\.(?:language_model\.)?(?:layers|h)\.(?P<layer>\d{1,4})\.[\w.]+)\.lora_[AB]\.weight"
)


@dataclass(frozen=True)
class Change:
    """The module's output gains scale * B A x."""

    module: str  # as transformers names it
    layer: int
    a: StoredTensor  # [rank, in]
    b: StoredTensor  # [out, rank]
    scale: float


@dataclass(frozen=True)
class Adapter:
    options: Options
    changes: list[Change]


def adapter_folder(path: Path) -> Path | None:
    """None unless the path is an adapter's folder or one of its files."""
    files = (CONFIG_FILE, WEIGHTS_FILE, _PICKLE_FILE)
    if path.is_dir():
        return path if any(is_there(path / file) for file in files) else None
    return path.parent if path.name in files else None


def read_adapter(folder: Path) -> Adapter:
    options = read_options(folder)
    if is_there(folder / _PICKLE_FILE) and not is_there(folder / WEIGHTS_FILE):
        raise ModelError(
            f"{folder} has only pickle weights ({_PICKLE_FILE}), which can run code when read, so Baton never opens "
            "them. Have peft save the adapter again, which writes safetensors."
        )
    stored = read_checkpoint(folder, WEIGHTS_FILE).tensors
    tensors = {name: tensor for key, tensor in stored.items() if (name := adapted_name(key))}
    layers = {}
    for name in tensors:
        if not (match := _TENSOR.fullmatch(name)):
            raise ModelError(
                f"{WEIGHTS_FILE} has the tensor {name!r}. Baton computes only lora_A and lora_B within the layers, and "
                f"leaves the embedding and the head as they are. {MERGE_IT}"
            )
        layers[match["module"]] = int(match["layer"])
    if not layers:
        raise ModelError(f"{WEIGHTS_FILE} holds no tensors for a text model. Save the adapter again.")
    return Adapter(options, [_change(module, layer, tensors, options) for module, layer in layers.items()])


def _change(module: str, layer: int, tensors: dict[str, StoredTensor], options: Options) -> Change:
    rank, pair = options.rank(module), []
    for rank_axis, letter in enumerate("AB"):
        name = f"base_model.model.{module}.lora_{letter}.weight"
        if (tensor := tensors.get(name)) is None:
            raise ModelError(f"{WEIGHTS_FILE} lacks the tensor {name}. {COPY_AGAIN}")
        if tensor.dtype not in ("BF16", "F16", "F32"):
            raise ModelError(f"The tensor {name} holds {tensor.dtype}. Save it as bfloat16, float16 or float32.")
        if len(tensor.shape) != 2 or tensor.shape[rank_axis] != rank:
            raise ModelError(
                f"The tensor {name} has the shape {list(tensor.shape)}, but {CONFIG_FILE} gives it the rank {rank}. "
                "Use the config that was saved with these weights."
            )
        pair.append(tensor)
    return Change(module, layer, pair[0], pair[1], options.scale(module))
