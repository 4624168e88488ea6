"""The `cards` job: what a backend was built for, and whether its CUDA starts here. It takes no memory on a card."""

import importlib.util
import json
import re
import runpy
import warnings
from dataclasses import asdict
from pathlib import Path

from baton_contract.cards import CudaSupport
from baton_contract.jobs import Progress
from baton_contract.worker_pb2 import FORMAT_GGUF


def run(arguments: list[str], request: bytes, progress: Progress) -> bytes:
    support = _llama_cpp() if int(*arguments) == FORMAT_GGUF else _torch()
    return json.dumps(asdict(support)).encode()


def _folder(library: str) -> Path | None:
    specification = importlib.util.find_spec(library)
    return Path(specification.origin).parent if specification and specification.origin else None


def _torch() -> CudaSupport:
    # Importing torch takes seconds, which a build for CPUs is spared.
    folder = _folder("torch")
    if not folder or not (version := runpy.run_path(str(folder / "version.py"))["cuda"]):
        return CudaSupport(is_built_in=False)
    import torch

    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        failure = None if torch.cuda.is_available() else str(said[-1].message if said else "it finds no card")
    targets = torch.cuda.get_arch_list()
    return CudaSupport(True, _version_number(version), targets, failure and " ".join(failure.split())[:200])


def _llama_cpp() -> CudaSupport:
    if not (folder := _folder("llama_cpp")):
        return CudaSupport(is_built_in=False)
    import llama_cpp

    from baton_worker.fast.library import has_cuda, log, visible_cards

    if not has_cuda():
        # A portable build passes over a plug-in that it cannot load.
        if any(any(place.glob("libggml-cuda.*")) for place in (folder / "lib", folder.parent / "bin")):
            return CudaSupport(True, start_failure="its CUDA plug-in does not load, as when libcuda.so.1 is missing")
        return CudaSupport(is_built_in=False)
    runtime = re.search(r"/libcudart\.so\.(\d+\.\d+)", Path("/proc/self/maps").read_text(errors="replace"))
    targets = llama_targets(llama_cpp.llama_print_system_info().decode())
    version = _version_number(runtime[1]) if runtime else None
    return CudaSupport(True, version, targets, None if visible_cards() else log.reasons())


def llama_targets(system_info: str) -> list[str]:
    """llama.cpp lists architectures, and not the form that it has of each. Its builds keep PTX for the lowest."""
    listed = re.search(r"CUDA : ARCHS = ([\d, ]+)", system_info)
    numbers = sorted(int(number) // 10 for number in re.findall(r"\d+", listed[1])) if listed else []
    return [f"sm_{number}" for number in numbers] + [f"compute_{number}" for number in numbers[:1]]


def _version_number(version: str) -> int:
    major, minor, *_ = version.split(".")
    return 1000 * int(major) + 10 * int(minor)
