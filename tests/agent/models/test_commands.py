"""The store's commands as an operator runs them, with the real runtime and the real hub."""

import filecmp
import json
import os

import pytest

from baton_agent.coordinator.state import DesiredState
from baton_agent.models.importing import import_model
from baton_agent.models.store import Store
from baton_agent.node.folder import StateFolder
from tests.harness import Node
from tests.models import SMOL, download


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path / "state")


def test_a_real_model_is_pulled_from_the_hub_and_listed(tmp_path):
    node = Node(tmp_path / "state", environment={"HF_HUB_CACHE": str(tmp_path / "cache")})
    pulled = node.run("pull", SMOL)
    assert pulled.stdout == "SmolLM2-135M-Instruct\n"
    assert "Downloading SmolLM2-135M-Instruct: 0% of 272 MB" in pulled.stderr
    assert not list((tmp_path / "cache").rglob("*.safetensors"))
    stored = Store(node.state / "models").get("SmolLM2-135M-Instruct").path
    assert filecmp.cmp(stored / "model.safetensors", download(SMOL) / "model.safetensors", shallow=False)
    (listed,) = node.json("models")["models"]
    expected = {"format": "safetensors", "architecture": "llama", "layers": 30, "problem": None, "deployed": False}
    assert expected.items() <= listed.items()
    node.run("remove", "smollm2-135m-instruct")
    assert node.json("models") == {"models": []}


def test_a_truncated_model_is_refused_by_the_name_of_its_file(node, tmp_path):
    folder = tmp_path / "cut short"
    folder.mkdir()
    for file in download(SMOL).glob("*.json"):
        (folder / file.name).symlink_to(file)
    with (download(SMOL) / "model.safetensors").open("rb") as weights:
        (folder / "model.safetensors").write_bytes(weights.read(10**6))
    assert "Error: model.safetensors" in node.refusal("import", folder)
    assert Store(node.state / "models").names() == []


def test_a_path_that_does_not_exist_is_named(node, tmp_path):
    assert f"{tmp_path}/absent does not exist" in node.refusal("import", tmp_path / "absent")


@pytest.mark.usefixtures("inspected")
def test_a_deployed_model_is_not_removed_and_one_bad_model_does_not_hide_the_rest(node, store, source):
    for name in ("cut", "newer", "Served"):
        import_model(store, source, name)
    DesiredState(StateFolder(node.state)).begin("Served")
    os.truncate(store.folder / "cut/files/config.json", 1)
    (store.folder / "newer/record.json").write_text(json.dumps({"version": 2}))
    assert "Run `baton undeploy Served` first" in node.refusal("remove", "served")
    _, cut, newer, served = node.run("models").stdout.splitlines()
    assert "config.json has 1 bytes" in cut and "newer Baton" in newer and served.endswith("3 MB  -      deployed")


@pytest.mark.usefixtures("inspected")
def test_chosen_parts_are_exported_and_the_rest_are_asked_for(node, store, source, tmp_path):
    import_model(store, source)
    export = ("export", "tiny", "-o", tmp_path / "tiny", "--part-size", "700kB", "--part")
    assert node.run(*export, "1-2, 4").stdout.split() == [f"{tmp_path}/tiny.00{number}" for number in (1, 2, 4)]
    assert "is not a list of parts" in node.refusal(*export, "2-1")
    message = Node(tmp_path / "other").refusal("import", tmp_path / "tiny.004")
    assert message.endswith("  baton export Tiny -o FILE --part-size 700000B --part 3,5\n")
