"""Real models for tests, from the Hugging Face cache."""

import functools
from pathlib import Path

from huggingface_hub import snapshot_download

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
GRANITE_MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"


@functools.cache
def download(repository):
    wanted = ["*.json", "*.safetensors", "*.txt", "*.jinja"]
    return Path(snapshot_download(repository, allow_patterns=wanted, ignore_patterns=["*/*"]))


@functools.cache
def download_embedder(repository):
    wanted = ["*.json", "model.safetensors", "vocab.txt"]
    return Path(snapshot_download(repository, allow_patterns=wanted, ignore_patterns=["onnx/*", "openvino/*"]))
