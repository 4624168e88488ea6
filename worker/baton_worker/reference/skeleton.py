"""A model's modules without their weights, each empty place matched to the stored tensor that fills it."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING

from baton_worker.engine.backend import ModelError
from baton_worker.reference.architectures import Positions
from baton_worker.reference.checkpoint import Checkpoint, StoredTensor
from baton_worker.reference.files import COPY_AGAIN
from baton_worker.reference.modules import replace_modules, stays_as_stored
from baton_worker.reference.paging import ATTENTION
from baton_worker.reference.settings import CONFIG_FILE, Settings, invalid_config, quantised
from baton_worker.reference.weights import DTYPES
from baton_worker.reference.wrappers import STORED_BODY, stored_names, wrapped_name

# Masks and rotary tables that older versions of transformers saved, and that are now computed.
_OBSOLETE = re.compile(r"\.rotary_emb\.|\.(attn|attention)\.(masked_)?bias$")


@dataclass(frozen=True, slots=True)
class Place:
    module: nn.Module
    attribute: str
    stored: StoredTensor
    as_stored: bool  # otherwise it is widened to float32 on load

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.stored.dtype] if self.as_stored else torch.float32

    @property
    def size_bytes(self) -> int:
        return math.prod(self.stored.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Skeleton:
    settings: Settings
    embedding: nn.Embedding
    learned_positions: nn.Embedding | None
    rotary: nn.Module | None  # has no weights, so it is ready to use
    layers: list[nn.Module]
    final_norm: nn.Module
    head: nn.Module
    embedding_places: list[Place]
    layer_places: list[list[Place]]
    head_places: list[Place]
    module_names: dict[nn.Module, str]  # as transformers and peft know them: "model.layers.0.mlp.up_proj"


def build_skeleton(settings: Settings, checkpoint: Checkpoint) -> Skeleton:
    """Reads no weights, and fails unless the checkpoint has every tensor of the whole model."""
    architecture = settings.architecture
    learned = architecture.positions is Positions.LEARNED
    try:
        model = _empty_model(settings, separate_experts=any(".experts.0." in name for name in checkpoint.tensors))
        body = model.base_model
        rotary = None if learned else type(body.rotary_emb)(settings.config)
    except Exception as error:
        raise invalid_config(error) from error
    embedding, final_norm = getattr(body, architecture.embedding), getattr(body, architecture.final_norm)
    layers = list(getattr(body, architecture.layers))
    matcher = _Matcher(model, settings, checkpoint)
    skeleton = Skeleton(
        settings,
        embedding=embedding,
        learned_positions=body.wpe if learned else None,
        rotary=rotary,
        layers=layers,
        final_norm=final_norm,
        head=model.lm_head,
        embedding_places=[*matcher.places(embedding), *(matcher.places(body.wpe) if learned else ())],
        layer_places=[list(matcher.places(layer)) for layer in layers],
        head_places=[*matcher.places(final_norm), *matcher.places(model.lm_head)],
        module_names=matcher.module_names,
    )
    _refuse_unused(skeleton, checkpoint)
    return skeleton


def published_shapes(settings: Settings) -> dict[str, tuple[int, ...]]:
    """The tensors that a checkpoint of this config has, as its architecture is published."""
    stacks_experts = any(own.startswith("experts.") for own, _ in settings.architecture.published_names)
    try:
        model = _empty_model(settings, separate_experts=not stacks_experts)
    except Exception as error:
        raise invalid_config(error) from error
    matcher = _Matcher(model, settings, Checkpoint((), {}))
    return {
        matcher.spellings(name)[0]: shape
        for module, _, name, shape in matcher.wanted(model)
        if not (module is model.lm_head and name.endswith(".weight") and settings.config.tie_word_embeddings)
    }


def _empty_model(settings: Settings, *, separate_experts: bool) -> Any:
    config = settings.config
    # A config can name an implementation to fetch from the hub, so both are always overwritten.
    config._attn_implementation, config._experts_implementation = ATTENTION, "eager"
    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    with torch.device("meta"):
        model = model_class(config)
    replace_modules(model, separate_experts=separate_experts)
    return model.eval()


class _Matcher:
    def __init__(self, model: Any, settings: Settings, checkpoint: Checkpoint) -> None:
        self._is_wrapped = settings.wrapper is not None
        rename = wrapped_name if self._is_wrapped else str
        self.module_names = {module: rename(name) for name, module in model.named_modules()}
        self._tensors = checkpoint.tensors
        self._published_names = settings.architecture.published_names
        self._prefix = f"{model.base_model_prefix}."
        # As in transformers, either of a tied pair stands in for the other, and a file that has both is not tied.
        pair = (rename(f"{self._prefix}{settings.architecture.embedding}.weight"), "lm_head.weight")
        self._twins = dict([pair, pair[::-1]]) if settings.config.tie_word_embeddings else {}

    def wanted(self, root: nn.Module) -> Iterator[tuple[nn.Module, str, str, tuple[int, ...]]]:
        """Each tensor's module, attribute, whole name and shape."""
        for module in root.modules():
            held = chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False))
            for attribute, empty in held:
                if attribute not in module._non_persistent_buffers_set:
                    yield module, attribute, f"{self.module_names[module]}.{attribute}", tuple(empty.shape)

    def places(self, root: nn.Module) -> Iterator[Place]:
        for module, attribute, name, shape in self.wanted(root):
            _check(stored := self._find(name), shape)
            yield Place(module, attribute, stored, stays_as_stored(module, attribute))

    def _find(self, name: str) -> StoredTensor:
        spellings = self.spellings(name) + (self.spellings(self._twins[name]) if name in self._twins else [])
        for spelling in spellings:
            if spelling in self._tensors:
                return self._tensors[spelling]
        raise ModelError(f"The weights have no tensor {spellings[0]}, which {CONFIG_FILE} calls for. {COPY_AGAIN}")

    def spellings(self, name: str) -> list[str]:
        """The published name first. A checkpoint saved from the body alone, as GPT-2's was, lacks the prefix."""
        if self._is_wrapped:
            return stored_names(name)
        name = published = re.sub(r"\.experts\.(\w+_proj)\.(\d+)$", r".experts.\2.\1.weight", name)
        for own, theirs in self._published_names:
            published = published.replace(own, theirs)
        return [published, name, published.removeprefix(self._prefix)]


