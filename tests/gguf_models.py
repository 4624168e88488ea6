"""Real models as GGUF files, converted once and kept in the user's cache."""

import ctypes
import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import llama_cpp
from platformdirs import user_cache_path

from baton_worker.fast.library import start
from tests.models import SMOL, download

CONVERTER = Path(sys.prefix) / "share/baton/llama.cpp/convert_hf_to_gguf.py"


@functools.cache
def convert(repository, quantisation):
    """The model as one file, alone in its folder. `quantisation` is llama.cpp's name: "f16", "q8_0", "q4_k_m"."""
    source = download(repository)  # named after the model's commit
    name = f"{repository.split('/')[-1]}-{quantisation}"
    target = user_cache_path("baton-tests") / f"{name}-{source.name[:12]}-{llama_cpp.__version__}" / f"{name}.gguf"
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent.parent) as scratch:
            made = Path(scratch) / target.name
            if quantisation in ("f16", "bf16"):
                subprocess.run(
                    [sys.executable, CONVERTER, source, "--outtype", quantisation, "--outfile", made], check=True
                )
            else:
                quantise(convert(repository, "f16"), made, quantisation)
            made.replace(target)
    return target


def quantise(source, target, quantisation):
    start()
    parameters = llama_cpp.llama_model_quantize_default_params()
    parameters.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{quantisation.upper()}")
    assert llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.byref(parameters)) == 0


def smol_gguf():
    return convert(SMOL, "q8_0")
