"""Makes a stored GGUF model from a stored safetensors one, or from an adapter and its base."""

import dataclasses
import json
import shutil
from collections.abc import Sequence
from pathlib import Path

from baton_agent.errors import BatonError
from baton_agent.models import names
from baton_agent.models.exporting import base_to_merge, merge
from baton_agent.models.files import SPARE_DISK_BYTES, Progress, quietly, require_space, too_little_space, writing_to
from baton_agent.models.importing import Arrival
from baton_agent.models.store import Store, StoredModel
from baton_agent.node.folder import StateFolder
from baton_agent.node.jobs import Job, run_job
from baton_contract.conversion import TYPES, Order, Outcome
from baton_contract.worker_pb2 import FORMAT_GGUF

_ALIASES = {"fp32": "f32", "fp16": "f16", "q8": "q8_0", "q5_k": "q5_k_m", "q4_k": "q4_k_m", "q3_k": "q3_k_m"}
_NEED_IMPORTANCE = ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq2_m", "iq3_xxs", "iq3_xs", "q2_k_s")
# The job reports once for each tensor, and one core may have to quantise the largest.
_STALL_S, _SLOWEST_BYTES_PER_S = 600.0, 1_000_000
# A tensor that the converter reshapes is held several times over, in float32.
_MEMORY_BYTES, _COPIES = 4_000_000_000, 8


def file_type(text: str) -> str:
    """llama.cpp's name, in lower case, for a type as an operator types it."""
    typed = text.strip().lower().replace("-", "_")
    if (typed := _ALIASES.get(typed, typed)) in TYPES:
        return typed
    if typed in _NEED_IMPORTANCE:
        raise BatonError(
            f"{typed} needs an importance matrix, which is measured by running the model over sample text. Without "
            "one its answers are garbage, and Baton makes none. Use q3_k_m or q2_k, or pull a published GGUF."
        )
    raise BatonError(f"{text!r} is not a type that Baton converts to. Use one of: {', '.join(TYPES)}.")


def convert_model(
    store: Store, source_name: str, quantisation: str, name: str | None = None, progress: Progress = quietly
) -> tuple[StoredModel, Sequence[str]]:
    """Blocks until the GGUF is in the store. With it come notes of how it differs from its source."""
    wanted = file_type(quantisation)
    name = None if name is None else names.checked(name)
    source = store.get(source_name, progress)
    if source.manifest.format == FORMAT_GGUF:
        raise BatonError(
            f"{source.name} is already a GGUF. Quantising twice adds the errors up, so convert the model's "
            "safetensors, or pull the quantisation that you want."
        )
    default_name = f"{source.name[: names.LONGEST_NAME - len(wanted) - 1]}-{wanted}"
    content = f"{source.content} on {source.base.content}" if source.base else source.content
    name, origin, notes = name or default_name, f"converted {content} {wanted}", []
    with store.changing(name, progress) as staging:
        arrival = Arrival(store, store.find(name) or name, staging, progress)
        if (held := arrival.held()) and held.source != origin:
            raise arrival.conflict(f"it is not this host's conversion of {source.name} to {wanted}")
        if not arrival.already_has(origin):
            target = arrival.workspace / f"{default_name}.gguf"
            notes = _run(arrival, _merged(arrival, source) if source.base else source, wanted, target)
            arrival.take(target, origin=origin)
    return store.get(name, progress), notes


def _merged(arrival: Arrival, adapter: StoredModel) -> StoredModel:
    """A whole model in the workspace, under the adapter's name."""
    store, folder = arrival.store, arrival.workspace / "merged"
    base = base_to_merge(store, adapter, arrival.progress)
    with writing_to(store.folder):
        folder.mkdir(parents=True)
    require_space(store.folder, base.size_bytes)
    merge(store, adapter, base, folder, arrival.progress)
    return dataclasses.replace(base, name=adapter.name, path=folder)


def _run(arrival: Arrival, source: StoredModel, wanted: str, target: Path) -> list[str]:
    folder = arrival.store.folder
    with writing_to(folder):
        arrival.workspace.mkdir(parents=True, exist_ok=True)
    free_bytes = shutil.disk_usage(folder).free
    order = Order(
        name=source.name,
        source=str(source.path.absolute()),
        files=list(source.manifest.files),
        type=wanted,
        workspace=str(arrival.workspace.absolute()),
        target=str(target.absolute()),
        free_bytes=free_bytes - SPARE_DISK_BYTES,
    )
    weights = source.manifest.cpu
    largest_bytes = max(weights.embedding_bytes, weights.head_bytes, *weights.layer_bytes)
    job = Job(
        ["convert"],
        f"converts {source.name}",
        memory_limit_bytes=_MEMORY_BYTES + _COPIES * largest_bytes,
        stall_limit_s=_STALL_S + largest_bytes / _SLOWEST_BYTES_PER_S,
        request=json.dumps(dataclasses.asdict(order)).encode(),
        remedy="Nothing was stored.",
    )
    outcome = Outcome(**json.loads(run_job(StateFolder(folder.parent), job, arrival.progress)))
    if outcome.needed_bytes > order.free_bytes:
        raise too_little_space(folder, outcome.needed_bytes, free_bytes)
    return outcome.notes
