import pytest

from baton_build.demo import looks_like_gguf


@pytest.mark.parametrize(
    ("model", "files", "compiles"),
    [
        ("HuggingFaceTB/SmolLM2-360M-Instruct", [], False),
        ("Owner/Model-GGUF", [], True),
        ("Model.GGUF", ["Model.GGUF"], True),
        ("misspelt.gguf", [], False),
        ("folder", ["folder/model-00001-of-00002.gguf", "folder/README.md"], True),
        ("gguf/both", ["gguf/both/model.gguf", "gguf/both/model.safetensors"], False),
    ],
)
def test_make_run_compiles_only_for_a_gguf(tmp_path, monkeypatch, model, files, compiles):
    monkeypatch.chdir(tmp_path)
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert looks_like_gguf(model) == compiles
