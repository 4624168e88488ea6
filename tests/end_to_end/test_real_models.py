"""Real models, through real workers and the official SDK."""

import math

import llama_cpp
import openai
import pytest
from safetensors.torch import load_file, save_file

from baton_worker.fast.library import start
from tests.end_to_end.conversations import CONVERSATIONS, all_at_once, assert_same_answers, streamed
from tests.gguf_models import smol_gguf
from tests.harness import serving
from tests.models import GRANITE_MOE, download
from tests.oracle import Oracle
from tests.parity.tiny import save_model
from tests.storing import serving_stored


def test_concurrent_streams_from_slices_with_experts_are_the_greedy_text_of_transformers():
    with serving_stored(download(GRANITE_MOE), "--slices", 2, "--context", 512) as node:
        assert len(set(node.pids())) == 2
        answers = all_at_once(node, 12)
    assert_same_answers(answers, Oracle(download(GRANITE_MOE)), 12)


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
    with serving_stored(folder) as node, node.client() as client:
        chunks = client.completions.create(model="damaged", prompt=[76, 77], stream=True)
        with pytest.raises(openai.APIError, match="not finite"):
            next(chunks)
        assert client.completions.create(model="damaged", prompt=[76], max_tokens=1).usage.completion_tokens == 1
