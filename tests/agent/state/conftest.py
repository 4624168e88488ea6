import asyncio

import pytest

from baton_agent.coordinator.state import DesiredState
from baton_agent.mesh.mesh import Mesh
from baton_agent.mesh.settings import Settings
from baton_agent.node.folder import StateFolder
from tests.agent.models.fakes import store_model


@pytest.fixture
def locate(monkeypatch):
    def locate(root):
        monkeypatch.setenv("BATON_STATE", str(root))
        return StateFolder.locate()

    return locate


@pytest.fixture
def state(tmp_path, locate):
    """Of a coordinator that has a key, a model and a deployment."""
    state = locate(tmp_path / "état")
    state.key()
    asyncio.run(Mesh.load(state.mesh, Settings("first")))
    store_model(state, "alpha")
    DesiredState(state).begin("alpha")
    with state.claim():
        return state


def stored(root):
    """The content of all that counts as state."""
    paths = {str(path.relative_to(root)): path for path in root.rglob("*") if path.is_file()}
    passing = ("set-aside", "node.lock", ".locks", ".baton-draft", "ballast")
    return {name: path.read_bytes() for name, path in paths.items() if not any(word in name for word in passing)}
