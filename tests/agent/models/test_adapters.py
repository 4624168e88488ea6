"""Adapters in the store. A light inspector stands in for the runtime's, which tests/worker/adapters runs."""

import json

import pytest
from typer.testing import CliRunner

from baton_agent.cli.main import _application
from baton_agent.errors import BatonError
from baton_agent.models.exporting import export_folder, export_merged
from baton_agent.models.importing import import_model, store_trained
from baton_agent.models.packing import Output, export_model
from baton_agent.models.pull import pull_model
from baton_agent.models.record import Base
from baton_agent.models.store import Store
from baton_agent.models.summary import refuse_if_needed, summarise
from baton_agent.models.unpacking import import_path
from tests.agent.models.conftest import contents
from tests.agent.models.mock_hub import WANTED

pytestmark = pytest.mark.usefixtures("inspected")


def write_adapter(folder, weights=b"first", hint="someone/tiny"):
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"base": hint}))
    (folder / "adapter_model.safetensors").write_bytes(weights)
    return folder


@pytest.fixture
def base(store, source, inspected):
    return Base(name="Tiny", content=import_model(store, source).content)


@pytest.fixture
def adapter(tmp_path):
    return write_adapter(tmp_path / "pirate")


def test_an_adapter_finds_its_base_by_its_hint_and_keeps_it_from_being_removed(store, source, base, adapter):
    assert import_model(store, adapter).base == base
    assert [(entry["name"], entry["base"]) for entry in summarise(store)] == [("pirate", "Tiny"), ("Tiny", None)]
    with pytest.raises(BatonError, match="tiny is the base of pirate"):
        refuse_if_needed("tiny", summarise(store))
    import_model(store, source, "twin")
    refuse_if_needed("tiny", summarise(store))
    refuse_if_needed("pirate", summarise(store))


def test_a_base_that_is_unknown_or_wrong_is_refused(store, source, base, tmp_path):
    folder = write_adapter(tmp_path / "pirate", hint="someone/else")
    with pytest.raises(BatonError, match=r"trained on 'someone/else'\. Name that model with --base .* stores Tiny"):
        import_model(store, folder)
    with pytest.raises(BatonError, match="is a whole model, not an adapter"):
        import_model(store, source, "other", base="Tiny")
    (source / "config.json").write_text("narrow")
    import_model(store, source, "narrow")
    with pytest.raises(BatonError, match="It does not fit"):
        import_model(store, folder, base="narrow")
    assert import_model(store, folder, base="tiny").base == base
    with pytest.raises(BatonError, match="it is not an adapter of this narrow"):
        import_model(store, folder, base="narrow")
    with pytest.raises(BatonError, match="pirate is an adapter itself"):
        import_model(store, folder, "again", base="pirate")
    assert store.names() == ["narrow", "pirate", "Tiny"]


def test_a_trained_adapter_needs_no_base_here_and_never_replaces_another(store, adapter, tmp_path):
    elsewhere, again = Base(name="far", content="0" * 64), write_adapter(tmp_path / "again", b"second")
    first = store_trained(store, adapter, "pirate", base=elsewhere)
    assert store_trained(store, adapter, "pirate", base=elsewhere) == first
    with pytest.raises(BatonError, match="already has a different model"):
        store_trained(store, again, "pirate", base=elsewhere)
    assert (first.base, contents(first.path)) == (elsewhere, contents(adapter))
    with pytest.raises(BatonError, match="needs the far that it was trained on"):
        export_merged(store, "pirate", tmp_path / "merged")
    assert not (tmp_path / "merged").exists()


def test_a_carried_adapter_knows_its_base_even_where_that_is_absent(store, base, adapter, tmp_path):
    stored = import_model(store, adapter)
    (file,) = export_model(store, "pirate", Output(tmp_path / "pirate.tar"))
    (tmp_path / "other").mkdir()
    carried = import_path(Store(tmp_path / "other/models"), file)
    assert (carried.base, carried.digest) == (base, stored.digest)


def test_an_adapter_is_pulled(store, base, hub):
    hub.files = {"adapter_config.json": b'{"base": ""}', "adapter_model.safetensors": b"w", "training_args.bin": b"p"}
    pulled = pull_model(store, WANTED, "pirate", base="tiny")
    assert (pulled.base, sorted(contents(pulled.path))) == (base, ["adapter_config.json", "adapter_model.safetensors"])


def test_an_exported_folder_is_the_adapter_and_overwrites_nothing(store, base, adapter, tmp_path):
    import_model(store, adapter)
    (tmp_path / "out/.baton-partial").mkdir(parents=True)
    (tmp_path / "out/.baton-partial/adapter_config.json").write_text("left by a killed export")
    export_folder(store, "pirate", tmp_path / "out")
    with pytest.raises(BatonError, match="is not an empty folder"):
        export_folder(store, "tiny", tmp_path / "out")
    assert contents(tmp_path / "out") == contents(adapter)


def test_export_tells_a_folder_from_a_file_and_models_shows_the_base(store, base, adapter, tmp_path):
    def baton(*arguments):
        return CliRunner().invoke(
            _application(list(arguments)), arguments, env={"BATON_STATE": str(store.folder.parent)}
        )

    assert baton("import", str(adapter), "--base", "tiny").stdout == "pirate\n"
    assert "adapter of Tiny" in baton("models").stdout
    for name, output, is_folder in (("pirate", "a", 1), ("pirate", "b.TAR", 0), ("tiny", "c", 0), ("tiny", "d/", 1)):
        assert baton("export", name, "-o", f"{tmp_path}/{output}").stdout == f"{tmp_path / output}\n"
        assert (tmp_path / output).is_dir() == is_folder
    assert "nothing to merge" in str(baton("export", "tiny", "--merged", "-o", str(tmp_path / "e")).exception)
    assert "is the base of pirate" in str(baton("remove", "tiny").exception)
