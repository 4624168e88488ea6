"""Real models, through real workers and the official SDK."""

import math
from concurrent.futures import ThreadPoolExecutor

import llama_cpp
import openai
import pytest
from safetensors.torch import load_file, save_file

from baton_worker.fast.library import start
from tests.gguf_models import smol_gguf
from tests.harness import serving
from tests.models import GRANITE_MOE, SMOL, download
from tests.oracle import Oracle
from tests.parity.tiny import save_model

CONVERSATIONS = [
    [{"role": "user", "content": "What is the capital of France?"}],
    [{"role": "system", "content": "You repeat things."}, {"role": "user", "content": "\nSay: 🙂щ猫"}],
    [
        {"role": "user", "content": "Name a colour."},
        {"role": "assistant", "content": "Blue."},
        {"role": "user", "content": "Write a Python function that returns it."},
    ],
]


def streamed(node, messages, max_tokens):
    with node.client() as client:
        (model,) = client.models.list()
        chunks = client.chat.completions.create(
            model=model.id, messages=messages, temperature=0, max_tokens=max_tokens, stream=True
        )
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


@pytest.mark.parametrize(("repository", "slices", "max_tokens"), [(SMOL, 3, 32), (GRANITE_MOE, 2, 12)])
def test_concurrent_streams_from_slices_are_the_greedy_text_of_transformers(repository, slices, max_tokens):
    with serving(download(repository), "--slices", slices, "--context", 512) as node, ThreadPoolExecutor() as clients:
        assert len(set(node.pids())) == slices
        answers = list(clients.map(lambda messages: streamed(node, messages, max_tokens), CONVERSATIONS))
    oracle = Oracle(download(repository))
    assert answers == [oracle.reply(messages, max_tokens) for messages in CONVERSATIONS]
    assert "Paris" in answers[0]


def test_a_gguf_gives_the_text_of_llama_cpp_python():
    with serving(smol_gguf(), "--context", 512, "--parallel", 1) as node:
        answers = [streamed(node, messages, 32) for messages in CONVERSATIONS]
    start()
    theirs = llama_cpp.Llama(str(smol_gguf()), n_ctx=512, flash_attn=True, verbose=False)
    for messages, answer in zip(CONVERSATIONS, answers, strict=True):
        theirs.reset()
        reply = theirs.create_chat_completion(messages, temperature=0, max_tokens=32)
        assert answer == reply["choices"][0]["message"]["content"]


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
def test_damaged_weights_give_an_error_in_mid_stream_and_never_text(tmp_path):
    folder = save_model("llama", tmp_path / "damaged")
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][77] = math.nan
    save_file(weights, folder / "model.safetensors")
    with serving(folder) as node, node.client() as client:
        chunks = client.completions.create(model="damaged", prompt=[76, 77], stream=True)
        with pytest.raises(openai.APIError, match="not finite"):
            next(chunks)
        assert client.completions.create(model="damaged", prompt=[76], max_tokens=1).usage.completion_tokens == 1
