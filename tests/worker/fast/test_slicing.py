"""What is refused, and what a slice holds. That slices compute rightly is shown in tests/parity."""

import llama_cpp
import numpy as np
import pytest

from baton_worker.engine.backend import ModelError
from baton_worker.fast.files import read_model
from baton_worker.fast.inspection import inspect
from baton_worker.fast.model import Model
from baton_worker.fast.slicing import slice_file, why_not_sliceable
from tests.parity.fast_architectures import ARCHITECTURES
from tests.parity.fast_models import HEAD_WIDTH, LAYERS, TOKENS, WIDTH, load_slice, write_model
from tests.worker.fast.families import sliding


def test_another_architecture_runs_whole_and_says_why(tmp_path):
    path = sliding(tmp_path / "tiny.gguf")
    manifest = inspect(path)
    assert "this one is gemma2. Use one slice" in manifest.why_not_sliceable
    assert not manifest.layer_parts
    with pytest.raises(ModelError, match="this one is gemma2"):
        load_slice(path, range(2), LAYERS)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"settings": {"nextn_predict_layers": 1}}, "llama.nextn_predict_layers"),
        ({"settings": {"expert_used_count": [2, 2, 1, 1]}}, "llama.expert_used_count"),
        ({"settings": {"attention.key_length_swa": 32}}, "llama.attention.key_length_swa"),
        ({"settings": {"deepstack_mapping": [-1, 0, -1, -1]}}, "llama.deepstack_mapping"),
        ({"metadata": {"prism.hadamard.version": 1}}, "prism.hadamard.version"),
        ({"metadata": {"general.tensor_extra.name": ["blk.1.attn_q.weight"]}}, "general.tensor_extra.name"),
        ({"tensors": {"output.scale": np.ones(1, np.float32)}}, "the tensor output.scale"),
        ({"tensors": {"blk.0.attn_q_norm.weight": np.ones(HEAD_WIDTH, np.float16)}}, "not float32"),
    ],
)
def test_a_setting_that_is_not_proven_is_named(tmp_path, changes, named):
    assert named in why_not_sliceable(read_model(write_model(tmp_path / "tiny.gguf", **changes)))


def test_what_publishers_add_to_a_file_is_no_obstacle(tmp_path):
    metadata = {"general.tags": ["chat"], "quantize.imatrix.chunks_count": 9, "someone.quantized_by": "someone"}
    path = write_model(tmp_path / "tiny.gguf", settings={"nextn_predict_layers": 0}, metadata=metadata)
    assert not inspect(path).why_not_sliceable


@pytest.mark.parametrize("name", ["llama", "granite"], ids=["with a head", "tied"])
def test_llama_cpp_holds_a_slices_layers_and_a_head_only_in_the_last(tmp_path, name):
    path = ARCHITECTURES[name].write(tmp_path)
    header, layer_bytes = read_model(path), inspect(path).cpu.layer_bytes[0]
    head_bytes = 4 * WIDTH * len(TOKENS)
    for layers, heads in [(range(1), 0), (range(1, 3), 0), (range(3, 4), 1)]:
        model = Model(header, unmapped(), slice_file(header, layers))
        beside_bytes = llama_cpp.llama_model_size(model.handle) - len(layers) * layer_bytes
        assert beside_bytes == pytest.approx(heads * head_bytes, abs=head_bytes / 20)
        assert model.token_count == (len(TOKENS) if heads else 1)


def test_a_file_that_fails_in_mid_load_is_named(tmp_path):
    path = write_model(tmp_path / "tiny.gguf")
    header = read_model(path)
    file = slice_file(header, range(2, 4))
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ModelError, match=r"tiny\.gguf is truncated"):
        Model(header, unmapped(), file)
    path.unlink()
    with pytest.raises(ModelError, match=r"Cannot read .*tiny\.gguf: No such file"):
        Model(header, unmapped(), file)


def unmapped():
    parameters = llama_cpp.llama_model_default_params()
    parameters.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE
    return parameters
