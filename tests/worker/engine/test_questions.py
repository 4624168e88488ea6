import pytest

from baton_contract.worker_pb2 import GenerateRequest, Question
from baton_worker.engine.prompts import Prompts
from baton_worker.engine.questions import respond
from baton_worker.engine.refusal import Refused
from tests.parity.tiny import BOS_ID, CHAT_TEMPLATE


@pytest.fixture(scope="module")
def ask(whole):
    return lambda **question: respond(Question(**question), Prompts(whole.tokenizer, 64))


def test_a_text_longer_than_the_context_is_tokenized_and_comes_back(ask):
    text = "the 猫 <|end|> " * 50
    ids, bare = (list(ask(tokenize={"text": text, "bare": bare}).token_ids.ids) for bare in (False, True))
    assert ids == [BOS_ID, *bare]
    assert ask(detokenize={"ids": bare}).text == text


def test_a_conversation_is_tokenized_as_it_would_be_for_an_answer(ask, whole):
    conversation = {"messages": [{"role": "user", "content": "hi"}]}
    expected = Prompts(whole.tokenizer, 64).encode(GenerateRequest(conversation=conversation))
    assert ask(tokenize={"conversation": conversation}).token_ids.ids == expected


def test_the_tokenizer_describes_itself(ask):
    info = ask(tokenizer_info={}).tokenizer_info
    assert (info.named_tokens["bos_token"], info.chat_template) == ("<|bos|>", CHAT_TEMPLATE)
    assert (info.vocabulary_size, info.context_tokens) == (272, 64)


@pytest.mark.parametrize(
    ("question", "cause"),
    [
        ({"detokenize": {"ids": [272]}}, "272.* 271"),
        ({"tokenize": {"text": "x" * 1_000_000}}, "250000 at a time"),
        ({"detokenize": {"ids": [7] * 250_001}}, "250000 at a time"),
        ({"embed": {}}, "not embeddings"),
    ],
)
def test_a_question_that_has_no_answer_is_refused(ask, question, cause):
    with pytest.raises(Refused, match=cause):
        ask(**question)
