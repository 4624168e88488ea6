"""Requests to a tiny GGUF embedding model, without the agent."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest

from baton_contract import worker_pb2 as pb
from baton_worker.embedding.service import EmbeddingService
from baton_worker.engine.backend import ModelError
from baton_worker.fast.embedding import MAX_TOKENS_KEY, NORMALISES_KEY, PROMPT_KEY
from baton_worker.fast.inspection import inspect
from tests.parity.fast_models import BOS, EOS, LAYERS, WIDTH, load_whole, write_embedder

CONTEXT = 64


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return load_whole(write_embedder(tmp_path_factory.mktemp("embedder") / "tiny.gguf"))


def serve(embedder, parallel=4):
    async def compute(work, inputs):
        await asyncio.sleep(0.001)
        return work(inputs)

    return EmbeddingService(embedder, pb.LoadRequest(context_tokens=CONTEXT, parallel=parallel), compute)


async def embed(service, *inputs, dimensions=0):
    given = [{"text": each} if isinstance(each, str) else {"token_ids": {"ids": each}} for each in inputs]
    events = asyncio.Queue()
    await service.answer(
        pb.GenerateRequest(question={"embed": {"inputs": given, "dimensions": dimensions}}), events.put
    )
    assert (await events.get()).HasField("accepted")
    return await events.get()


def ask(embedder, *inputs, **settings):
    return asyncio.run(embed(serve(embedder), *inputs, **settings))


def vectors(event):
    assert event.HasField("response"), event
    return np.array([np.frombuffer(vector, "<f4") for vector in event.response.embeddings.vectors])


def test_vectors_come_in_the_order_of_the_inputs_and_as_each_would_alone(embedder):
    texts = [letter * length for letter, length in zip("abcdefghijklmnopqrstuvwx", [50, 3, 41, 17] * 6, strict=True)]
    event = ask(embedder, *texts)
    assert event.response.embeddings.prompt_tokens == sum(len(embedder.encode(text)) for text in texts)
    np.testing.assert_allclose(vectors(event), [vectors(ask(embedder, text))[0] for text in texts], atol=2e-3)


def test_the_models_own_ids_give_what_their_text_does(embedder):
    assert (vectors(ask(embedder, embedder.encode("abc"))) == vectors(ask(embedder, "abc"))).all()


def test_an_input_of_exactly_the_limit_is_taken(embedder):
    assert ask(embedder, "b" * (CONTEXT - 3)).response.embeddings.prompt_tokens == CONTEXT


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("b" * (CONTEXT - 2), ("65 tokens", "limit is 64")),
        ([BOS, *[100] * CONTEXT, EOS], ("66 tokens", "limit is 64")),
        (" " * 3_000_000, ("3000000 characters", "64 tokens")),
        ("", ("empty",)),
        ([], ("empty",)),
        ([100, 101], ("another model", "check_embedding_ctx_length=False")),
        ([BOS, 100], ("another model",)),
        ([BOS, 2**32 - 1, EOS], ("4294967295", "ids end at")),
    ],
    ids=range(8),
)
def test_a_bad_input_is_refused_by_its_index(embedder, given, words):
    refusal = ask(embedder, "fine", given, "fine").refusal
    assert refusal.param == "input[1]"
    assert all(word in refusal.message for word in ("input[1]", *words))


def test_no_ids_are_taken_where_nothing_marks_them_as_the_models_own(tmp_path, embedder):
    endless = load_whole(write_embedder(tmp_path / "tiny.gguf", metadata={"tokenizer.ggml.add_eos_token": False}))
    for model in (endless, replace(embedder, prompt="query: ")):
        assert "cannot be told" in ask(model, model.encode("abc")).refusal.message


def test_vectors_are_cut_only_to_a_width_that_the_model_names(embedder):
    whole = vectors(ask(embedder, "abc", dimensions=WIDTH))[0]
    assert ask(embedder, "abc", dimensions=16).refusal.param == "dimensions"
    nested = replace(embedder, shorter_widths=(16,))
    assert "only to 16" in ask(nested, "abc", dimensions=17).refusal.message
    cut = vectors(ask(nested, "abc", dimensions=16))[0]
    np.testing.assert_allclose(cut, whole[:16] / np.linalg.norm(whole[:16]), atol=1e-6)


def test_a_small_request_overtakes_a_large_one_which_stops_when_it_is_withdrawn(embedder):
    async def scenario():
        service = serve(embedder)
        large = asyncio.create_task(embed(service, *["b" * 60] * 2000))
        while not service.steps:  # noqa: ASYNC110
            await asyncio.sleep(0.001)
        assert len(vectors(await embed(service, "small"))) == service.sequences == 1
        large.cancel()
        await asyncio.wait([large])
        steps = service.steps
        await embed(service, "next")
        return service.sequences, service.steps - steps

    assert asyncio.run(scenario()) in ((0, 1), (0, 2))


def test_a_vector_that_is_not_finite_is_never_sent(embedder):
    def overflowing(inputs):
        return np.array([np.full(WIDTH, np.inf if len(tokens) > 9 else 1) for tokens in inputs], np.float32)

    assert "input[1] is not finite" in ask(replace(embedder, embed=overflowing), "a", "b" * 40, "c").failure


def test_a_model_that_gives_no_usable_vector_fails_its_load(tmp_path):
    zeros = {f"blk.{LAYERS - 1}.layer_output_norm.{part}": np.zeros(WIDTH, np.float32) for part in ("weight", "bias")}
    with pytest.raises(ModelError, match="usable numbers"):
        load_whole(write_embedder(tmp_path / "tiny.gguf", tensors=zeros))


def test_what_the_converter_recorded_is_applied(tmp_path, embedder):
    recorded = {NORMALISES_KEY: False, MAX_TOKENS_KEY: 300, PROMPT_KEY: "query"}
    path = write_embedder(tmp_path / "tiny.gguf", metadata=recorded)
    assert (inspect(path).embeds, inspect(path).max_context_tokens) == (True, 300)
    (raw,) = vectors(ask(load_whole(path), "abc"))
    assert np.linalg.norm(raw) > 2
    np.testing.assert_allclose(raw / np.linalg.norm(raw), vectors(ask(embedder, "queryabc"))[0], atol=1e-6)
