"""Which backend takes a model. Each is imported only when chosen, so that a GGUF never costs an import of torch."""

from pathlib import Path

from baton_contract.worker_pb2 import FORMAT_GGUF, Inspection, LoadRequest
from baton_worker.engine.backend import Loaded, ModelError, Progress


def inspect(path: Path) -> Inspection:
    alternative = ""
    try:
        if _is_gguf(path):
            from baton_worker.fast import inspection as fast

            return Inspection(manifest=fast.inspect(path))
        from baton_worker.reference import inspection as reference

        if ggufs := _files(path, ".gguf"):
            alternative = f" The folder also holds {ggufs[0].name}: to use that, give the path of the file."
        return Inspection(manifest=reference.inspect(path))
    except (ModelError, OSError) as error:
        return Inspection(refusal=f"{error}{alternative}")


def load(request: LoadRequest, progress: Progress) -> Loaded:
    if request.format == FORMAT_GGUF:
        from baton_worker.fast import loading as fast

        return fast.load(request, progress)
    from baton_worker.reference import loading as reference

    return reference.load(request, progress)


def _is_gguf(path: Path) -> bool:
    if path.is_dir():
        return bool(_files(path, ".gguf")) and not _files(path, ".safetensors")
    with path.open("rb") as file:
        return path.suffix.lower() == ".gguf" or file.read(4) == b"GGUF"


def _files(folder: Path, suffix: str) -> list[Path]:
    # macOS leaves a hidden "._" twin beside each file that it copies.
    return sorted(folder.glob(f"[!.]*{suffix}", case_sensitive=False))
