"""A sentence-transformers model with every setting and tensor checked, and no weight read."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from baton_worker.engine.backend import ModelError
from baton_worker.reference.architectures import Config
from baton_worker.reference.checkpoint import Checkpoint, StoredTensor, read_checkpoint
from baton_worker.reference.embedding.declaration import MODULES_FILE, Declaration, Dense, read_declaration
from baton_worker.reference.embedding.families import FAMILIES, Family, LayerParts
from baton_worker.reference.files import COPY_AGAIN, is_there, read_json
from baton_worker.reference.settings import CONFIG_FILE, invalid_config, quantised, refuse_settings, remote_code
from baton_worker.reference.tokenizer import ReferenceTokenizer, tokenizer_files
from baton_worker.reference.weights import DTYPES

ACTIVATIONS = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "relu", "silu", "swish")
# MPNet's code has these, whatever its config says.
DISTANCE_BUCKETS, _MPNET_PADDING = 32, 1


class Affine(NamedTuple):
    """A product, or a norm."""

    weight: StoredTensor
    bias: StoredTensor | None


@dataclass(frozen=True)
class Outline:
    config: Config
    family: Family
    declaration: Declaration
    files: tuple[str, ...]
    padding: int | None  # the id that positions count from
    max_tokens: int
    width: int  # of the vectors
    shorter_widths: tuple[int, ...]
    tables: dict[str, StoredTensor]  # "word", "position", and perhaps "token_type" and "distance"
    first_norm: Affine
    layers: list[LayerParts[Affine]]
    dense: dict[str, Affine]  # by folder

    def tensors(self) -> Iterator[StoredTensor]:
        yield from self.tables.values()
        for affine in (self.first_norm, *(part for layer in self.layers for part in layer), *self.dense.values()):
            yield from filter(None, affine)


def is_embedding_model(folder: Path) -> bool:
    """Or an encoder that could be nothing else."""
    return is_there(folder / MODULES_FILE) or str(read_json(folder / CONFIG_FILE).get("model_type")) in FAMILIES


def read_outline(folder: Path, chosen: str | None = None) -> Outline:
    declaration = read_declaration(folder)
    config, family = _read_config(folder)
    checkpoint = read_checkpoint(folder, chosen)
    body = f"{family.body}."
    find = _Finder(checkpoint, body if any(name.startswith(body) for name in checkpoint.tensors) else "")
    hidden, inner = config.hidden_size, getattr(config, family.inner_width)
    rows = {"word": config.vocab_size, "position": config.max_position_embeddings}
    rows |= {"token_type": config.type_vocab_size} if family.has_token_types else {}
    tables = {name: find.tensor(f"embeddings.{name}_embeddings.weight", count, hidden) for name, count in rows.items()}
    padding = config.pad_token_id if family.counts_from_padding else None
    if family.has_distance_bias:
        name = "encoder.relative_attention_bias.weight"
        tables["distance"], padding = find.tensor(name, DISTANCE_BUCKETS, config.num_attention_heads), _MPNET_PADDING
    square, norm = (hidden, hidden), (hidden,)
    shapes = LayerParts(square, square, square, square, norm, (inner, hidden), (hidden, inner), norm)
    layers: list[LayerParts[Affine]] = [
        LayerParts._make(
            find.affine(f"{family.layers}.{index}.{part}", *shape)
            for part, shape in zip(family.parts, shapes, strict=True)
        )
        for index in range(config.num_hidden_layers)
    ]
    first_norm = find.affine("embeddings.LayerNorm", hidden)
    find.refuse_rest(f"{family.layers}.")
    dense, dense_files, width = _dense_layers(folder, declaration, len(declaration.modes) * hidden)
    width = min(width, declaration.cut_width or width)
    trained = getattr(config, "matryoshka_dimensions", None)
    return Outline(
        config=config,
        family=family,
        declaration=declaration,
        files=(CONFIG_FILE, *checkpoint.files, *declaration.files, *dense_files, *tokenizer_files(folder)),
        padding=padding,
        max_tokens=_max_tokens(folder, declaration, config.max_position_embeddings, padding),
        width=width,
        shorter_widths=tuple(each for each in range(1, width) if isinstance(trained, list) and each in trained),
        tables=tables,
        first_norm=first_norm,
        layers=layers,
        dense=dense,
    )


def read_tokenizer(folder: Path, outline: Outline) -> ReferenceTokenizer:
    return ReferenceTokenizer(folder, outline.config, lower_cases=outline.declaration.lower_cases)


def _read_config(folder: Path) -> tuple[Config, Family]:
    written = read_json(folder / CONFIG_FILE)
    if code := written.get("auto_map"):
        raise remote_code(CONFIG_FILE, code)
    if (kind := str(written.get("model_type"))) not in FAMILIES:
        raise ModelError(
            f"The architecture {kind!r} is not supported as a safetensors embedding model. Use a GGUF of this model, "
            f"which llama.cpp runs, or one of: {', '.join(FAMILIES)}."
        )
    family = FAMILIES[kind]
    refuse_settings({key: value for key, value in written.items() if key != "is_causal"})
    try:
        config: Any = CONFIG_MAPPING[kind].from_dict(copy.deepcopy(written))
        if config.num_attention_heads < 1 or config.hidden_size % config.num_attention_heads:
            raise ValueError("the heads do not divide the width")
        if family.counts_from_padding and not 0 <= config.pad_token_id < config.max_position_embeddings - 1:
            raise ValueError("pad_token_id leaves no position")
    except Exception as error:
        raise invalid_config(error) from error
    implemented = {
        "position_embedding_type": (None, "absolute"),
        "is_decoder": (None, False),
        "is_causal": (None, False),
        family.activation: (None, *ACTIVATIONS),
    }
    for key, values in implemented.items():
        if written.get(key) not in values:
            raise ModelError(
                f"{CONFIG_FILE} sets {key} to {written[key]!r}, which is not supported. Use another model."
            )
    return config, family


def _dense_layers(folder: Path, declaration: Declaration, width: int) -> tuple[dict[str, Affine], list[str], int]:
    """With their files, and the width that they end in."""
    layers, files = {}, []
    for path, step in declaration.steps.items():
        if isinstance(step, Dense):
            checkpoint = read_checkpoint(folder / path)
            layers[path] = _Finder(checkpoint, "").affine("linear", step.out_features, width, has_bias=step.bias)
            files += [f"{path}/{file}" for file in checkpoint.files]
            width = step.out_features
    return layers, files, width


def _max_tokens(folder: Path, declaration: Declaration, positions: int, padding: int | None) -> int:
    """Newer releases of sentence-transformers keep the limit with the tokenizer."""
    path = folder / "tokenizer_config.json"
    stated = declaration.max_tokens or (read_json(path).get("model_max_length") if is_there(path) else None)
    usable = positions if padding is None else positions - padding - 1
    return int(stated) if isinstance(stated, int | float) and 1 <= stated < usable else usable


class _Finder:
    def __init__(self, checkpoint: Checkpoint, prefix: str) -> None:
        self._file, self._prefix = checkpoint.files[0], prefix
        # The first BERT files call a norm's tensors gamma and beta.
        self._left = {
            name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias"): tensor
            for name, tensor in checkpoint.tensors.items()
        }

    def tensor(self, name: str, *shape: int) -> StoredTensor:
        if (stored := self._left.pop(self._prefix + name, None)) is None:
            raise ModelError(f"The tensor {self._prefix}{name} is missing from {self._file}. {COPY_AGAIN}")
        if stored.dtype not in DTYPES:
            raise quantised(f"{stored.name} is {stored.dtype}")
        if stored.shape != shape:
            raise ModelError(
                f"{stored.name} in {stored.path} has the shape {list(stored.shape)}, but the model's settings need "
                f"{list(shape)}. Use the {CONFIG_FILE} that was published with these weights."
            )
        return stored

    def affine(self, name: str, *shape: int, has_bias: bool = True) -> Affine:
        weight = self.tensor(f"{name}.weight", *shape)
        return Affine(weight, self.tensor(f"{name}.bias", shape[0]) if has_bias else None)

    def refuse_rest(self, within: str) -> None:
        if unused := [name for name in self._left if name.startswith(self._prefix + within)]:
            raise ModelError(
                f"The weights have {unused[0]}, which the model that {CONFIG_FILE} describes would ignore. "
                f"Use the {CONFIG_FILE} that was published with them."
            )
