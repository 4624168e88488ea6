"""Packed passes of tiny embedding models, beside each input alone in transformers, or in llama.cpp's own binding."""

import llama_cpp
import numpy as np
import pytest
import torch
from transformers import AutoModelForMaskedLM

from baton_contract.worker_pb2 import FORMAT_SAFETENSORS, LoadRequest
from baton_worker import backends
from baton_worker.engine.backend import Progress
from baton_worker.reference.embedding.families import FAMILIES
from tests.parity.fast_models import load_whole, write_embedder
from tests.parity.proof import TOLERANCE
from tests.parity.tiny_encoders import PADDING, POSITIONS, TOKEN_COUNT, WIDTH, save_dense, save_encoder, write_json

# The longest passes the farthest distance that MPNet tells apart, and reaches the last position of a RoBERTa.
INPUTS = [
    np.random.default_rng(seed).integers(TOKEN_COUNT, size=length, dtype=np.int32)
    for seed, length in enumerate((1, 7, 7, 7, 30, POSITIONS - 2, 3))
]
INPUTS[4][5] = PADDING


def load(folder):
    request = LoadRequest(path=str(folder), format=FORMAT_SAFETENSORS, context_tokens=POSITIONS - 2)
    return backends.load(request, Progress())


@torch.inference_mode()
def states_of(model, tokens):
    return model(torch.tensor(np.array([tokens])).long()).last_hidden_state[0].numpy()


def unit(vector):
    return vector / np.linalg.norm(vector)


@pytest.fixture
def compare(record_property):
    def compare(name, found, expected, tolerance=TOLERANCE, check="embeddings"):
        assert (found.shape, found.dtype) == (np.shape(expected), np.float32)
        assert np.std(expected, axis=0).mean() > 10 * tolerance, "the vectors are too alike to tell inputs apart"
        error = float(np.abs(found - expected).max())
        record_property("error", {"name": name, "check": check, "error": error, "tolerance": tolerance})
        assert error <= tolerance

    return compare


@pytest.mark.parametrize("model_type", FAMILIES)
def test_each_family_gives_the_states_of_transformers(tmp_path, model_type, compare):
    model = save_encoder(tmp_path, model_type, pooling={"pooling_mode": ["mean", "lasttoken"]}, steps=())
    expected = [np.concatenate([each.mean(0), each[-1]]) for each in (states_of(model, tokens) for tokens in INPUTS)]
    compare(model_type, load(tmp_path).embed(INPUTS), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_16_bit_file_with_a_head_is_computed_in_float32_with_its_own_settings(tmp_path, dtype, compare):
    model = save_encoder(tmp_path, kind=AutoModelForMaskedLM, dtype=dtype, hidden_act="relu", layer_norm_eps=0.1)
    compare("bert", load(tmp_path).embed(INPUTS), [unit(states_of(model, tokens).mean(0)) for tokens in INPUTS])


def test_every_pooling_and_later_module_is_applied_in_the_declared_order(tmp_path, compare):
    flags = ("lasttoken", "weightedmean_tokens", "mean_sqrt_len_tokens", "mean_tokens", "max_tokens", "cls_token")
    pooling = {f"pooling_mode_{flag}": True for flag in flags}
    model = save_encoder(tmp_path, pooling=pooling, steps=("Dense", "Normalize", "Dropout", "Dense"))
    first, bias = (each.numpy() for each in save_dense(tmp_path / "2_Dense", 6 * WIDTH, 40))
    identity = {"bias": False, "activation_function": "torch.nn.modules.linear.Identity"}
    second = save_dense(tmp_path / "5_Dense", 40, 20, **identity)[0].numpy()
    write_json(tmp_path / "config_sentence_transformers.json", {"truncate_dim": 11})

    def vector(states):
        count = len(states)
        weighted = np.average(states, axis=0, weights=np.arange(1, count + 1))
        pooled = [states[0], states.max(0), states.mean(0), states.sum(0) / count**0.5, weighted, states[-1]]
        return (second @ unit(np.tanh(first @ np.concatenate(pooled) + bias)))[:11]

    compare("modules", load(tmp_path).embed(INPUTS), [vector(states_of(model, tokens)) for tokens in INPUTS])


@pytest.mark.parametrize("pools_prompt", [True, False])
def test_the_default_prompt_and_lower_casing_are_applied(tmp_path, pools_prompt, compare):
    model = save_encoder(tmp_path, pooling={"pooling_mode": "mean", "include_prompt": pools_prompt}, steps=())
    write_json(tmp_path / "sentence_bert_config.json", {"do_lower_case": True})
    prompts = {"prompts": {"query": "b: ", "passage": "c: "}, "default_prompt_name": "query"}
    write_json(tmp_path / "config_sentence_transformers.json", prompts)
    embedder, colon = load(tmp_path), TOKEN_COUNT - 2
    inputs = [embedder.encode(text) for text in ("A", "c D e")]
    assert inputs == [[0, 5, colon, 4, 2], [0, 5, colon, 6, 7, 8, 2]]
    expected = [states_of(model, tokens)[0 if pools_prompt else 3 :].mean(0) for tokens in inputs]
    compare("modules", embedder.embed([np.array(tokens, np.int32) for tokens in inputs]), expected)


@pytest.mark.parametrize(
    ("architecture", "pooling"), [("bert", "MEAN"), ("bert", "CLS"), ("llama", "LAST"), ("llama", "MEAN")]
)
def test_a_gguf_pools_each_whole_input_and_nothing_of_its_neighbours(tmp_path, architecture, pooling, compare):
    path = write_embedder(tmp_path / "tiny.gguf", architecture, pooling)
    embedder = load_whole(path, context_tokens=640)
    # The first pass ends an input exactly at the end of a chunk. In the second, one spans three.
    passes = [["a", "xyz", "b" * 244, "cd" * 20], ["efg" * 200]]
    found = np.concatenate([embedder.embed([np.array(embedder.encode(text)) for text in texts]) for texts in passes])
    assert sum(len(embedder.encode(text)) for text in passes[0][:3]) == 256

    sizes = {"n_ctx": 640, "n_batch": 640, "n_ubatch": 640, "n_threads": 1, "n_threads_batch": 1}
    unpooled = {"embedding": True, "pooling_type": llama_cpp.LLAMA_POOLING_TYPE_NONE, "flash_attn": True}
    binding = llama_cpp.Llama(str(path), op_offload=False, offload_kqv=False, **sizes, **unpooled)
    pool = {
        "MEAN": lambda states: np.mean(states, 0),
        "CLS": lambda states: states[0],
        "LAST": lambda states: states[-1],
    }
    expected = [unit(np.array(pool[pooling](binding.embed(text)))) for texts in passes for text in texts]
    binding.close()
    # Its attention rounds to 16 bits, differently in each shape of step.
    compare(f"{architecture} {pooling.lower()}", found, expected, 2e-3, "GGUF embeddings")
