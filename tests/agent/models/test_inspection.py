import sys

import pytest

from baton_agent.errors import BatonError
from baton_agent.models.inspection import inspect_model
from baton_agent.node import runtime
from baton_agent.node.folder import StateFolder
from baton_contract.worker_pb2 import FORMAT_SAFETENSORS, Footprint, Inspection, Manifest

ESCAPING = Inspection(manifest=Manifest(files=["../x"], cpu=Footprint(layer_bytes=[1]))).SerializeToString()


@pytest.mark.parametrize(
    ("program", "words"),
    [
        ("raise SystemExit(3)", "inspects .* exited with status 3. If the model's files are damaged"),
        ("print('not a message')", "gave no manifest"),
        (f"os.write(1, {ESCAPING!r})", "outside its folder"),
    ],
)
def test_an_inspection_that_goes_wrong_is_described(monkeypatch, tmp_path, program, words):
    monkeypatch.setattr(runtime, "command", lambda *_: [sys.executable, "-c", f"import os; {program}"])
    with pytest.raises(BatonError, match=words):
        inspect_model(StateFolder(tmp_path), tmp_path)


def test_the_scores_that_a_conversion_needs_are_kept_with_a_safetensors_model(monkeypatch, tmp_path):
    manifest = Manifest(format=FORMAT_SAFETENSORS, files=["tokenizer.json"], cpu=Footprint(layer_bytes=[1]))
    program = f"import os; os.write(1, {Inspection(manifest=manifest).SerializeToString()!r})"
    monkeypatch.setattr(runtime, "command", lambda *_: [sys.executable, "-c", program])
    (tmp_path / "tokenizer.model").write_text("scores")
    found = inspect_model(StateFolder(tmp_path), tmp_path)
    assert found.files == ["tokenizer.json", "tokenizer.model"]
    assert [(each.file, each.start, each.end) for each in found.common_part.extents] == [("tokenizer.model", 0, 6)]
