"""llama.cpp's model and context, opened with the same settings for an estimate as for serving."""

import ctypes
import os
import weakref
from collections.abc import Callable

import llama_cpp

from baton_contract.worker_pb2 import KEPT_SEQUENCES, MAX_STEP_TOKENS, LoadRequest
from baton_worker.engine.backend import ModelError, Progress
from baton_worker.fast.ends import Tap
from baton_worker.fast.files import Header
from baton_worker.fast.library import log, visible_cards
from baton_worker.fast.offload import Offload
from baton_worker.fast.pages import use_huge_pages
from baton_worker.fast.virtual import VirtualFile

# llama.cpp rounds a pool up to a multiple of this.
POOL_GRAIN_TOKENS = 256
# In a pool for more than one sequence, llama.cpp swaps their sparse attention for dense, which gives other answers.
_LONE_ARCHITECTURES = ("minimax-m3",)


def padded_pool(cache_tokens: int) -> int:
    return cache_tokens + -cache_tokens % POOL_GRAIN_TOKENS


class Model:
    """Weights and vocabulary, which last as long as anything refers to this."""

    def __init__(
        self, header: Header, parameters: llama_cpp.llama_model_params, file: VirtualFile | None = None
    ) -> None:
        """`file` is loaded in place of the model's own."""
        self.header = header
        self.path = header.paths[0]
        log.begin(self.path)
        if file:
            with file.opened() as stream:
                handle = llama_cpp.llama_model_load_from_file_ptr(ctypes.c_void_p(stream), parameters)
        else:
            paths = (ctypes.c_char_p * len(header.paths))(*map(os.fsencode, header.paths))
            handle = llama_cpp.llama_model_load_from_splits(paths, len(paths), parameters)
        if not handle:
            raise _failure(f"llama.cpp cannot load {self.path}")
        self.handle = handle
        _release_with(self, lambda: llama_cpp.llama_model_free(handle))
        vocabulary = llama_cpp.llama_model_get_vocab(handle)
        assert vocabulary
        self.vocabulary = vocabulary
        self.token_count = llama_cpp.llama_vocab_n_tokens(vocabulary)
        self.layer_count = llama_cpp.llama_model_n_layer(handle)
        self.width = llama_cpp.llama_model_n_embd(handle)
        is_lone = header.architecture in _LONE_ARCHITECTURES
        has_state = llama_cpp.llama_model_is_recurrent(handle) or llama_cpp.llama_model_is_hybrid(handle)
        self.keeps_history = not (has_state or is_lone)
        self.needs_twins = self.keeps_history and llama_cpp.llama_model_n_swa(handle) > 0  # see Cache
        slots: int = 1 if is_lone else llama_cpp.llama_max_parallel_sequences()
        self.max_sequences = slots // (2 if self.needs_twins else 1)
        self.kept_sequences = KEPT_SEQUENCES if self.keeps_history else 0
        self.max_parallel = self.max_sequences - (self.kept_sequences if self.needs_twins else 0)


class Context:
    """One cache pool that all sequences share, and the scratch memory of a step."""

    def __init__(
        self,
        model: Model,
        *,
        cache_tokens: int,
        sequences: int = 1,
        threads: int = 1,
        step_tokens: int = MAX_STEP_TOKENS,
        outputs: int = MAX_STEP_TOKENS,
        embeds: bool = False,
        quantised_cache: bool = False,
        tap: Tap | None = None,
    ) -> None:
        parameters = llama_cpp.llama_context_default_params()
        parameters.n_ctx = padded_pool(cache_tokens)
        parameters.n_batch = parameters.n_ubatch = step_tokens
        parameters.embeddings = embeds
        parameters.n_seq_max = sequences
        parameters.n_outputs_max = outputs
        parameters.n_threads = parameters.n_threads_batch = threads
        # A token takes any free cell of a unified pool, so the pool cannot fragment. With swa_full, sliding-window
        # layers have as many cells as the rest, and the scheduler's one count holds for all.
        parameters.kv_unified = parameters.swa_full = True
        if quantised_cache:
            # llama.cpp then insists on flash attention, and rotates heads of a multiple of 64 before it rounds them.
            # Each token is rounded alone, and a fork shares cells, so nothing is ever rounded twice.
            parameters.type_k = parameters.type_v = llama_cpp.GGML_TYPE_Q8_0
        if tap:
            parameters.cb_eval = tap.callback
        log.begin(model.path)
        handle = llama_cpp.llama_init_from_model(model.handle, parameters)
        if not handle:
            raise _failure(f"llama.cpp cannot set up a cache of {cache_tokens:,} tokens for {model.path}")
        self.model = model
        self.tap = tap
        self.handle = handle
        _release_with(self, lambda _kept_until_then=model: llama_cpp.llama_free(handle))  # type: ignore[misc]


