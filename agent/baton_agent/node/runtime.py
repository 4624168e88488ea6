"""How a worker or a job is started: its command line and its environment."""

import functools
import os
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from baton_agent.node.folder import PRIVATE, StateFolder
from baton_agent.release import release_folder


def command(*arguments: str) -> list[str]:
    """The worker program with these arguments, such as "serve", "--parent", PID."""
    # A release comes with its bytecode, and nothing may be added to it.
    python = [str(folder / "runtime/bin/python"), "-B"] if (folder := release_folder()) else [sys.executable]
    return [*python, "-I", "-u", "-m", "baton_worker", *arguments]


@functools.cache
def has_cuda_torch() -> bool:
    """Told from its files, since to import it takes seconds."""
    release = release_folder()
    folders = release.glob("runtime/lib/python*/site-packages") if release else [Path(sysconfig.get_path("platlib"))]
    return any((folder / "torch/lib/libtorch_cuda.so").exists() for folder in folders)


def environment(state: StateFolder, cards: Sequence[str] = ()) -> dict[str, str]:
    """All that a child may know of its host. `cards` are the UUIDs of those that it was sized against.

    Nothing is inherited unless it is named here, which keeps out tokens, proxies and the host's own Python.
    """
    state.scratch.mkdir(PRIVATE, exist_ok=True)
    variables = {
        "PATH": os.defpath,
        "LC_ALL": "C.UTF-8",
        "HOME": str(state.scratch),
        "TMPDIR": str(state.scratch),
        "NUMBA_CACHE_DIR": str(state.kernels),
        "HF_HUB_OFFLINE": "1",
        "TRANSFORMERS_OFFLINE": "1",
        "CUDA_VISIBLE_DEVICES": ",".join(cards),
    }
    # The operator's library path may be what leads to the GPU driver. PyInstaller sets it aside for the bundle's.
    if libraries := os.environ.get("LD_LIBRARY_PATH_ORIG" if release_folder() else "LD_LIBRARY_PATH"):
        variables["LD_LIBRARY_PATH"] = libraries
    return variables
