import os
import random
import subprocess
import sys
import threading
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants

from baton_agent.models.store import Store
from baton_agent.node import runtime
from tests.agent.models.mock_hub import CLUTTER, MODEL, MockHub

MB = 10**6
SMALL_DISK_BYTES = 8 * MB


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
    disk = tmp_path / "disk"
    disk.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", f"size={SMALL_DISK_BYTES}", "tmpfs", disk]
    if refusal := subprocess.run(mount, capture_output=True, text=True, check=False).stderr:
        pytest.skip(f"a small disk cannot be mounted here: {refusal}")
    yield Store(disk / "models")
    subprocess.run(["umount", disk], check=True)


def fill_up(disk):
    """Writes until the disk refuses, since free space that is measured first can be taken by another thread."""
    with (disk / "filler").open("ab", buffering=0) as file, pytest.raises(OSError, match="No space left"):
        for _ in range(SMALL_DISK_BYTES // MB + 2):
            file.write(bytes(MB))


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "Tiny"
    folder.mkdir()
    (folder / "config.json").write_text("{}")
    (folder / "model.safetensors").write_bytes(random.Random(0).randbytes(3 * MB))
    (folder / "README.md").write_text("Not part of the model.")
    return folder


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with MockHub(MODEL | dict.fromkeys(CLUTTER, b"clutter")) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        # The library reads its environment once, on import.
        settings = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("HF_TOKEN", "anybody")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("baton_agent.models.hub.RETRY_PAUSES_S", (0, 0))
        huggingface_hub.close_session()
        yield server
        server.shutdown()
        huggingface_hub.close_session()


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def bytes_held(store):
    return sum(map(len, contents(store.folder).values()))


def flip(path, offset):
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1]), offset)