def outline_model(header: Header) -> Model:
    """The model with every tensor checked for presence and shape, and none read. Its contexts allocate nothing."""
    parameters = _parameters(Offload())
    parameters.no_alloc = True
    return Model(header, parameters)


def load_vocabulary(header: Header) -> Model:
    parameters = _parameters(Offload())
    parameters.vocab_only = True
    return Model(header, parameters)


def load_model(
    header: Header, file: VirtualFile | None, offload: Offload, request: LoadRequest, progress: Progress
) -> Model:
    def advance(fraction: float, _: object) -> bool:
        if not fraction and not offload.cards:
            # Every buffer has been allocated, and none filled.
            use_huge_pages(progress)
        progress.loaded_fraction = fraction
        progress.tick()
        return True

    parameters = _parameters(offload)
    parameters.progress_callback = llama_cpp.llama_progress_callback(advance)
    parameters.check_tensors = True

    # LongRoPE has one set of factors for short contexts and one for long. llama.cpp chooses by the size of the pool,
    # so more parallel requests would change the answer. Moving its threshold makes a request's context decide.
    key = f"{header.architecture}.rope.scaling.original_context_length"
    if "rope_factors_long.weight" in header.tensors and request.context_tokens <= header.count(key):
        overrides = (llama_cpp.llama_model_kv_override * 2)()  # an empty key ends the list
        overrides[0].tag = llama_cpp.LLAMA_KV_OVERRIDE_TYPE_INT
        overrides[0].key = key.encode()
        overrides[0].value.val_i64 = padded_pool(request.cache_tokens)  # type: ignore[union-attr]
        parameters.kv_overrides = overrides
    return Model(header, parameters, file)


def _parameters(offload: Offload) -> llama_cpp.llama_model_params:
    parameters: llama_cpp.llama_model_params = llama_cpp.llama_model_default_params()
    # Read, not mapped: llama.cpp repacks most quantised weights for the CPU, and a mapping would hold them a second
    # time. It would also fault the whole file in with no sign of progress.
    parameters.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE
    parameters.lazy_mode = llama_cpp.LLAMA_LAZY_MODE_OFF
    # The list ends with a null. Without a list, llama.cpp would use every card that it can see.
    devices = (ctypes.c_void_p * (len(offload.cards) + 1))(*(visible_cards()[card] for card in offload.cards))
    parameters.devices = ctypes.cast(devices, ctypes.c_void_p)  # type: ignore[assignment]
    parameters.n_gpu_layers = sum(offload.shares)
    parameters.tensor_split = (ctypes.c_float * llama_cpp.llama_max_devices())(*offload.shares)
    return parameters


def _failure(what: str) -> Exception:
    reasons = log.reasons()
    # Memory may be free by the next try, so a lack of it is not the model's fault.
    if "allocate" in reasons:
        return MemoryError(f"{what}: {reasons}")
    return ModelError(f"{what}: {reasons}. Download or convert the model again, or use its safetensors version.")


def _release_with(owner: object, release: Callable[[], None]) -> None:
    # Not at exit, when another thread may still be computing.
    weakref.finalize(owner, release).atexit = False
