import itertools
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton_contract.worker_pb2 import Delta
from baton_worker.engine.chat.formats import (
    CALL_FORMATS,
    GRANITE,
    HARMONY,
    HERMES,
    LLAMA,
    MISTRAL,
    MISTRAL_NAMED,
    Shape,
)
from baton_worker.engine.chat.reading import Reader
from tests.worker.engine.talkers import gathered

THINK = ("<think>", "</think>")
ARGUMENTS = '{"a": ["}", "\\"</tool_call>"], "é": {}}'
F, G = f'{{"name": "f", "arguments": {ARGUMENTS}}}', '{"name":"g","arguments":{}}'
BOTH = [("f", ARGUMENTS), ("g", "{}")]


def shaped(form, **changes):
    return replace(Shape(THINK, has_channels=form is HARMONY, calls=form, tools=("f", "g")), **changes)


def read(shape, pieces):
    reader = Reader(shape)
    parts = [*(reader.feed(piece, final=False) for piece in pieces), reader.feed("", final=True)]
    return gathered([Delta(reasoning=each.reasoning, text=each.text, tool_calls=each.calls) for each in parts])


@pytest.mark.parametrize(
    ("form", "written", "text", "calls"),
    [
        (HERMES, f"So:\n<tool_call>\n{F}\n</tool_call>\n<tool_call>{G}</tool_call>\n", "So:", BOTH),
        (HERMES, f"a<tool_call>{G}</tool_call> b", "a b", BOTH[1:]),
        (HERMES, '<tool_call>{"arguments": {"a":1}, "name": "f"}</tool_call>', "", [("f", '{"a": 1}')]),
        (HERMES, '<tool_call>{"name": "f", "arguments": "{\\"a\\":1}"}', "", [("f", '{"a": 1}')]),
        (HERMES, '<tool_call>{"name": "g"}</tool_call>', "", BOTH[1:]),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": [</tool_call>', "", [("f", '{"a": [')]),
        (HERMES, f"<tool_call> oops <tool_call>{G}", "<tool_call> oops", BOTH[1:]),
        (GRANITE, f"<|tool_call|>[{F}, {G}]", "", BOTH),
        (GRANITE, f"<tool_call>[{G}, oops]", ", oops]", BOTH[1:]),
        (MISTRAL, f'[TOOL_CALLS] [{F[:-1]}, "id": "abcdefghi"}}, {G}]', "", BOTH),
        (MISTRAL_NAMED, f"[TOOL_CALLS]f[CALL_ID]abc123def[ARGS]{ARGUMENTS}[TOOL_CALLS]g[ARGS]{{}}", "", BOTH),
        (LLAMA, f"{F}; {G}".replace("arguments", "parameters"), "", BOTH),
        (LLAMA, '<|python_tag|>{"type": "function", "name": "g", "parameters": {}}', "", BOTH[1:]),
        (HARMONY, f"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{ARGUMENTS}", "", BOTH[:1]),
        (HARMONY, " to=functions.g<|channel|>commentary json<|message|>{}", "", BOTH[1:]),
    ],
)
def test_calls_are_read_whole_or_a_character_at_a_time(form, written, text, calls):
    assert read(shaped(form), [written]) == read(shaped(form), written) == ("", text, calls)


@pytest.mark.parametrize(
    ("form", "written"),
    [
        (HERMES, " a <tool_cal"),
        (HERMES, "a < b, and <tool_call> opens a call.\n"),
        (HERMES, '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>'),
        (HERMES, '<tool_call>{"name": ["f"], "arguments": 3}'),
        (HERMES, '<tool_call>{"name": "f", "argum'),
        (HERMES, "Use <think> tags."),
        (MISTRAL, "[TOOL_CALLS][]"),
        (MISTRAL_NAMED, "[TOOL_CALLS]f[ARGS]none"),
        (LLAMA, '{"name": "f"}'),
        (LLAMA, '{"name": "Bob", "parameters": {}}'),
        (LLAMA, f"For instance {G}"),
        (HARMONY, "to be brief"),
    ],
)
def test_what_only_looks_like_a_call_is_text(form, written):
    assert read(shaped(form), written) == ("", written, [])


@pytest.mark.parametrize(
    ("shape", "written", "reasoning", "text"),
    [
        (shaped(HERMES), f"\n<think>\nhm <tool_call>{G}\n</think>\n\nYes", f"hm <tool_call>{G}", "Yes"),
        (shaped(None, is_thinking=True), "hm</think>Yes</think>", "hm", "Yes</think>"),
        (shaped(None), "<think>hm</thi", "hm</thi", ""),
        (shaped(None, thinking=None), "<think>hm</think>", "", "<think>hm</think>"),
        (shaped(MISTRAL_NAMED, is_json=True), ' "[TOOL_CALLS]g[ARGS]{}"', "", '"[TOOL_CALLS]g[ARGS]{}"'),
        (
            shaped(HARMONY),
            "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>Yes",
            "hm",
            "Yes",
        ),
    ],
)
def test_thinking_is_parted_from_the_text(shape, written, reasoning, text):
    assert read(shape, written) == (reasoning, text, [])


def test_text_and_arguments_are_given_out_as_they_come():
    reader = Reader(shaped(HERMES))
    assert reader.feed("Well <b", final=False).text == "Well <b"
    (call,) = reader.feed('<tool_call>{"name": "f", "arguments": {"a": "lo', final=False).calls
    assert (call.name, call.arguments) == ("f", '{"a": "lo')


FRAGMENTS = [*THINK, F, G, *'{}[]",; \n\\x', '{"name": "f"', ', "arguments": {', "g[ARGS]", "</tool_call>", "<|end|>"]
FRAGMENTS += ["<tool_call>", "[TOOL_CALLS]", "<|python_tag|>", "<|channel|>analysis", "<|message|>", " to=functions.f"]


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.sampled_from(CALL_FORMATS), st.lists(st.sampled_from(FRAGMENTS), max_size=12), st.sets(st.integers(0, 90)))
def test_any_reply_is_read_the_same_however_it_is_split_and_without_calls_nothing_is_lost(form, fragments, cuts):
    written = "".join(fragments)
    pieces = [written[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), None])]
    assert read(shaped(form), pieces) == read(shaped(form), [written])
    _, text, calls = read(shaped(form, thinking=None), pieces)
    assert calls or form is HARMONY or text == written
