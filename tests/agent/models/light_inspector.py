"""Follows the contract's `inspect` in a tenth of the runtime's time. It takes files by their endings."""

import json
import sys
from pathlib import Path

from baton_contract.worker_pb2 import Adapter, Footprint, Inspection, Manifest

if __name__ == "__main__":
    path, *base = map(Path, sys.argv[4:])
    folder, endings = (path, (".json", ".safetensors", ".jinja")) if path.is_dir() else (path.parent, (".gguf",))
    found = [*folder.iterdir(), *folder.glob("[0-9]_*/*")]
    files = sorted(str(file.relative_to(folder)) for file in found if file.suffix in endings)
    if "config.json" in files and "unheard-of" in (folder / "config.json").read_text():
        inspection = Inspection(refusal=f"{path} has an unknown architecture.")
    elif "adapter_config.json" in files:
        adapter = Adapter(base_hint=json.loads((folder / "adapter_config.json").read_text())["base"], layer_bytes=[1])
        inspection = Inspection(manifest=Manifest(files=files, adapter=adapter))
        if base and "narrow" in (base[0] / "config.json").read_text():
            inspection = Inspection(refusal="It does not fit.")
    else:
        inspection = Inspection(manifest=Manifest(architecture="light", files=files, cpu=Footprint(layer_bytes=[1])))
    sys.stdout.buffer.write(inspection.SerializeToString())
