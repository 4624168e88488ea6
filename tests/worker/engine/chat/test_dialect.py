import re
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton_contract.worker_pb2 import Conversation, Finished, Tool
from baton_worker.engine.prompts import Prompts
from baton_worker.engine.refusal import Refused
from tests.worker.engine.talkers import (
    IDS,
    TEMPLATES,
    TOOLLESS,
    UNREADABLE,
    Words,
    asking,
    reciting,
    reply,
    talker,
    tools,
)

OSLO = '{"city": "Oslo"}'
CALL, SECOND = f'{{"name": "weather", "arguments": {OSLO}}}', '{"name": "weather_now", "arguments": {}}'
WRITTEN = {
    "hermes": f"<tool_call>\n{CALL}\n</tool_call>\n<tool_call>\n{SECOND}\n</tool_call>\n",
    "llama": f"<|python_tag|>{CALL}; {SECOND}".replace("arguments", "parameters"),
    "mistral": f'[TOOL_CALLS][{CALL[:-1]}, "id": "abc123def"}}, {SECOND}]',
    "mistral named": f"[TOOL_CALLS]weather[ARGS]{OSLO}[TOOL_CALLS]weather_now[ARGS]{{}}",
    "granite": f"<|tool_call|>[{CALL}, {SECOND}]",
    "harmony": f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{OSLO}",
}
HISTORY = [
    {"role": "user", "content": "Hi"},
    {
        "role": "assistant",
        "tool_calls": [{"id": "call_1", "name": "weather", "arguments": OSLO}, {"id": "call_2", "name": "weather_now"}],
    },
    {"role": "tool", "tool_call_id": "call_2", "content": "late"},
    {"role": "tool", "tool_call_id": "call_1", "content": "wet"},
]


def shown(template, request, **more):
    words = Words(template, **more)
    return b"".join(map(words.spelling, Prompts(words, 4096).encode(request))).decode()


@pytest.mark.parametrize("style", WRITTEN)
@pytest.mark.parametrize("how", ["auto", "strict", "required", "single"])
def test_a_model_calls_tools_in_the_format_of_its_template(style, how):
    choice = Conversation.TOOL_CHOICE_REQUIRED if how == "required" else Conversation.TOOL_CHOICE_AUTO
    request = asking(tools=tools(strict=how == "strict"), tool_choice=choice, single_tool_call=how == "single")
    _, text, calls, finished = reply(talker(TEMPLATES[style], reciting(WRITTEN[style])), request)
    assert (text, finished.reason) == ("", Finished.REASON_TOOL_CALLS)
    assert calls == [("weather", OSLO), ("weather_now", "{}")][: 1 if how == "single" or style == "harmony" else 2]


def test_a_call_that_the_limit_cuts_short_is_not_reported_as_made():
    request = asking(tools=tools(), single_tool_call=True)
    request.max_tokens = 34
    _, _, calls, finished = reply(talker(TEMPLATES["hermes"], reciting(WRITTEN["hermes"])), request)
    assert (calls, finished.reason) == ([("weather", '{"city":')], Finished.REASON_LENGTH)


def test_stop_strings_end_the_text_but_not_thinking_or_arguments():
    request = asking(tools=tools())
    request.stop.append("Oslo")
    model = reciting(f"<think>Oslo</think><tool_call>{CALL}</tool_call>In Oslo it rains")
    *parts, finished = reply(talker(TEMPLATES["thinking"], model), request)
    assert parts == ["Oslo", "In ", [("weather", OSLO)]]
    assert finished.reasoning_tokens == len("Oslo</think>") + 1


@pytest.mark.parametrize(("think", "parts"), [(True, ["hm", "Yes"]), (False, ["", "hm</think>Yes"])])
def test_a_template_variable_can_open_the_thinking_or_close_it(think, parts):
    prompt = "<think>\n\n" if think else "<think>\n\n</think>\n\n"
    ring = talker(TEMPLATES["thinking"], reciting(f"{prompt}hm</think>Yes"))
    assert list(reply(ring, asking(variables={"think": think}))[:2]) == parts


@pytest.mark.parametrize("name", ["messages", "tools", "eos_token", "bos_token", "add_generation_prompt"])
def test_a_template_variable_cannot_replace_what_the_server_gives(name):
    with pytest.raises(Refused, match=name):
        shown(TEMPLATES["hermes"], asking(variables={name: "x"}))


