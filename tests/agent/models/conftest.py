import random
import subprocess
import sys
from pathlib import Path

import pytest

from baton_agent.models.store import Store
from baton_agent.node import runtime

MB = 10**6


def light_command(*arguments):
    return [sys.executable, str(Path(__file__).with_name("light_inspector.py")), *arguments]


@pytest.fixture
def inspected(monkeypatch):
    """Swaps in an inspector that needs no torch, and lists the paths that it was given."""
    paths = []

    def command(*arguments):
        paths.append(Path(arguments[-1]))
        return light_command(*arguments)

    monkeypatch.setattr(runtime, "command", command)
    return paths


@pytest.fixture
def store(tmp_path):
    (tmp_path / "state").mkdir(exist_ok=True)
    return Store(tmp_path / "state/models")


@pytest.fixture
def small_store(tmp_path):
    """A store on a disk of 8 MB."""
    disk = tmp_path / "disk"
    disk.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", f"size={8 * MB}", "tmpfs", disk]
    if refusal := subprocess.run(mount, capture_output=True, text=True, check=False).stderr:
        pytest.skip(f"a small disk cannot be mounted here: {refusal}")
    yield Store(disk / "models")
    subprocess.run(["umount", disk], check=True)


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "Tiny"
    folder.mkdir()
    (folder / "config.json").write_text("{}")
    (folder / "model.safetensors").write_bytes(random.Random(0).randbytes(3 * MB))
    (folder / "README.md").write_text("Not part of the model.")
    return folder


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def bytes_held(store):
    return sum(map(len, contents(store.folder).values()))
