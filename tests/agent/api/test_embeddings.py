"""/v1/embeddings on a real node, through the official SDK."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import openai
import pytest

from baton_agent.coordinator.desire import Desire
from baton_agent.coordinator.plan import Wishes
from baton_agent.errors import BatonError
from baton_agent.models.store import Store
from baton_agent.node.folder import StateFolder
from baton_agent.node.inventory import Model
from tests.harness import serving
from tests.parity.fast_models import WIDTH, write_embedder, write_model


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    with serving(write_embedder(folder / "vectors.gguf"), "--context", 64) as node:
        node.run("import", write_model(folder / "words.gguf"))
        node.run("deploy", "words", "--context", 64)
        yield node


def embed(node, given, **settings):
    return node.client().embeddings.create(**{"model": "vectors", "input": given} | settings)


def refusal(call, *arguments, **settings):
    with pytest.raises(openai.BadRequestError) as caught:
        call(*arguments, **settings)
    return caught.value.body


def test_floats_and_base64_are_the_same_unit_vectors_in_a_reply_of_many_pieces(node):
    texts = [f"a{number}" for number in range(200)]
    packed, floats = embed(node, texts), embed(node, texts, encoding_format="float", user="ignored")
    assert packed.model_dump() == floats.model_dump()
    assert (floats.object, floats.model, [each.index for each in floats.data]) == ("list", "vectors", list(range(200)))
    assert floats.usage.total_tokens == floats.usage.prompt_tokens > 3 * len(texts)
    vectors = np.array([each.embedding for each in floats.data])
    assert vectors.shape == (200, WIDTH)
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-5)


def test_each_shape_of_input_gives_the_same_vector(node):
    ids = node.client(base_url=node.url).post("/tokenize", body={"model": "vectors", "prompt": "abc"}, cast_to=object)
    found = [embed(node, given).data[0].embedding for given in ("abc", ["abc"], ids["tokens"], [ids["tokens"]])]
    assert found == found[:1] * 4


@pytest.mark.parametrize(
    ("given", "settings", "param", "words"),
    [
        (["a", "b" * 100], {}, "input[1]", "103 tokens, but this deployment's limit is 64"),
        ([], {}, "input[0]", "empty"),
        (["a"] * 2049, {}, "input", "2049 inputs, and the limit is 2048"),
        (["a", 1], {}, "input", "a string"),
        ("a", {"dimensions": 64}, "dimensions", "128"),
        ("a", {"encoding_format": "int8"}, "encoding_format", "base64"),
        ("a", {"model": "words"}, "model", "makes text, not embeddings"),
    ],
    ids=range(7),
)
def test_a_bad_request_is_a_400_that_names_its_fault(node, given, settings, param, words):
    error = refusal(embed, node, given, **settings)
    assert error["param"] == param
    assert words in error["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_an_embedding_model_refuses_to_write(node, stream):
    chat, messages = node.client().chat.completions.create, [{"role": "user", "content": "Hello"}]
    assert "/v1/embeddings" in refusal(chat, model="vectors", messages=messages, stream=stream)["message"]


def test_it_is_neither_a_draft_nor_given_one(node):
    store = Store(StateFolder(node.state).models)
    vectors, words = (Model.of(store.get(name)) for name in ("vectors", "words"))
    for model, draft in ((vectors, words), (words, vectors)):
        with pytest.raises(BatonError, match="vectors is an embedding model"):
            Desire(wishes=Wishes(draft=draft.name), model=model, draft=draft).for_planning()


def test_a_request_outlives_its_worker(node):
    texts = [f"{number} {'b' * 50}" for number in range(100)]
    expected, (pid,) = embed(node, texts), node.pids("vectors")
    os.kill(pid, signal.SIGSTOP)
    with ThreadPoolExecutor() as threads:
        asked = threads.submit(embed, node, texts)
        assert not wait([asked], timeout=0.5).done
        os.kill(pid, signal.SIGKILL)
        assert asked.result() == expected
    assert node.pids("vectors") != [pid]
