"""Gate: both backends hold CUDA code for the card architectures named. It needs no card, and runs nothing on one."""

import argparse
import ctypes
import itertools
import json
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import llama_cpp
import torch

from baton_worker.fast import library


class _Feature(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("value", ctypes.c_char_p))


def torch_architectures() -> list[int]:
    # torch.cuda.get_arch_list() is empty on a host with no card.
    flags = torch._C._cuda_getArchFlags() if torch.backends.cuda.is_built() else ""  # type: ignore[no-untyped-call]
    return sorted(map(int, re.findall(r"sm_(\d+)", flags or "")))


def llama_architectures() -> list[int]:
    """Asked of the backend that a worker would load, in the way that a worker loads it."""
    if not library.has_cuda():
        return []
    find = llama_cpp.llama_cpp._lib["ggml_backend_reg_get_proc_address"]
    find.restype, find.argtypes = ctypes.c_void_p, (ctypes.c_void_p, ctypes.c_char_p)
    cuda = library.native.ggml_backend_reg_by_name(b"CUDA")
    list_features = ctypes.CFUNCTYPE(ctypes.POINTER(_Feature), ctypes.c_void_p)(
        find(cuda, b"ggml_backend_get_features")
    )
    features = {each.name: each.value for each in itertools.takewhile(lambda each: each.name, list_features(cuda))}
    return sorted(int(number) // 10 for number in features[b"ARCHS"].split(b","))


def shortfalls(backend: str, held: Sequence[int], wanted: Sequence[int]) -> Iterator[str]:
    if not held:
        yield f"{backend} has no CUDA backend that loads"
    # A card runs code for its own major version, and for any minor version up to its own.
    elif lacking := [card for card in wanted if not any(card // 10 * 10 <= each <= card for each in held)]:
        yield f"{backend} has code for {list(held)}, and none for {lacking}"


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("driver", help="NVIDIA's stub of libcuda.so.1, without which llama.cpp's backend cannot load")
    parser.add_argument("report", type=Path)
    parser.add_argument("architectures", type=int, nargs="+")
    arguments = parser.parse_args()
    ctypes.CDLL(arguments.driver)
    held = {"torch": torch_architectures(), "llama.cpp": llama_architectures()}
    if problems := [line for name in held for line in shortfalls(name, held[name], arguments.architectures)]:
        sys.exit("\n".join(problems))
    arguments.report.write_text(json.dumps({"cuda": torch.version.cuda, "architectures": held}))
    print(f"CUDA {torch.version.cuda}, for {held}")


if __name__ == "__main__":
    main()
