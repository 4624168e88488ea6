import copy
import dataclasses

import pytest

from baton_contract.worker_pb2 import Conversation, GenerateRequest, TokenIds
from baton_worker.engine.prompts import Prompts
from baton_worker.engine.refusal import Refused
from baton_worker.reference.settings import read_settings
from baton_worker.reference.tokenizer import ReferenceTokenizer
from tests.parity.editing import save_tekken
from tests.parity.tiny import save_model

IMAGE_ID = 5
PART = "{{ message.content[0]['text'] }}"
EITHER = "{{ message.content if message.content is string else message.content[0].text }}"


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = save_model("mistral", tmp_path_factory.mktemp("mistral"))
    save_tekken(folder, "v11")
    return ReferenceTokenizer(folder, read_settings(folder).config)


@pytest.mark.parametrize("prompt", [{"text": "Describe [IMG]"}, {"token_ids": TokenIds(ids=[1, IMAGE_ID, 40])}])
def test_an_image_token_in_a_prompt_is_refused(tokenizer, prompt):
    with pytest.raises(Refused, match=r"\[IMG\], which stands for an image"):
        Prompts(tokenizer, 100).encode(GenerateRequest(**prompt))


def test_an_image_token_that_is_typed_in_a_message_stays_text(tokenizer):
    prompts = Prompts(tokenizer, 100)
    tokens = prompts.encode(GenerateRequest(conversation={"messages": [{"role": "user", "content": "[IMG]"}]}))
    assert IMAGE_ID not in tokens
    assert "[IMG]" in prompts.detokenize(tokens)


@pytest.mark.parametrize(
    ("system", "user", "assistant"),
    [
        pytest.param(PART, PART, PART, id="drops_every_string"),
        pytest.param(EITHER, EITHER, PART, id="drops_an_answer"),
        pytest.param(PART, EITHER, EITHER, id="drops_the_system_message"),
        pytest.param(EITHER, EITHER, "{{ message.content[0]['text'] + '' }}", id="fails_on_an_answer"),
        pytest.param(EITHER, "{{ message.content }}", EITHER, id="takes_only_a_string"),
    ],
)
def test_a_template_shows_every_message_whichever_form_it_expects(tokenizer, system, user, assistant):
    forms = {"system": system, "user": user, "assistant": assistant}
    body = "".join(f"{{% if message.role == '{role}' %}}{form}{{% endif %}}" for role, form in forms.items())
    tokenizer = copy.copy(tokenizer)
    tokenizer.vocabulary = dataclasses.replace(
        tokenizer.vocabulary, chat_template=f"{{% for message in messages %}}{body};{{% endfor %}}"
    )
    messages = [{"role": role, "content": f"{role}'s"} for role in (*forms, "user")]
    spans = Prompts(tokenizer, 100).lay_out(Conversation(messages=messages)).spans
    assert "".join(span.text for span in spans) == "system's;user's;assistant's;user's;"