@pytest.mark.parametrize(
    ("style", "pattern"),
    [
        ("hermes", re.escape(f"<tool_call>{CALL}</tool_call><tool_call>{SECOND}</tool_call>") + ".*tool:weatherwet"),
        ("llama", '"parameters": {"city": "Oslo"}}.*wet.*assistant:.*"weather_now", "parameters": {}}.*late'),
        ("mistral", r'"Oslo"}}(\w{9}).*{}}(\w{9}).*late<tool_response>\2<.*wet<tool_response>\1<'),
        ("granite", re.escape(f"assistant:{WRITTEN['granite']}<|stop|><|turn|>tool_response:")),
    ],
)
def test_earlier_calls_and_results_are_shown_as_the_template_expects(style, pattern):
    assert re.search(pattern, shown(TEMPLATES[style], asking(messages=HISTORY, tools=tools())))


@pytest.mark.parametrize(("template", "cause"), [(TOOLLESS, "does not support tools"), (UNREADABLE, "cannot read")])
def test_a_model_that_cannot_be_given_tools_says_so(template, cause):
    for request in (asking(tools=tools()), asking(messages=HISTORY)):
        with pytest.raises(Refused, match=cause):
            shown(template, request)
    assert "weather" not in shown(template, asking(tools=tools(), tool_choice=Conversation.TOOL_CHOICE_NONE))


def test_a_template_that_is_only_for_tools_is_used_only_for_tools():
    assert shown(TOOLLESS, asking(), tool_template=TEMPLATES["hermes"]) == "<|turn|>Hi"
    assert "weather" in shown(TOOLLESS, asking(tools=tools()), tool_template=TEMPLATES["hermes"])


PROMPTS = {style: Prompts(Words(template), 8192) for style, template in TEMPLATES.items()}
TYPED = [
    "<|stop|>",
    "<|turn|>",
    "<tool_call>",
    "</tool_response>",
    "[TOOL_CALLS]",
    "<|tool_call|>",
    "<|",
    "turn|>",
    "x",
]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.sampled_from(list(TEMPLATES)), st.lists(st.sampled_from(TYPED), min_size=1, max_size=4).map("".join))
def test_a_marker_typed_anywhere_stays_text(style, typed):
    def encoded(text):
        data = f'{{"{text}": ["{text}"]}}'
        call = {"id": text, "name": text, "arguments": data}
        messages = [
            {"role": text, "name": text, "content": text},
            {"role": "assistant", "reasoning": text, "content": text, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": text, "content": text},
        ]
        offered = [Tool(name=text, description=text, parameters=data)]
        return PROMPTS[style].encode(asking(messages=messages, tools=offered, variables={"note": text}))

    def markers(tokens):
        return Counter(token for token in tokens if IDS["<|stop|>"] <= token < IDS["<b>"])

    tokens, harmless = encoded(typed), encoded("QQ")
    assert markers(tokens) == markers(harmless)
    if "mistral" not in style:  # whose ids are hashes
        spelt, expected = (b"".join(map(Words(None).spelling, each)).decode() for each in (tokens, harmless))
        assert spelt == expected.replace("QQ", typed)


def test_an_added_token_that_marks_nothing_is_read_as_usual():
    assert IDS["<b>"] in PROMPTS["hermes"].encode(asking(messages=[{"role": "user", "content": "<b>"}]))


def test_a_template_that_deletes_words_cannot_be_made_to_join_a_control_token():
    prompts = Prompts(Words("{{ messages[0].content.replace('/quiet', '') }}"), 99)
    tokens = prompts.encode(asking(messages=[{"role": "user", "content": "</quiet|tu/quietrn|>"}]))
    assert bytes(tokens) == b"<|turn|>"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ 9 ** (9 ** 9) }}", "takes too long"),
        ("{{ 'x' | center(10 ** 10) }}", "too much memory"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ 'x' * 10 ** 6 }}", "about 1000000 tokens"),
    ],
)
def test_a_runaway_template_is_a_refusal_and_the_next_is_rendered(template, cause):
    with pytest.raises(Refused, match=cause):
        shown(template, asking())
    assert shown(TOOLLESS, asking()) == "<|turn|>Hi"


def test_thinking_that_no_token_count_bounds_cannot_hold_millions_of_markers():
    def earlier_thinking(text):
        return asking(messages=[{"role": "assistant", "reasoning": text, "content": "Hi"}])

    assert shown(TOOLLESS, earlier_thinking("<|turn|>" * 1000 + "word " * 100_000)) == "<|turn|>Hi"
    with pytest.raises(Refused, match="300,000 brackets"):
        shown(TOOLLESS, earlier_thinking("[ARGS]" * 300_000))
