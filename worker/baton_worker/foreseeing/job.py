"""The `foresee` job."""

import dataclasses
import json
import tempfile
from pathlib import Path

from baton_contract.foreseeing import Foresight
from baton_contract.jobs import Progress
from baton_contract.worker_pb2 import FORMAT_GGUF
from baton_worker import backends
from baton_worker.adapters.reading import adapter_folder
from baton_worker.conversion.job import add_converter
from baton_worker.engine.backend import ModelError


def run(arguments: list[str], request: bytes, progress: Progress) -> bytes:
    path, name, file_type = arguments
    if file_type:
        add_converter()
    with tempfile.TemporaryDirectory() as workspace:
        return json.dumps(dataclasses.asdict(foresee(Path(path), name, file_type, Path(workspace)))).encode()


def foresee(path: Path, name: str, file_type: str, workspace: Path) -> Foresight:
    """`path` is a config, or a model that could be imported. With no `file_type`, it is not converted."""
    if adapter_folder(path):
        raise ModelError(f"{name} is an adapter, which runs beside its base. Import it, and then plan it by name.")
    found = backends.inspect(path)
    if found.refusal:
        config = path / "config.json" if path.is_dir() else path
        if config.suffix.lower() != ".json" or not config.is_file():
            raise ModelError(found.refusal)
        # This imports torch, which a GGUF is spared.
        from baton_worker.foreseeing import hollow

        (folder := workspace / "model").mkdir()
        manifest, size_bytes, has_tokenizer, notes = hollow.inspect(config, folder)
    else:
        folder, manifest, has_tokenizer, notes = path if path.is_dir() else path.parent, found.manifest, True, []
        size_bytes = sum((folder / file).stat().st_size for file in manifest.files)
    if not file_type:
        return Foresight(manifest.SerializeToString().hex(), size_bytes, 0, 0, notes)
    if manifest.format == FORMAT_GGUF:
        raise ModelError(f"{name} is already a GGUF, and only safetensors are converted. Leave out --quantize.")
    from baton_worker.fast import inspection as fast
    from baton_worker.foreseeing import converted

    target = workspace / "converted.gguf"
    try:
        step_bytes, more = converted.write(name, folder, manifest.files, file_type, target, has_tokenizer=has_tokenizer)
        gguf = fast.inspect(target).SerializeToString()
    except ModelError as error:
        raise ModelError(str(error).replace(str(target), f"the GGUF of {name}")) from error
    return Foresight(gguf.hex(), size_bytes, target.stat().st_size, step_bytes, notes + more)
