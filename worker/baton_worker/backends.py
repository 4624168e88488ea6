"""Which backend takes a model. Each is imported only when chosen, so that a GGUF never costs an import of torch."""

import importlib.util
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from baton_contract.worker_pb2 import FORMAT_GGUF, Inspection, LoadRequest
from baton_worker import tuning
from baton_worker.adapters import inspection as adapters
from baton_worker.adapters.reading import adapter_folder
from baton_worker.embedding.embedder import Embedder
from baton_worker.engine.backend import Loaded, ModelError, OutOfMemory, Progress
from baton_worker.engine.stage import Stage
from baton_worker.training.learner import Learner

# torch, CUDA and the C library say it in words, under several types of exception.
_NO_MEMORY = re.compile("can(not|'t) allocate memory|out of memory", re.IGNORECASE)


def inspect(path: Path, base: Path | None = None) -> Inspection:
    """An adapter is also checked against the model in the folder `base`, if that is given."""
    alternative = ""
    try:
        if folder := adapter_folder(path):
            return Inspection(manifest=adapters.inspect(folder, base))
        if _is_gguf(path):
            _require_fast_backend()
            from baton_worker.fast import inspection as fast

            return Inspection(manifest=fast.inspect(path))
        tuning.import_heavy("baton_worker.reference.inspection")
        from baton_worker.reference import inspection as reference

        if ggufs := _files(path, ".gguf"):
            alternative = f" The folder also holds {ggufs[0].name}: to use that, give the path of the file."
        return Inspection(manifest=reference.inspect(path))
    except (ModelError, OSError) as error:
        return Inspection(refusal=f"{error}{alternative}")


def load(request: LoadRequest, progress: Progress) -> Loaded | Embedder | Learner:
    with _naming_a_lack_of_memory():
        return _load(request, progress)


def adapt(stage: Stage, paths: Mapping[str, str]) -> None:
    with _naming_a_lack_of_memory():
        stage.adapt(paths)


@contextmanager
def _naming_a_lack_of_memory() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = error.__cause__ or error  # a backend may have taken it for a fault of the model
        if not (isinstance(cause, MemoryError) or _NO_MEMORY.search(str(cause))):
            raise
        raise OutOfMemory(
            f"Memory ran out ({str(cause).rstrip('.') or 'an allocation failed'}). "
            "Free some, or lower --context or --parallel. To train, lower --rank or use shorter examples."
        ) from error


def _load(request: LoadRequest, progress: Progress) -> Loaded | Embedder | Learner:
    trains = request.HasField("training")
    if request.format == FORMAT_GGUF:
        if trains:
            raise ModelError("A GGUF cannot be trained. Train the model's safetensors, and convert the result.")
        _require_fast_backend()
        from baton_worker.fast import loading as fast

        return fast.load(request, progress)
    tuning.import_heavy("baton_worker.reference.loading")
    from baton_worker.reference import loading as reference
    from baton_worker.reference.embedding import loading as embedding
    from baton_worker.reference.embedding.outline import is_embedding_model

    if is_embedding_model(Path(request.path)):
        if trains:
            raise ModelError("An embedding model cannot be trained. Choose a model that writes text.")
        return embedding.load(request, progress)
    if trains:
        from baton_worker.training import loading as training

        return training.load(request, progress)
    return reference.load(request, progress)


def _require_fast_backend() -> None:
    if importlib.util.find_spec("llama_cpp") is None:
        raise ModelError(
            "A GGUF needs llama.cpp, which this installation lacks. "
            "In Baton's source, run `pip install '.[fast]'` or `make env`."
        )


def _is_gguf(path: Path) -> bool:
    if path.is_dir():
        return bool(_files(path, ".gguf")) and not _files(path, ".safetensors")
    with path.open("rb") as file:
        return path.suffix.lower() == ".gguf" or file.read(4) == b"GGUF"


def _files(folder: Path, suffix: str) -> list[Path]:
    # macOS leaves a hidden "._" twin beside each file that it copies.
    return sorted(folder.glob(f"[!.]*{suffix}", case_sensitive=False))
