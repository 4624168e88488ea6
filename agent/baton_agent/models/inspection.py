"""Has a short-lived job in the runtime read a model, since an agent never parses one itself."""

import contextlib
from pathlib import Path, PurePosixPath

from google.protobuf.message import DecodeError

from baton_agent.errors import BatonError
from baton_agent.models.catalogue import count_layers
from baton_agent.node.folder import StateFolder
from baton_agent.node.jobs import Job, run_job
from baton_contract.worker_pb2 import FORMAT_SAFETENSORS, Inspection, Manifest

# A job reads headers and the tokenizer, never weights, so neither limit grows with the model.
TIME_LIMIT_S = 300.0
MEMORY_LIMIT_BYTES = 4_000_000_000
# Where there is a tokenizer.json no worker reads this, but `baton convert` needs its scores.
_SCORES = "tokenizer.model"


class ModelRefused(BatonError):
    """The model itself cannot be served, so trying again will not help."""


def inspect_model(state: StateFolder, path: Path, base: Path | None = None) -> Manifest:
    """An adapter is refused unless it fits the model in the folder `base`."""
    job = Job(
        ["inspect", *(str(each.absolute()) for each in (path, base) if each)],
        f"inspects {path}",
        MEMORY_LIMIT_BYTES,
        TIME_LIMIT_S,
        remedy="If the model's files are damaged, fetch them again.",
    )
    inspection = Inspection()
    with contextlib.suppress(DecodeError):
        inspection = Inspection.FromString(run_job(state, job))
    if inspection.refusal:
        raise ModelRefused(inspection.refusal)
    names = [PurePosixPath(name) for name in inspection.manifest.files]
    if not names or not count_layers(inspection.manifest):
        raise job.failure("gave no manifest")
    if outside := [name for name in names if name.is_absolute() or ".." in name.parts]:
        raise ModelRefused(f"{path} refers to {outside[0]}, which is outside its folder. Keep all its files together.")
    manifest, folder = inspection.manifest, path if path.is_dir() else path.parent
    has_tokenizer = manifest.format == FORMAT_SAFETENSORS and not manifest.HasField("adapter")
    if has_tokenizer and _SCORES not in manifest.files and (folder / _SCORES).is_file():
        manifest.files.append(_SCORES)
        # Copies have it too, or they could never make a whole model again.
        manifest.common_part.extents.add(file=_SCORES, end=(folder / _SCORES).stat().st_size)
    return manifest
