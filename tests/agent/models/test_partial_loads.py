"""The real backends on copies that came over a real mesh."""

import shutil
from itertools import combinations

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from baton_agent.models.importing import import_model
from baton_contract import HOLES_FILE
from baton_contract.worker_pb2 import FORMAT_GGUF, Extent, LoadRequest, Part, Row
from baton_worker import backends
from baton_worker.engine.backend import ModelError, Progress
from tests.agent.mesh.cluster import in_cluster
from tests.agent.models.fakes import Told
from tests.agent.models.shelves import shelves
from tests.parity.proof import load_request
from tests.parity.tiny import COMMON, save_model

COUNT = COMMON["num_hidden_layers"]
SLICES = [range(*bounds) for bounds in combinations(range(COUNT + 1), 2)]


def sharded(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    shards = folder.with_name("sharded")
    shutil.copytree(folder, shards, ignore=shutil.ignore_patterns("*.safetensors"))
    model.save_pretrained(shards, max_shard_size="40kB")
    assert len(list(shards.glob("*.safetensors"))) > 3
    return shards


MODELS = {
    "tied": lambda folder: save_model("llama", folder, tie_word_embeddings=True),
    "untied_and_sharded": lambda folder: sharded(save_model("llama", folder, tie_word_embeddings=False)),
    "gpt2": lambda folder: save_model("gpt2", folder),
    "experts": lambda folder: save_model("qwen3_moe", folder),
}


def imported(shelf, folder):
    return import_model(Told(shelf.store.folder, backends.inspect(folder).manifest), folder, "tiny")


def output(folder, layers):
    loaded = backends.load(load_request(folder, layers, COUNT), Progress())
    hidden = np.random.default_rng(0).standard_normal((5, COMMON["hidden_size"]), np.float32)
    result = loaded.slice.forward([Row(tokens=[5, 50, 99, 7, 200], outputs=5)], hidden if layers.start else None)
    text = loaded.tokenizer and loaded.tokenizer.encode("the<|end|>", parse_special=True, add_special=True)
    return result.tobytes(), text, loaded.tokenizer and loaded.tokenizer.vocabulary


@pytest.mark.parametrize("kind", MODELS)
@in_cluster
async def test_every_slice_computes_the_same_from_its_own_copy_as_from_the_whole(cluster, kind):
    a, b = await shelves(cluster, "ab")
    model = imported(a, MODELS[kind](cluster.root / "model"))
    for layers in SLICES:
        folder = await b.obtain(model, layers, a)
        assert output(folder, layers) == output(model.path, layers)
        assert (b.reports[-1][1] == model.size_bytes) == (len(layers) == COUNT)
        assert any((folder / "tokenizer.json").read_bytes()) == (layers.start == 0)
        await b.library.discard(model.digest)


@in_cluster
async def test_a_worker_refuses_every_slice_that_was_not_copied(cluster):
    a, b = await shelves(cluster, "ab")
    model = imported(a, MODELS["tied"](cluster.root / "model"))
    folder = await b.obtain(model, range(2, 4), a)
    for layers in SLICES:
        if layers.start < 2:
            with pytest.raises(ModelError, match=r"needs bytes .* which were never copied"):
                output(folder, layers)
        else:
            assert output(folder, layers) == output(model.path, layers)


def test_a_gguf_with_any_hole_is_refused(tmp_path):
    (tmp_path / HOLES_FILE).write_bytes(Part(extents=[Extent(file="a.gguf", start=5, end=9)]).SerializeToString())
    with pytest.raises(ModelError, match=r"bytes 5 to 9 of a\.gguf, which were never copied"):
        backends.load(LoadRequest(path=str(tmp_path), format=FORMAT_GGUF, end_layer=1, layer_count=1), Progress())
