"""llama.cpp by itself, on the CPU: the whole model, mapped from disk, with every token in one batch."""

import ctypes
import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np

from baton_contract.comparison import Arithmetic, Question, Scores
from baton_contract.jobs import Progress
from baton_worker.comparison.logprobs import summarise
from baton_worker.engine.backend import ModelError
from baton_worker.fast.files import Header, read_model
from baton_worker.fast.library import log, native

_LAYER_OUTPUT = re.compile(rb"l_out-(\d+)")
# Quantised types take at most 8.5 bits for a number.
_LEAST_UNQUANTISED_BITS = 15
_F16, _Q8_0, _BF16 = 1, 8, 30  # of ggml_type


def score(folder: Path, question: Question, progress: Progress) -> Scores:
    header = read_model(folder)
    model = _map_model(header, progress)
    bits = 8 * llama_cpp.llama_model_size(model) / llama_cpp.llama_model_n_params(model)
    is_quantised = bits < _LEAST_UNQUANTISED_BITS
    cache_type = _Q8_0 if question.quantised_cache else _F16
    logprobs = _compute(model, header, question, cache_type, partial(progress, "Computing with llama.cpp"))
    # Products quantise their inputs, which turns any small change, such as another cache type, into all of that noise.
    again = partial(progress, "Measuring this model's rounding")
    otherwise = _compute(model, header, question, _BF16, again) if is_quantised or question.quantised_cache else None
    return Scores(
        oracle=f"unsliced llama.cpp {log.variant}" + (" with a q8_0 cache" if question.quantised_cache else ""),
        arithmetic=Arithmetic.QUANTISED if is_quantised else Arithmetic.HALF,
        has_experts=bool(header.count(f"{header.architecture}.expert_count")),
        window_tokens=llama_cpp.llama_model_n_swa(model) or None,
        logprobs=logprobs,
        rounded_otherwise=otherwise,
    )


def _compute(
    model: Any, header: Header, question: Question, cache_type: int, progress: Callable[[int, int], None]
) -> list[list[list[float]]]:
    layer_count, token_count = llama_cpp.llama_model_n_layer(model), sum(map(len, question.prompts + question.answers))

    def watch(tensor: int, asking: bool, _: object) -> bool:
        """llama.cpp asks whether a tensor is of interest, and calls again when it has computed one that is."""
        layer = _LAYER_OUTPUT.fullmatch(native.ggml_get_name(tensor))
        if layer and not asking:
            progress(int(layer[1]) + 1, layer_count)
        return bool(layer) or not asking

    parameters = llama_cpp.llama_context_default_params()
    parameters.n_ctx = _pool_tokens(header, question.context_tokens, token_count)
    parameters.n_batch = parameters.n_ubatch = token_count
    parameters.n_seq_max = len(question.prompts)
    parameters.n_outputs_max = sum(map(len, question.answers))
    parameters.n_threads = parameters.n_threads_batch = question.threads
    parameters.kv_unified = True
    parameters.type_k = parameters.type_v = cache_type
    parameters.cb_eval = llama_cpp.ggml_backend_sched_eval_callback(watch)
    context = llama_cpp.llama_init_from_model(model, parameters)
    batch, outputs = _batch(question, token_count)
    if not context or llama_cpp.llama_decode(context, batch):
        raise ModelError(
            f"llama.cpp cannot compute {token_count:,} tokens at once: {log.reasons()}. Lower --prompt-tokens."
        )

    vocabulary = llama_cpp.llama_model_get_vocab(model)
    assert vocabulary
    shape = (llama_cpp.llama_vocab_n_tokens(vocabulary),)
    logprobs = []
    for answer, indices in zip(question.answers, outputs, strict=True):
        logits = (np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(context, index), shape) for index in indices)
        logprobs.append(summarise(logits, answer, question.top_count))
    llama_cpp.llama_free(context)
    return logprobs


def _map_model(header: Header, progress: Progress) -> Any:
    progress("Mapping the model", 0, 0)
    parameters = llama_cpp.llama_model_default_params()
    parameters.load_mode = llama_cpp.LLAMA_LOAD_MODE_MMAP
    parameters.use_extra_bufts = False  # repacking would copy the weights into memory
    parameters.n_gpu_layers = 0
    paths = (ctypes.c_char_p * len(header.paths))(*map(os.fsencode, header.paths))
    if model := llama_cpp.llama_model_load_from_splits(paths, len(paths), parameters):
        return model
    raise ModelError(f"llama.cpp cannot map {header.paths[0]}: {log.reasons()}.")


def _pool_tokens(header: Header, context_tokens: int, token_count: int) -> int:
    """LongRoPE takes its long factors if the pool is above a threshold. The deployment's context decided that."""
    if "rope_factors_long.weight" not in header.tensors:
        return token_count
    threshold = header.count(f"{header.architecture}.rope.scaling.original_context_length")
    if context_tokens > threshold:
        return max(token_count, threshold + 1)
    if token_count > threshold:
        raise ModelError(f"This model changes its rotary factors beyond {threshold:,} tokens. Lower --prompt-tokens.")
    return token_count


def _batch(question: Question, token_count: int) -> tuple[llama_cpp.llama_batch, list[range]]:
    """The batch, and for each answer the places in it whose logits predict its tokens."""
    batch, outputs = llama_cpp.llama_batch_init(token_count, 0, 1), []
    for sequence, (prompt, answer) in enumerate(zip(question.prompts, question.answers, strict=True)):
        for position, token in enumerate(prompt + answer[:-1]):
            index = batch.n_tokens
            batch.token[index], batch.pos[index], batch.logits[index] = token, position, position >= len(prompt) - 1
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, sequence
            batch.n_tokens += 1
        outputs.append(range(batch.n_tokens - len(answer), batch.n_tokens))
    return batch, outputs
