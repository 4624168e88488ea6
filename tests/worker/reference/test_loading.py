import mmap
import re
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from baton_contract.worker_pb2 import Row
from baton_worker.engine.backend import ModelError, Progress
from baton_worker.reference.checkpoint import read_checkpoint
from baton_worker.reference.kernels import tuning
from baton_worker.reference.loading import load
from tests.parity.editing import edit_json
from tests.parity.proof import Pipeline, load_request
from tests.parity.tiny import save_model

WIDE = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 2048}


def mapped_ranges(path):
    lines = Path("/proc/self/maps").read_text().splitlines()
    return [
        range(*(int(edge, 16) for edge in re.split("[- ]", line)[:2])) for line in lines if line.endswith(str(path))
    ]


def mapping_of(path):
    return next(each for each in psutil.Process().memory_maps() if each.path == str(path))


@pytest.mark.parametrize(
    ("model_type", "dtype"),
    [
        ("llama", torch.bfloat16),
        ("llama", torch.float32),
        ("mixtral", torch.bfloat16),
        ("granitemoe", torch.float16),
        ("gpt_oss", torch.bfloat16),
        ("gpt2", torch.bfloat16),
        ("falcon", torch.bfloat16),
    ],
    ids=str,
)
def test_matrices_stay_in_the_mapped_file(tmp_path, model_type, dtype):
    path = save_model(model_type, tmp_path, dtype=dtype) / "model.safetensors"
    model = Pipeline(tmp_path).slices[0]._model
    ranges = mapped_ranges(path)
    modules = torch.nn.ModuleList([model.embedding, model.learned_positions, *model.layers, model.head])
    copied = [
        name
        for name, tensor in modules.named_parameters()
        if tensor.dtype != dtype or not any(tensor.data_ptr() in each for each in ranges)
    ]
    assert [name for name in copied if not re.search(r"norm|\.ln_|bias|sinks|router|\.gate\.", name)] == []
    assert mapping_of(path).anonymous == 0


def test_a_slice_holds_all_of_its_own_tensors_and_no_others(tmp_path):
    path = save_model("mixtral", tmp_path, **WIDE) / "model.safetensors"
    own = [
        each for name, each in read_checkpoint(tmp_path).tensors.items() if re.search(r"layers\.1\..*(proj|w\d)", name)
    ]
    own_bytes = sum(each.size_bytes for each in own)
    loaded = load(load_request(tmp_path, range(1, 2), 4), Progress())
    assert loaded.tokenizer is None
    assert own_bytes <= mapping_of(path).rss <= own_bytes + 4 * mmap.PAGESIZE


def test_progress_rises_through_a_load_and_once_a_layer_in_a_step(folder):
    class Watched(Progress):
        def tick(self):
            super().tick()
            fractions.append(self.loaded_fraction)

    fractions, progress = [], Watched()
    loaded = load(load_request(folder, range(3), 4), progress)
    assert fractions == sorted(fractions)
    assert (fractions[0], fractions[-1]) == (0, 1)
    assert len(set(fractions)) > 20
    before = progress.ticks
    loaded.slice.forward([Row(sequence=1, tokens=[5, 6])], None)
    assert progress.ticks == before + 3


def test_a_slice_leaves_the_hidden_states_it_is_given_alone(folder):
    hidden = np.frombuffer(np.ones(48, np.float32).tobytes(), np.float32).reshape(1, 48)
    result = Pipeline(folder, [1, 3]).slices[1].forward([Row(sequence=1, tokens=[5])], hidden)
    assert (hidden == 1).all()
    assert result.flags.writeable


def test_the_requested_number_of_threads_is_used(folder):
    before = torch.get_num_threads()
    request = load_request(folder, range(4), 4)
    request.threads = 1
    try:
        assert load(request, Progress()).compute == tuning.describe()
        assert torch.get_num_threads() == 1
    finally:
        tuning.set_threads(before)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"layer_count": 5}, "the model has 4"),
        ({"end_layer": 5}, "the model has 4"),
        ({"first_layer": 4}, "the model has 4"),
        ({"context_tokens": 513}, "limit is 512"),
        ({"card_layers": [2]}, "wholly on one card"),
        ({"card_layers": [2, 2]}, "wholly on one card"),
        ({"card_layers": [0] * 64 + [4]}, "cannot see"),
    ],
)
def test_a_request_that_does_not_fit_the_model_or_the_machine_is_refused(folder, change, cause):
    request = load_request(folder, range(4), 4)
    request.MergeFrom(type(request)(**change))
    with pytest.raises(ModelError, match=cause):
        load(request, Progress())


def test_more_chosen_experts_than_there_are_fails_the_load_and_not_a_request(tmp_path):
    edit_json(save_model("mixtral", tmp_path) / "config.json", num_experts_per_tok=9)
    with pytest.raises(ModelError, match="failed on its first token"):
        Pipeline(tmp_path)


def test_heads_that_cannot_be_grouped_fail_the_load(tmp_path):
    with pytest.raises(ModelError, match="4 attention heads cannot share 3"):
        Pipeline(save_model("llama", tmp_path, num_key_value_heads=3))
