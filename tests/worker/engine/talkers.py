"""Toy models that converse: a tokenizer of bytes and some words, and a small template in each style of calling."""

import json
import re

from baton_contract.worker_pb2 import Conversation, GenerateRequest, LoadRequest, Tool
from baton_worker.engine.backend import Loaded, Vocabulary
from baton_worker.engine.template import any_of
from tests.worker.engine.ring import Ring
from tests.worker.engine.toy import SIZE, Toy

STOPS = ["<|stop|>", "<|call|>"]
CONTROLS = [*STOPS, "<|turn|>", "<|tool_call|>", "<|python_tag|>", "<|end_header_id|>", "[TOOL_CALLS]", "[ARGS]"]
CONTROLS += ["<|start|>", "<|channel|>", "<|message|>", "<|end|>"]
TAGS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<b>"]
WORDS = ['{"', '":', '"}', '"}}', ", ", ">\n", "\n\n", "}]", "name"]
PIECES = [bytes([byte]) for byte in range(256)] + [text.encode() for text in CONTROLS + TAGS + WORDS]
IDS = {piece.decode(): token for token, piece in enumerate(PIECES) if token >= 256}
SETTINGS = LoadRequest(context_tokens=2048, cache_tokens=2048, parallel=4)


def _template(calls, ending="<|turn|>assistant:", instruction=""):
    return (
        "{% if tools %}<|turn|>" + instruction + "{{ tools | tojson }}{% endif %}{{ note }}"
        "{% for m in messages %}<|turn|>{{ m.role }}:{{ m.name }}{{ m.reasoning_content }}{{ m.content }}"
        "{% if m.tool_calls %}" + calls + "{% endif %}"
        "{% if m.role == 'tool' %}<tool_response>{{ m.tool_call_id }}</tool_response>{% endif %}"
        "<|stop|>{% endfor %}" + ending
    )


def _for_each(call):
    return "{% for c in m.tool_calls %}" + call + "{% endfor %}"


_TAGGED = _for_each("<tool_call>{{ c.function | tojson }}</tool_call>")
_NINE = "{% if c.id | length != 9 %}{{ raise_exception('Bad id') }}{% endif %}"
_FIRST = "{% set f = m.tool_calls[0].function %}"
TEMPLATES = {
    "hermes": _template(_TAGGED),
    "thinking": _template(
        _TAGGED,
        "<|turn|>assistant:{% if think is defined %}<think>\n\n{% if not think %}</think>\n\n{% endif %}{% endif %}",
    ),
    "llama": _template(
        "{% if m.tool_calls[1] %}{{ raise_exception('One at a time') }}{% endif %}"
        + _FIRST
        + "<|end_header_id|>{{ {'name': f.name, 'parameters': f.arguments} | tojson }}"
    ),
    "mistral": _template("[TOOL_CALLS][" + _for_each(_NINE + "{{ c.function | tojson }}{{ c.id }}") + "]"),
    "mistral named": _template(_for_each("[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}")),
    "granite": _template("", instruction="Write <|tool_call|> followed by a JSON list."),
    "harmony": _template(
        _FIRST + " to=functions.{{ f.name }}<|channel|>commentary<|message|>{{ f.arguments | tojson }}<|call|>",
        "{# <|channel|>final #}<|start|>assistant",
    ),
}
UNREADABLE = _template(_for_each("<tool_call><f={{ c.function.name }}>{{ c.function.arguments.k }}</tool_call>"))
TOOLLESS = "{% for m in messages %}<|turn|>{{ m.content }}{% endfor %}"

CITY = {"properties": {"city": {"enum": ["Oslo", "Łódź"]}}, "required": ["city"], "additionalProperties": False}


class Words:
    _known = re.compile(f"({any_of(IDS)})")

    def __init__(self, template, **more):
        special, added = ({text: IDS[text] for text in texts} for texts in (CONTROLS, TAGS))
        stop_ids = frozenset(IDS[text] for text in STOPS)
        self.vocabulary = Vocabulary(SIZE, stop_ids, special, {"eos_token": STOPS[0]}, template, False, added, **more)

    def encode(self, text, *, parse_special=True, add_special=False):
        return [token for part in self._known.split(text) for token in ([IDS[part]] if part in IDS else part.encode())]

    def spelling(self, token):
        return PIECES[token] if token < len(PIECES) else b""


def tools(*, strict=False):
    return [Tool(name="weather", parameters=json.dumps(CITY), strict=strict), Tool(name="weather_now", strict=strict)]


def asking(*, variables=None, messages=({"role": "user", "content": "Hi"},), **conversation):
    written = json.dumps(variables) if variables else ""
    return GenerateRequest(conversation=Conversation(messages=messages, template_variables=written, **conversation))


def talker(template, successor, settings=SETTINGS, **ring):
    return Ring([Loaded(Toy(settings, successor), Words(template), "toy")], settings, **ring)


def reciting(script):
    """A model that wants to say this and stop, and goes on with it even after it was made to say something else."""
    words = Words(None)
    wanted, endings = words.encode(script), [b"assistant:", b"<|start|>assistant"]

    def successor(tokens):
        text = b"".join(map(words.spelling, tokens))
        prompt = max((text.find(ending) + len(ending) for ending in endings if ending in text), default=0)
        said = len(tokens) - len(words.encode(text[:prompt].decode()))
        return wanted[said] if said < len(wanted) else IDS[STOPS[0]]

    return successor


def gathered(deltas):
    """The reasoning, the text, and each call's name and arguments, put together as a client would."""
    calls = []
    for call in (call for delta in deltas for call in delta.tool_calls):
        if call.name:
            calls.append([call.name, ""])
        assert call.index == len(calls) - 1
        calls[-1][1] += call.arguments
    return "".join(each.reasoning for each in deltas), "".join(each.text for each in deltas), list(map(tuple, calls))


def reply(ring, request):
    events = ring.play(lambda: ring.events(request))
    assert events[-1].HasField("finished"), events[-1]
    return *gathered([event.delta for event in events]), events[-1].finished
