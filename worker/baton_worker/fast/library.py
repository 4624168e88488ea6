"""Starts llama.cpp in this process, and reaches the parts of it that the Python binding leaves out."""

import functools
import os
import re
import sys
from collections import deque
from ctypes import CFUNCTYPE, POINTER, Structure, c_bool, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p
from pathlib import Path
from typing import Any

import llama_cpp

from baton_worker.engine.backend import ModelError


class HeaderOptions(Structure):
    _fields_ = (("no_alloc", c_bool), ("context", c_void_p))


class MemoryNode(Structure):
    """An entry of the std::map that llama_get_memory_breakdown returns, as libstdc++ lays it out."""


MemoryNode._fields_ = (
    ("colour", c_int),
    ("parent", c_void_p),
    ("left", POINTER(MemoryNode)),
    ("right", POINTER(MemoryNode)),
    ("buffer_type", c_void_p),
    ("weights_bytes", c_size_t),
    ("cache_bytes", c_size_t),
    ("compute_bytes", c_size_t),
)


class MemoryMap(Structure):
    _fields_ = (
        ("comparator", c_void_p),
        ("colour", c_int),
        ("root", POINTER(MemoryNode)),
        ("first", c_void_p),
        ("last", c_void_p),
        ("count", c_size_t),
    )


class TypeTraits(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("block_size", c_int64),
        ("interleave", c_int64),
        ("block_bytes", c_size_t),
        ("is_quantised", c_bool),
        ("to_float", CFUNCTYPE(None, c_void_p, c_void_p, c_int64)),
    )


_AbortHandler = CFUNCTYPE(None, c_char_p)

# The result's type, then the arguments'.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "ggml_backend_dev_description": (c_char_p, c_void_p),
    "ggml_backend_load_all_from_path": (None, c_char_p),
    "ggml_backend_reg_by_name": (c_void_p, c_char_p),
    "ggml_backend_reg_dev_count": (c_size_t, c_void_p),
    "ggml_backend_reg_dev_get": (c_void_p, c_void_p, c_size_t),
    "ggml_backend_tensor_get": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "ggml_blck_size": (c_int64, c_int),
    "ggml_get_name": (c_char_p, c_void_p),
    "ggml_get_type_traits": (POINTER(TypeTraits), c_int),
    "ggml_graph_n_nodes": (c_int, c_void_p),
    "ggml_graph_node": (c_void_p, c_void_p, c_int),
    "ggml_nbytes": (c_size_t, c_void_p),
    "ggml_row_size": (c_size_t, c_int, c_int64),
    "ggml_set_abort_callback": (c_void_p, _AbortHandler),
    "ggml_validate_row_data": (c_bool, c_int, c_void_p, c_size_t),
    "gguf_free": (None, c_void_p),
    "gguf_get_arr_data": (c_void_p, c_void_p, c_int64),
    "gguf_get_arr_n": (c_size_t, c_void_p, c_int64),
    "gguf_get_arr_type": (c_int, c_void_p, c_int64),
    "gguf_get_data_offset": (c_size_t, c_void_p),
    "gguf_get_key": (c_char_p, c_void_p, c_int64),
    "gguf_get_kv_type": (c_int, c_void_p, c_int64),
    "gguf_get_n_kv": (c_int64, c_void_p),
    "gguf_get_n_tensors": (c_int64, c_void_p),
    "gguf_get_tensor_name": (c_char_p, c_void_p, c_int64),
    "gguf_get_tensor_ne": (POINTER(c_int64), c_void_p, c_int64),
    "gguf_get_tensor_offset": (c_size_t, c_void_p, c_int64),
    "gguf_get_tensor_size": (c_size_t, c_void_p, c_int64),
    "gguf_get_tensor_type": (c_int, c_void_p, c_int64),
    "gguf_get_val_data": (c_void_p, c_void_p, c_int64),
    "gguf_get_val_str": (c_char_p, c_void_p, c_int64),
    "gguf_init_from_file": (c_void_p, c_char_p, HeaderOptions),
    "llama_get_memory_breakdown": (MemoryMap, c_void_p),
    "llama_graph_reserve": (c_void_p, c_void_p, c_uint32, c_uint32, c_uint32),
}
# From llama-ext.h, which has C++ linkage.
_SYMBOLS = {
    "llama_get_memory_breakdown": "_Z26llama_get_memory_breakdownPK13llama_context",
    "llama_graph_reserve": "_Z19llama_graph_reserveP13llama_contextjjj",
}