def _check(stored: StoredTensor, shape: tuple[int, ...]) -> None:
    if stored.dtype == "F64":
        raise ModelError(f"The tensor {stored.name} is float64. Save the model as bfloat16, float16 or float32.")
    if stored.dtype not in DTYPES:
        raise quantised(f"the tensor {stored.name} holds {stored.dtype}")
    if stored.shape != shape or not stored.size_bytes:
        raise ModelError(
            f"The tensor {stored.name} in {stored.path.name} has the shape {list(stored.shape)}, but {CONFIG_FILE} "
            f"calls for {list(shape)}. Use the config that was published with these weights."
        )


def _refuse_unused(skeleton: Skeleton, checkpoint: Checkpoint) -> None:
    """A bias or a scale that the layers would ignore means a fluent wrong answer. Whole extra layers are harmless."""
    used = {place.stored.name for places in skeleton.layer_places for place in places}
    in_layer = re.compile(rf"({STORED_BODY}|\w+\.)?{skeleton.settings.architecture.layers}\.(\d{{1,9}})\.")
    for name in checkpoint.tensors:
        match = in_layer.match(name)
        if match and int(match[2]) < len(skeleton.layers) and name not in used and not _OBSOLETE.search(name):
            raise ModelError(
                f"The weights have a tensor {name!r} that the model in {CONFIG_FILE} would ignore, so its answers "
                "would be wrong. Use the config that was published with these weights, or a GGUF of the model."
            )
