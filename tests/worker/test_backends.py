import pytest

from baton_contract.worker_pb2 import FORMAT_GGUF, FORMAT_SAFETENSORS
from baton_worker.backends import inspect
from tests.parity.editing import edit_json
from tests.parity.fast_models import write_model
from tests.parity.tiny import save_model


@pytest.fixture
def both(tmp_path):
    return write_model(save_model("llama", tmp_path / "model") / "tiny.GGUF").parent


def test_a_folder_with_both_formats_is_safetensors_unless_the_gguf_is_named(both):
    assert inspect(both).manifest.format == FORMAT_SAFETENSORS
    assert inspect(both / "tiny.GGUF").manifest.format == FORMAT_GGUF


def test_refused_safetensors_point_to_the_gguf_beside_them(both):
    edit_json(both / "config.json", model_type="mamba")
    assert "'mamba' is not supported" in (refusal := inspect(both).refusal)
    assert "also holds tiny.GGUF" in refusal


def test_a_gguf_beside_a_config_and_the_hidden_twin_of_absent_weights_is_the_model(both):
    (both / "model.safetensors").rename(both / "._model.safetensors")
    assert list(inspect(both).manifest.files) == ["tiny.GGUF"]