_WARNING, _ERROR = 3, 4
# Warnings about what Baton asks for on purpose, and about repairs that llama.cpp makes to most vocabularies.
_ROUTINE = re.compile(
    r"full-size SWA cache|training context overflow|dummy tokens|control-looking token|does not match expectation"
)
_VARIANT = re.compile(r"loaded CPU backend from .*libggml-cpu-([^/]+)\.so")


class _Native:
    """C functions by name.

    They are looked up through libllama's handle, because a wheel holds several copies of libggml, each with its own
    list of backends, and only the one that libllama links to counts.
    """

    def __getattr__(self, name: str) -> Any:
        function = llama_cpp.llama_cpp._lib[_SYMBOLS.get(name, name)]
        function.restype, *function.argtypes = _SIGNATURES[name]
        setattr(self, name, function)
        return function


class _Log:
    """What llama.cpp says. Its calls fail with only a null or a number, and the reason comes here."""

    def __init__(self) -> None:
        self.variant = "native"
        self._subject = "a model"
        self._errors: deque[str] = deque(maxlen=4)

    def begin(self, path: Path) -> None:
        """What follows is about this file."""
        self._subject = str(path)
        self._errors.clear()

    def reasons(self) -> str:
        """The errors since `begin`, without the names of the C++ functions that met them."""
        return "; ".join(re.sub(r"^\w+: ", "", line) for line in self._errors) or "it gave no reason"

    def write(self, level: int, text: bytes, _: object) -> None:
        line = text.decode(errors="replace").strip()
        if level == _ERROR:
            self._errors.append(line)
        if level in (_WARNING, _ERROR) and not _ROUTINE.search(line):
            print(f"llama.cpp: {line}", file=sys.stderr)
        elif loaded := _VARIANT.search(line):
            self.variant = loaded[1]

    def last_words(self, text: bytes) -> None:
        print(f"llama.cpp gave up on {self._subject}: {text.decode(errors='replace')}", file=sys.stderr, flush=True)


native = _Native()
log = _Log()
_on_log = llama_cpp.llama_log_callback(log.write)
_on_abort = _AbortHandler(log.last_words)


@functools.cache
def start() -> None:
    """Load the best CPU variant that this machine can run, and CUDA if the build has it."""
    llama_cpp.llama_log_set(_on_log, c_void_p())
    native.ggml_set_abort_callback(_on_abort)
    # An ordinary build has its backends linked in. A portable one has them as plug-ins, in one of these.
    package = Path(llama_cpp.__file__).parent
    for folder in (package / "lib", package.parent / "bin"):
        if not native.ggml_backend_reg_by_name(b"CPU"):
            native.ggml_backend_load_all_from_path(os.fsencode(folder))
    if not native.ggml_backend_reg_by_name(b"CPU"):
        raise ModelError(f"The llama.cpp in {package} has no CPU variant that loads here. Install Baton again.")
    llama_cpp.llama_backend_init()


def has_cuda() -> bool:
    """Whether the build can use a card, even if this process sees none."""
    start()
    return bool(native.ggml_backend_reg_by_name(b"CUDA"))


def visible_cards() -> list[int]:
    """llama.cpp's handle for each card, in the order of CUDA_VISIBLE_DEVICES."""
    if not has_cuda():
        return []
    cuda = native.ggml_backend_reg_by_name(b"CUDA")
    return [native.ggml_backend_reg_dev_get(cuda, index) for index in range(native.ggml_backend_reg_dev_count(cuda))]
