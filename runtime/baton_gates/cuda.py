"""Gate: both backends hold CUDA code for the card architectures named. It needs no card, and runs nothing on one."""

import argparse
import ctypes
import json
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import llama_cpp
import torch

from baton_worker.cards import llama_targets
from baton_worker.fast import library


def torch_targets() -> list[str]:
    # torch.cuda.get_arch_list() is empty on a host with no card.
    return str(torch._C._cuda_getArchFlags()).split() if torch.version.cuda else []


def llama_cpp_targets() -> list[str]:
    """Asked of the backend that a worker would load, in the way that a worker loads it."""
    library.start()
    return llama_targets(llama_cpp.llama_print_system_info().decode())


def machine_code(targets: Sequence[str]) -> list[int]:
    return sorted(map(int, re.findall(r"sm_(\d+)", " ".join(targets))))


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
    held = {"torch": machine_code(torch_targets()), "llama.cpp": machine_code(llama_cpp_targets())}
    if problems := [line for name in held for line in shortfalls(name, held[name], arguments.architectures)]:
        sys.exit("\n".join(problems))
    arguments.report.write_text(json.dumps({"cuda": torch.version.cuda, "architectures": held}))
    print(f"CUDA {torch.version.cuda}, for {held}")


if __name__ == "__main__":
    main()
