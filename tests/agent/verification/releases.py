"""A small release folder with its manifest."""

import hashlib
import json

FILES = {"agent/baton": b"#!/bin/sh\n", "runtime/bin/python3.12": b"ELF", "runtime/lib/é é.py": b"x = 1\n"}
EXECUTABLE = {"agent/baton", "runtime/bin/python3.12"}
LINKS = {"runtime/bin/python": "python3.12", "runtime/lib64": "lib"}


def write_release(folder):
    listed = {}
    for name, content in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
        (folder / name).chmod(0o755 if name in EXECUTABLE else 0o644)
        sha256 = hashlib.sha256(content).hexdigest()
        listed[name] = {"sha256": sha256, "bytes": len(content), "executable": name in EXECUTABLE}
    for name, target in LINKS.items():
        (folder / name).symlink_to(target)
        listed[name] = {"link": target}
    (folder / "manifest.json").write_text(json.dumps({"format": 1, "files": listed}))
    (folder / "package.json").write_text("{}")
    return folder
