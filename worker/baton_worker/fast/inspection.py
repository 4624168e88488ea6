"""Describes a GGUF model, or says why it cannot be served, without reading its weights."""

from pathlib import Path

import llama_cpp

from baton_contract.worker_pb2 import FORMAT_GGUF, Manifest
from baton_worker.engine.backend import ModelError
from baton_worker.fast import embedding, work
from baton_worker.fast.files import Header, read_model
from baton_worker.fast.footprint import cpu_footprint, cuda_footprint, with_quantised_cache
from baton_worker.fast.model import POOL_GRAIN_TOKENS, Context, Model, outline_model
from baton_worker.fast.parts import common_part, own_part
from baton_worker.fast.slicing import why_not_sliceable

_UNPOOLED = "an encoder with no pooling_type, which would say how its tokens become one vector"
# To llama.cpp's interface, these look like any model that writes text.
_OTHER_PURPOSES = {
    "llama-embed": _UNPOOLED,
    "vllm-decision2": "a classifier",
    **dict.fromkeys(("moshi", "pockettts", "qwen3tts", "zonos3"), "a speech model"),
}


def inspect(path: Path) -> Manifest:
    header = read_model(path)
    if header.accessory:
        raise ModelError(f"{header.paths[0]} is {header.accessory}, not a model. Give the model's own GGUF file.")
    outline = outline_model(header)
    if embedding.embeds(header) and not llama_cpp.llama_model_has_encoder(outline.handle):
        _check_tokenizer(header, outline)
        return embedding.inspect(outline)
    if purpose := _other_purpose(outline):
        raise ModelError(
            f"{outline.path} is {purpose} (architecture {header.architecture}). "
            "Baton serves only models that write text one token after another, and embedding models with a pooling."
        )
    _check_tokenizer(header, outline)
    cpu = cpu_footprint(outline)
    manifest = Manifest(
        format=FORMAT_GGUF,
        architecture=header.architecture,
        files=[part.name for part in header.paths],
        max_context_tokens=llama_cpp.llama_model_n_ctx_train(outline.handle),
        has_chat_template=header.chat_template is not None,
        why_not_sliceable=why_not_sliceable(header),
        cpu=cpu,
        cuda=cuda_footprint(outline, cpu),
        max_parallel=outline.max_parallel,
        layer_work=work.of_layers(outline),
        head_work=work.of_head(outline),
        quantised_cache=with_quantised_cache(outline, cpu),
    )
    if not manifest.why_not_sliceable:
        manifest.common_part.CopyFrom(common_part(header))
        manifest.layer_parts.extend(own_part(header, range(layer, layer + 1)) for layer in range(outline.layer_count))
    return manifest


def _other_purpose(outline: Model) -> str | None:
    """What the model is, if it does not predict the next token of a text."""
    if purpose := _OTHER_PURPOSES.get(outline.header.architecture):
        return purpose
    if llama_cpp.llama_model_is_diffusion(outline.handle):
        return "a diffusion model"
    if llama_cpp.llama_model_has_encoder(outline.handle):
        return "a model with an encoder"
    context = Context(outline, cache_tokens=POOL_GRAIN_TOKENS)
    if llama_cpp.llama_pooling_type(context.handle) != llama_cpp.LLAMA_POOLING_TYPE_NONE:
        return "a reranking model"
    if not llama_cpp.llama_get_memory(context.handle) or not llama_cpp.llama_get_causal_attn(context.handle):
        return _UNPOOLED
    return None


def _check_tokenizer(header: Header, outline: Model) -> None:
    if llama_cpp.llama_vocab_type(outline.vocabulary) == llama_cpp.LLAMA_VOCAB_TYPE_NONE:
        raise ModelError(f"{outline.path} has no tokenizer. Convert the model again, with its tokenizer files.")
    # llama.cpp would only warn, and then split digits and punctuation unlike the text that the model was trained on.
    if header.texts.get("tokenizer.ggml.model") == "gpt2" and not header.texts.get("tokenizer.ggml.pre"):
        raise ModelError(
            f"{outline.path} does not name its pre-tokenizer (tokenizer.ggml.pre), so its answers would be degraded. "
            "An old converter made it: download a newer file, or convert the model again."
        )
