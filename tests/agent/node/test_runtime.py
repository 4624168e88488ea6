import sys

import pytest

from baton_agent.node import runtime
from baton_agent.node.folder import StateFolder


@pytest.fixture
def frozen(monkeypatch, tmp_path):
    """As PyInstaller leaves a process that was started through the installed link."""
    (tmp_path / "baton").symlink_to(tmp_path / "package/agent/baton")
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "baton"))
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{tmp_path}/package/agent/_internal")
    monkeypatch.delenv("LD_LIBRARY_PATH_ORIG", raising=False)


def test_a_frozen_agent_runs_workers_from_the_runtime_beside_it(frozen, tmp_path):
    assert runtime.command("serve")[0] == str(tmp_path / "package/runtime/bin/python")


def test_a_child_gets_the_operators_library_path_and_never_the_bundles(frozen, monkeypatch, tmp_path):
    assert "LD_LIBRARY_PATH" not in runtime.environment(StateFolder(tmp_path))
    monkeypatch.setenv("LD_LIBRARY_PATH_ORIG", "/usr/local/nvidia/lib64")
    assert runtime.environment(StateFolder(tmp_path))["LD_LIBRARY_PATH"] == "/usr/local/nvidia/lib64"


def test_a_child_sees_only_its_own_cards(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2")
    assert runtime.environment(StateFolder(tmp_path), ["GPU-c", "GPU-a"])["CUDA_VISIBLE_DEVICES"] == "GPU-c,GPU-a"
    assert runtime.environment(StateFolder(tmp_path))["CUDA_VISIBLE_DEVICES"] == ""
