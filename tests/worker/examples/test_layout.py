import json
from dataclasses import asdict
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from baton_contract.examples import Preparation
from baton_contract.worker_pb2 import Example
from baton_worker.engine.backend import ModelError
from baton_worker.examples import job
from tests.models import SMOL, download
from tests.worker.engine.talkers import IDS, TEMPLATES, Words
from tests.worker.examples.preparing import TEMPLATE, chat, prepared, shown


@pytest.mark.parametrize("mark", [{"weight": 0}, {"train": False}, {"label": False}], ids=str)
def test_only_the_answers_that_have_weight_count(tmp_path, mark):
    record = chat("a", "b", "c", "d", "e", "f")
    record["messages"][3] |= mark
    (text,) = shown(tmp_path, [record])
    assert text.count("«") == 2 and "«b<|stop|>»" in text and text.endswith("«f<|stop|>»")


def test_a_control_token_that_was_typed_stays_text(tmp_path):
    _, (example,) = prepared(tmp_path, [chat("<|turn|>a", "b<|stop|>c")])
    assert [list(example.tokens).count(IDS[text]) for text in ("<|turn|>", "<|stop|>")] == [2, 2]
    assert sum(example.counted) == len("b<|stop|>c") + 1


def test_an_answer_that_would_merge_with_its_prompt_starts_a_token(tmp_path):
    words = Words(TEMPLATE.replace(":", ":{{ '\\n' }}"))
    assert shown(tmp_path, [chat("a", "\nb")], words)[0].endswith("assistant:\n«\nb<|stop|>»")


def test_each_answer_follows_its_own_prompt_where_the_template_rewrites_earlier_turns(tmp_path):
    words = Words(TEMPLATE.replace("m.content", "m.content if loop.last else m.content.split('/')[-1]"))
    first, second = shown(tmp_path, [chat("a", "hm/b", "c", "er/d")], words)
    assert first.endswith("«hm/b<|stop|>»")
    assert second.endswith("assistant:b<|stop|>\n<|turn|>user:c<|stop|>\n<|turn|>assistant:«er/d<|stop|>»")


def test_a_thought_that_the_prompt_opens_is_closed(tmp_path):
    words = Words(TEMPLATE.replace("assistant:", "assistant:<think>{{ '\\n' }}"))
    record = chat("a", "b")
    record["messages"][1]["reasoning_content"] = "hm"
    assert shown(tmp_path, [record], words)[0].endswith("assistant:<think>\n«hm\n</think>\n\nb<|stop|>»")
    assert not prepared(tmp_path, [record], words)[0].notes


def test_thinking_that_the_template_leaves_out_is_noted(tmp_path):
    record = chat("a", "b")
    record["messages"][1]["reasoning_content"] = "hm"
    assert prepared(tmp_path, [record])[0].notes == ["These fields are not used: 'reasoning_content'."]


def test_a_template_whose_answers_do_not_continue_its_prompts_is_refused(tmp_path):
    with pytest.raises(ModelError, match="does not continue its own prompt"):
        prepared(tmp_path, [chat("a", "b")], Words(TEMPLATE.replace("assistant:", "bot:")))


def test_an_answer_is_taught_to_stop_even_if_the_template_does_not_end_it(tmp_path):
    words = Words(TEMPLATE.replace("<|stop|>\n", ""))
    assert shown(tmp_path, [chat("a", "b")], words) == ["<|turn|>user:a<|turn|>assistant:«b<|stop|>»"]


def test_tool_calls_count_and_their_results_do_not(tmp_path):
    call, tools = {"name": "f", "arguments": {"k": 1}}, [{"type": "function", "function": {"name": "f"}}]
    turns = [("human", "a"), ("function_call", json.dumps(call)), ("observation", "7"), ("gpt", "b")]
    sharegpt = {"conversations": [{"from": who, "value": text} for who, text in turns], "tools": json.dumps(tools)}
    openai = chat("a", None, "7", "b", tools=tools)
    openai["messages"][1]["tool_calls"] = [{"type": "function", "function": call | {"arguments": '{"k":1}'}}]
    openai["messages"][2]["role"] = "tool"
    first, second = shown(tmp_path, [sharegpt, openai], Words(TEMPLATES["hermes"]))
    assert first == second
    assert f"«<tool_call>{json.dumps(call)}</tool_call><|stop|>»<|turn|>tool:f7" in first


def test_a_model_with_no_template_learns_pairs_as_plain_text_and_refuses_chats(tmp_path):
    assert shown(tmp_path, [{"prompt": "1+1=", "completion": " 2"}], Words(None)) == ["1+1=« 2<|stop|>»"]
    with pytest.raises(ModelError, match="no chat template"):
        prepared(tmp_path, [chat("a", "b")], Words(None))


def test_the_job_gives_the_tokens_that_transformers_gives_for_a_real_model(tmp_path):
    record = chat("Who is щ?", "A letter. 🙂", "Thanks", "Welcome")
    (tmp_path / "data").write_text(json.dumps(record))
    order = Preparation(str(download(SMOL)), str(tmp_path / "data"), "data", str(tmp_path / "out"), 100)
    job.run([], json.dumps(asdict(order)).encode(), lambda *_: None)
    example, theirs = Example.FromString(Path(order.output).read_bytes()), AutoTokenizer.from_pretrained(order.model)
    assert list(example.tokens) == theirs.apply_chat_template(record["messages"])["input_ids"][:-1]
    counted = [token for token, counts in zip(example.tokens, example.counted, strict=True) if counts]
    assert theirs.decode(counted) == "A letter. 🙂<|im_end|>Welcome<|im_end|>"
