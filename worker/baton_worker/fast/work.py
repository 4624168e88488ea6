"""What a token costs in each layer of a GGUF model, and in its head."""

import math
from collections import Counter
from collections.abc import Mapping

import llama_cpp

from baton_contract.worker_pb2 import Work
from baton_worker.fast.files import Tensor, layer_of
from baton_worker.fast.model import Model
from baton_worker.fast.slicing import EMBEDDING, HEAD

_OF_EXPERTS = "_exps.weight"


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
    return [_work(tensors, 0 if used is None else int(used.max()), attention_values) for tensors in layers]


def of_head(outline: Model) -> Work:
    tensors = outline.header.tensors
    return _work({HEAD: tensors.get(HEAD) or tensors[EMBEDDING]}, 0, 0)


def _work(tensors: Mapping[str, Tensor], experts: int, attention_values: int) -> Work:
    values, sizes = Counter[int](), Counter[int]()
    for name, tensor in tensors.items():
        if math.prod(tensor.shape[1:]) > 1:
            used, held = (experts, tensor.shape[-1]) if name.endswith(_OF_EXPERTS) else (1, 1)
            values[tensor.kind] += math.prod(tensor.shape) * used // held
            sizes[tensor.kind] += tensor.size_bytes * used // held
    return Work(
        products=[Work.Product(kind=kind, values=values[kind], size_bytes=sizes[kind]) for kind in sorted(values)],
        attention_values=attention_values,
        experts=experts if any(name.endswith(_OF_EXPERTS) for name in tensors) else 0,
    )
