"""The store's side of a conversion. A light job stands in for the converter, which tests/worker/conversion runs."""

import sys

import pytest

from baton_agent.errors import BatonError
from baton_agent.models.converting import convert_model, file_type
from baton_agent.models.importing import import_model
from baton_agent.node import runtime
from baton_contract.worker_pb2 import FORMAT_GGUF, Footprint, Manifest
from tests.agent.models.conftest import bytes_held, contents, light_command
from tests.agent.models.fakes import Told

JOB = """
import json, os, pathlib, sys
order = json.load(sys.stdin)
pathlib.Path(order["workspace"], "scraps").write_bytes(bytes(10**5))
pathlib.Path(order["target"]).write_text(order["type"])
os.write(2, b'\\x1eprogress ["Converting", 1, 2]\\n')
print(json.dumps({"needed_bytes": 10**18 if order["type"] == "f32" else 1, "notes": ["A note."]}))
"""


@pytest.fixture
def jobs(monkeypatch, store, source):
    """Stores Tiny, and lists the jobs that are run after that."""
    names = []

    def command(name, *arguments):
        names.append(name)
        return [sys.executable, "-S", "-c", JOB] if name == "convert" else light_command(name, *arguments)

    monkeypatch.setattr(runtime, "command", command)
    import_model(store, source)
    names.clear()
    return names


@pytest.mark.parametrize(("typed", "name"), [("Q4_K_M", "q4_k_m"), (" q4-k ", "q4_k_m"), ("FP16", "f16")])
def test_a_type_is_read_as_people_write_it(typed, name):
    assert file_type(typed) == name


@pytest.mark.parametrize(("typed", "words"), [("IQ2_XS", "needs an importance matrix"), ("int4", "Use one of: f32")])
def test_other_types_are_refused_with_the_reason(typed, words):
    with pytest.raises(BatonError, match=words):
        file_type(typed)


def test_only_the_result_is_stored_and_converting_again_does_nothing(store, jobs):
    model, notes = convert_model(store, "tiny", "Q8_0")
    assert (model.name, notes) == ("Tiny-q8_0", ["A note."])
    assert sorted(contents(model.path.parent)) == ["files/Tiny-q8_0.gguf", "record.json"]
    assert convert_model(store, "Tiny", "q8_0")[0] == model
    assert jobs == ["convert", "inspect"]


def test_a_taken_name_is_refused_before_the_work(store, jobs):
    with pytest.raises(BatonError, match="different model named Tiny"):
        convert_model(store, "Tiny", "q8_0", "tiny")
    assert jobs == []


def test_a_lack_of_space_and_ctrl_c_leave_nothing(store, jobs):
    def interrupt(label, done, total):
        if label == "Converting":
            raise KeyboardInterrupt

    before = bytes_held(store)
    with pytest.raises(BatonError, match="Not enough disk space"):
        convert_model(store, "Tiny", "f32")
    with pytest.raises(KeyboardInterrupt):
        convert_model(store, "Tiny", "q8_0", progress=interrupt)
    assert (store.names(), bytes_held(store)) == (["Tiny"], before)


def test_a_gguf_is_not_converted_again(store, source):
    manifest = Manifest(format=FORMAT_GGUF, files=["config.json"], cpu=Footprint(layer_bytes=[1]))
    import_model(Told(store.folder, manifest), source)
    with pytest.raises(BatonError, match="Tiny is already a GGUF"):
        convert_model(store, "Tiny", "q4_0")
