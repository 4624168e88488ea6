"""Drafts and the prefix cache on each backend, through real workers and the official SDK."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.harness import serving
from tests.parity import fast_models, tiny
from tests.storing import store

GREETING = [{"role": "user", "content": "Hi"}]
QUESTION = [{"role": "user", "content": "Which of the rivers in Europe is the longest, and where does it end?"}]
FOLLOW_UP = [*QUESTION, {"role": "assistant", "content": "The Volga."}, {"role": "user", "content": "And in Asia?"}]
STORY = [{"role": "user", "content": "Write a story about a cat."}]
ASKED = [(GREETING, 4), (QUESTION, 24), (FOLLOW_UP, 24), (STORY, 40)]
# Steps of other sizes round differently. With llama.cpp's 16-bit cache, these answers' scores move by 0.00004.
ROUNDING_NATS = 0.002


def write_gguf(folder, **changes):
    folder.mkdir()
    return fast_models.write_model(folder / "model.gguf", **changes)


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    spellings = [spelling for spelling, _ in fast_models.TOKENS]
    spellings[4:260] = reversed(spellings[4:260])  # the bytes
    models = {
        "safetensors": tiny.save_model("llama", folder / "safetensors", hidden_size=64, intermediate_size=96),
        "gguf": write_gguf(folder / "gguf"),
        # The same weights, rotated at another rate: it guesses right often, but not always.
        "similar": write_gguf(folder / "similar", settings={"rope.freq_base": 3000.0}),
        "foreign": write_gguf(folder / "foreign", metadata={"tokenizer.ggml.tokens": spellings}),
    }
    with serving() as node:
        for name, path in models.items():
            store(node, path, name)
        yield node


def ask(node, model, messages, max_tokens, on_token=lambda: None):
    """The answer's tokens with their scores, and its usage."""
    tokens = []
    with node.client() as client:
        for chunk in client.chat.completions.create(
            model=model, messages=messages, max_tokens=max_tokens, temperature=0, logprobs=True, top_logprobs=2,
            stream=True, stream_options={"include_usage": True},
        ):  # fmt: skip
            if chunk.choices and (scored := chunk.choices[0].logprobs):
                tokens += scored.content
                on_token()
    return tokens, chunk.usage


def ask_and_kill(node, model, messages, max_tokens):
    """Kills the last worker in mid-answer. Until then the two never run at once, so the answer cannot race ahead."""
    workers, begun = [psutil.Process(pid) for pid in node.pids(model)], threading.Event()
    for worker in workers:
        worker.suspend()
    with ThreadPoolExecutor() as background:
        answer = background.submit(ask, node, model, messages, max_tokens, begun.set)
        answer.add_done_callback(lambda _: begun.set())
        for worker in itertools.takewhile(lambda _: not begun.is_set(), itertools.cycle(workers)):
            worker.resume()
            begun.wait(0.1)
            worker.suspend()
        workers[1].kill()
        workers[0].resume()
        return answer.result()


@pytest.mark.parametrize(("model", "draft"), [("safetensors", "safetensors"), ("gguf", "similar")])
def test_a_draft_changes_no_answer_of_two_slices_even_if_a_worker_dies(node, model, draft):
    node.run("deploy", model, "--context", 256, "--no-speculation")
    plain = [ask(node, model, *each) for each in ASKED]
    node.run("deploy", model, "--context", 256, "--slices", 2, "--draft", draft)
    pids = node.pids(model)
    drafted = [*(ask(node, model, *each) for each in ASKED[:-1]), ask_and_kill(node, model, *ASKED[-1])]
    last_slice = node.deployment(model)["slices"][1]
    node.run("undeploy", model)

    for (expected, unaided), (tokens, _) in zip(plain, drafted, strict=True):
        leads = [each.logprob - each.top_logprobs[1].logprob for each in expected]
        assert min(leads) > ROUNDING_NATS, "the model nearly ties, so rounding could change its answer"
        assert [each.token for each in tokens] == [each.token for each in expected]
        assert [each.logprob for each in tokens] == pytest.approx([each.logprob for each in expected], abs=0.02)
        assert unaided.completion_tokens_details.accepted_guesses == 0
        assert unaided.completion_tokens_details.rejected_guesses == 0

    (greeting, greeted), (_, first_turn), (_, second_turn), _ = drafted
    # A deployment's first guess is sent however long its steps take, and a lookup is right only in a repeat.
    assert len(set(itertools.pairwise(each.token for each in greeting))) == len(greeting) - 1
    assert greeted.completion_tokens_details.accepted_guesses > 0
    assert first_turn.prompt_tokens <= second_turn.prompt_tokens_details.cached_tokens < second_turn.prompt_tokens
    # A new worker's first step is the pipeline's own trial, and its second is the replay.
    assert last_slice["pid"] != pids[1]
    assert last_slice["steps"] > 2


@pytest.mark.parametrize(
    ("model", "draft", "reason"),
    [
        ("gguf", "foreign", "The draft has another vocabulary"),
        ("gguf", "safetensors", "one is a GGUF and the other is not"),
        ("safetensors", "gguf", "one is a GGUF and the other is not"),
    ],
)
def test_a_draft_that_cannot_guess_for_the_model_is_refused_with_the_reason(node, model, draft, reason):
    assert reason in node.refusal("deploy", model, "--draft", draft)
