"""Has a short-lived job in the runtime read a model, so that no model file can hang, exhaust or crash an agent."""

import contextlib
import os
import subprocess
import time
from pathlib import Path, PurePosixPath

import psutil
from google.protobuf.message import DecodeError

from baton_agent.errors import BatonError
from baton_agent.node import exits, runtime
from baton_agent.node.folder import StateFolder
from baton_agent.sizes import format_bytes
from baton_contract.worker_pb2 import Inspection, Manifest

# A job reads headers and the tokenizer, never weights, so neither limit grows with the model.
TIME_LIMIT_S = 300.0
MEMORY_LIMIT_BYTES = 4_000_000_000
_POLL_S = 0.05
_LAST_LINES = 6


class ModelRefused(BatonError):
    """The model itself cannot be served, so trying again will not help."""


def inspect_model(
    state: StateFolder, path: Path, time_limit_s: float = TIME_LIMIT_S, memory_limit_bytes: int = MEMORY_LIMIT_BYTES
) -> Manifest:
    kills = exits.memory_kills()
    with subprocess.Popen(
        runtime.command("inspect", "--parent", str(os.getpid()), str(path)),
        env=runtime.environment(state),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as job:
        try:
            output, log = _watch(job, path, time_limit_s, memory_limit_bytes)
        finally:
            job.kill()
    if job.returncode:
        ending = exits.describe(job.returncode, out_of_memory=exits.memory_kills() > kills)
        lines = log.decode(errors="replace").strip().splitlines()[-_LAST_LINES:]
        raise _failure(path, ending, "".join(f"\n  {line[:500]}" for line in lines))
    inspection = Inspection()
    with contextlib.suppress(DecodeError):
        inspection = Inspection.FromString(output)
    if inspection.refusal:
        raise ModelRefused(inspection.refusal)
    names = [PurePosixPath(name) for name in inspection.manifest.files]
    if not names or not inspection.manifest.cpu.layer_bytes:
        raise _failure(path, "gave no manifest")
    if outside := [name for name in names if name.is_absolute() or ".." in name.parts]:
        raise ModelRefused(f"{path} refers to {outside[0]}, which is outside its folder. Keep all its files together.")
    return inspection.manifest


def _watch(
    job: subprocess.Popen[bytes], path: Path, time_limit_s: float, memory_limit_bytes: int
) -> tuple[bytes, bytes]:
    deadline = time.monotonic() + time_limit_s
    process = psutil.Process(job.pid)
    while time.monotonic() < deadline:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return job.communicate(timeout=_POLL_S)
        # Mapped files do not count. An rlimit would count them, and so refuse every large model.
        with contextlib.suppress(psutil.NoSuchProcess):
            memory = process.memory_info()
            if memory.rss - memory.shared > memory_limit_bytes:
                raise _failure(path, f"was stopped at its limit of {format_bytes(memory_limit_bytes)} of memory")
    raise _failure(path, f"was stopped at its limit of {time_limit_s:g} seconds")


def _failure(path: Path, ending: str, last_lines: str = "") -> BatonError:
    return BatonError(
        f"The job that inspects {path} {ending}. If the model's files are damaged, fetch them again."
        + (f" Its last lines were:{last_lines}" if last_lines else "")
    )
