"""What a token costs in each layer of a GGUF model, and in its head."""

import math
from collections.abc import Mapping

import llama_cpp

from baton_contract.worker_pb2 import Work
from baton_worker.fast.files import Tensor, layer_of
from baton_worker.fast.model import Model
from baton_worker.fast.slicing import EMBEDDING, HEAD, sliding_layers

OF_EXPERTS = "_exps.weight"


def of_layers(outline: Model) -> list[Work]:
    header, prefix = outline.header, outline.header.architecture
    heads = llama_cpp.llama_model_n_head(outline.handle)
    widths = (
        header.count(f"{prefix}.attention.{part}_length", outline.width // (heads or 1)) for part in ("key", "value")
    )
    attention_values = heads * sum(widths)
    used = header.numbers.get(f"{prefix}.expert_used_count")
    layers: list[dict[str, Tensor]] = [{} for _ in range(outline.layer_count)]
    for name, tensor in header.tensors.items():
        if (layer := layer_of(name)) is not None and layer < len(layers):
            layers[layer][name] = tensor
    works = [_work(tensors, 0 if used is None else int(used.max())) for tensors in layers]
    # llama.cpp does not say which layers slide, and Gemma 3's rule is the only one known here.
    slides = sliding_layers(header) if prefix == "gemma3" else [False] * len(works)
    for work, is_sliding in zip(works, slides, strict=False):
        work.attention_heads, work.attention_values = heads, attention_values
        work.window_tokens = llama_cpp.llama_model_n_swa(outline.handle) if is_sliding else 0
    return works


def of_head(outline: Model) -> Work:
    tensors = outline.header.tensors
    return _work({HEAD: tensors.get(HEAD) or tensors[EMBEDDING]}, 0)


def _work(tensors: Mapping[str, Tensor], experts: int) -> Work:
    products: dict[tuple[int, bool], Work.Product] = {}
    for name, tensor in tensors.items():
        if math.prod(tensor.shape[1:]) > 1:
            kind, of_experts = key = tensor.kind, name.endswith(OF_EXPERTS)
            used, held = (experts, tensor.shape[-1]) if of_experts else (1, 1)
            product = products.setdefault(key, Work.Product(kind=kind, of_experts=of_experts))
            product.values += math.prod(tensor.shape) * used // held
            product.size_bytes += tensor.size_bytes * used // held
    has_experts = any(product.of_experts for product in products.values())
    return Work(products=[products[key] for key in sorted(products)], experts=experts * has_experts)
