"""Quantises a 16-bit GGUF with llama.cpp's own library."""

import ctypes
import math
import os
import re
from collections.abc import Callable
from pathlib import Path

import llama_cpp

from baton_worker.conversion.converter import INSTEAD, refuse_if_full
from baton_worker.engine.backend import ModelError
from baton_worker.fast.library import log, start

# It works through a tensor in slabs of this size. Its own default is 8 GB.
_BUFFER_BYTES = 256 << 20
# It tells of its progress, and of sizes, only in its log.
_TENSOR_DONE = re.compile(rb"size = +([\d.]+) MiB")
_TOTAL = re.compile(rb"(model|quant) size += +([\d.]+) MiB")
_MIB = 1 << 20


def predict_bytes(source: Path, file_type: str) -> int:
    """Reads no weights."""
    totals: dict[bytes, float] = {}
    run(source, None, file_type, lambda line: totals.update((kind, float(size)) for kind, size in _TOTAL.findall(line)))
    return source.stat().st_size - math.floor((totals[b"model"] - totals[b"quant"] - 0.01) * _MIB)


def quantise(source: Path, target: Path, file_type: str, progress: Callable[[int, int], None]) -> None:
    done_bytes, total_bytes = 0, source.stat().st_size

    def follow(line: bytes) -> None:
        nonlocal done_bytes
        if tensor := _TENSOR_DONE.match(line):
            done_bytes = min(total_bytes, done_bytes + round(float(tensor[1]) * _MIB))
            progress(done_bytes, total_bytes)

    run(source, target, file_type, follow)


def run(source: Path, target: Path | None, file_type: str, follow: Callable[[bytes], None]) -> None:
    start()
    log.begin(source)
    parameters = llama_cpp.llama_model_quantize_default_params()
    parameters.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{file_type.upper()}")
    parameters.nthread = len(os.sched_getaffinity(0))
    parameters.max_buf_size = _BUFFER_BYTES
    parameters.dry_run = target is None
    _followers[:] = [follow]
    llama_cpp.llama_log_set(_on_log, ctypes.c_void_p())
    failed = llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(target or ""), ctypes.byref(parameters))
    _followers.clear()
    if failed:
        refuse_if_full(source.parent)
        raise ModelError(f"llama.cpp cannot quantise it to {file_type} ({log.reasons()}). Try q8_0. {INSTEAD}")


def _write_log(level: int, text: bytes, _: object) -> None:
    log.write(level, text, None)
    for follow in _followers:
        follow(text)


# llama.cpp keeps the address of its callback, so that must last as long as the process.
_followers: list[Callable[[bytes], None]] = []
_on_log = llama_cpp.llama_log_callback(_write_log)
