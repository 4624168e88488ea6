"""Describes a model that is not in the store, or not in that form, so that it can be planned before it is fetched."""

import json
import shutil
from pathlib import Path

from baton_agent.errors import BatonError
from baton_agent.mesh.roster import Record
from baton_agent.models.files import SPARE_DISK_BYTES, too_little_space
from baton_agent.models.inspection import MEMORY_LIMIT_BYTES, TIME_LIMIT_S
from baton_agent.models.record import without_parts
from baton_agent.node.folder import StateFolder
from baton_agent.node.inventory import Model
from baton_agent.node.jobs import Job, run_job
from baton_agent.node.runtime import has_cuda_torch
from baton_agent.sizes import format_bytes
from baton_contract.foreseeing import Foresight
from baton_contract.worker_pb2 import Manifest

# No files have this digest, so no node holds a copy.
_NO_DIGEST = "0" * 64


class Unstored(Record):
    model: Model
    # Of this host's store: what it has of the model already, the most that it would gain, and its room.
    held_bytes: int
    peak_bytes: int
    free_bytes: int
    notes: tuple[str, ...]

    def shortage(self, state: StateFolder) -> BatonError | None:
        lacks = self.peak_bytes + SPARE_DISK_BYTES > self.free_bytes
        return too_little_space(state.models, self.peak_bytes, self.free_bytes) if lacks else None


def free_bytes(state: StateFolder) -> int:
    return shutil.disk_usage(state.models if state.models.exists() else state.root).free


def foresee(state: StateFolder, path: Path, name: str, file_type: str | None, *, is_stored: bool = False) -> Unstored:
    """`path` is a config, or a model's files. `file_type` is what it would be converted to."""
    job = Job(
        ["foresee", str(path.absolute()), name, file_type or ""], f"reads {path}", MEMORY_LIMIT_BYTES, TIME_LIMIT_S
    )
    found = Foresight(**json.loads(run_job(state, job)))
    model = Model(
        name=f"{name}-{file_type}" if file_type else name,
        digest=_NO_DIGEST,
        content=_NO_DIGEST,
        created=0,
        size_bytes=found.converted_bytes or found.source_bytes,
        serialised_manifest=without_parts(Manifest.FromString(bytes.fromhex(found.manifest))),
        counts_cuda_torch=has_cuda_torch(),
    )
    return Unstored(
        model=model,
        held_bytes=found.source_bytes * is_stored,
        peak_bytes=found.source_bytes * (not is_stored) + found.step_bytes + found.converted_bytes,
        free_bytes=free_bytes(state),
        notes=(*found.notes, *_conversion(name, found)),
    )


def _conversion(name: str, found: Foresight) -> list[str]:
    if not found.converted_bytes:
        return []
    step = f", and {format_bytes(found.step_bytes)} more while it is converted" if found.step_bytes else ""
    source = f"{format_bytes(found.source_bytes)} of {name}{',' if step else ' and'}"
    return [
        f"The store would hold {source} {format_bytes(found.converted_bytes)} of "
        f"its GGUF{step}. A published GGUF, pulled as it is, takes only its own size."
    ]
