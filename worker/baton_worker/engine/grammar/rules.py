"""Writes the grammar of a reply, in llguidance's Lark. It allows only what `chat.reading` reads as intended. Pure.

The rules here leave two kinds undefined: `answer`, and `arguments_N` for the Nth tool.
"""

import json
from collections.abc import Iterable

from baton_worker.engine.chat.formats import (
    ARGUMENTS,
    CALL_ID,
    CHANNEL,
    CONSTRAIN,
    END,
    MESSAGE,
    START,
    CallFormat,
    Layout,
    Shape,
)

_PREAMBLE = [
    # Where only one text can follow, the model still chooses its tokens. So no encoder is needed.
    '%llguidance {"no_forcing": true}',
    r"SPACE: /[ \n]{1,2}/",
    r"SPACES: /\s*/",
    "ANY: /(?s:.*)/",
    "ID: /[a-zA-Z0-9]{9}/",
]


def reply_rules(shape: Shape, *, must_call: bool) -> list[str]:
    rules = list(_PREAMBLE)
    if shape.calls:
        rules += _call_rules(shape, shape.calls)
    return rules + (_channel_rules if shape.has_channels else _tagged_rules)(shape, must_call=must_call)


def _either(texts: Iterable[str]) -> str:
    return f"({' | '.join(map(_literal, texts))})"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _key(name: str) -> str:
    """In small lexemes, as a schema's are: the lexer never goes back, and `answer` may begin in the same way."""
    return f'SPACE? {_literal(_literal(name))} ":" SPACE?'


def _call_rules(shape: Shape, form: CallFormat) -> list[str]:
    """`calls` is all that follows the first opener."""
    opener = _either(form.openers)
    match form.layout:
        case Layout.TAGGED:
            first = f"SPACE? call SPACE? {_literal(form.closer)}"
            further, last = f"SPACE? {opener} {first}", ""
        case Layout.LISTED:
            first, further, last = 'SPACE? "[" SPACE? call', '"," SPACE? call', 'SPACE? "]"'
        case Layout.BARE:
            first, further, last = "call", '";" SPACE? call', ""
        case Layout.NAMED:
            first, further, last = "call", f"{opener} call", ""
        case Layout.CHANNEL:
            first, further, last = "call", "", ""
    repeated = f"({further})*" if further and not shape.single_call else ""
    calls = " | ".join(_call(name, f"arguments_{number}", form) for number, name in enumerate(shape.tools))
    # Without the last space, a model that ended its line would be forced into another call.
    return [f"calls: {first} {repeated} {last} SPACE?", f"call: {calls}"]


def _call(name: str, arguments: str, form: CallFormat) -> str:
    if form.layout is Layout.NAMED:
        return f"{_literal(name)} ({_literal(CALL_ID)} ID)? {_literal(ARGUMENTS)} {arguments}"
    if form.layout is Layout.CHANNEL:
        return f"{_literal(f'{CHANNEL}commentary to=functions.{name} {CONSTRAIN}json{MESSAGE}')} {arguments}"
    key = "parameters" if form.layout is Layout.BARE else "arguments"
    identity = rf'("," {_key("id")} "\"" ID "\"")?' if form.short_ids else ""
    return f'"{{" {_key("name")} {_literal(_literal(name))} "," {_key(key)} {arguments} {identity} "}}"'


def _tagged_rules(shape: Shape, *, must_call: bool) -> list[str]:
    form, rules = shape.calls, []
    if form and not (must_call or shape.is_json):
        # Any text, until it opens a call. It must not swallow thinking, in which openers mean nothing.
        taken = [*(["{"] if form.layout is Layout.BARE else []), *(shape.thinking[:1] if shape.thinking else [])]
        rules += [
            f"TEXT: ANY & ~(SPACES {_either(taken)} ANY)" if taken else "TEXT: ANY",
            f"opened[lazy]: TEXT {_either(form.openers)}",
            f"body: TEXT | opened calls{' | SPACE? calls' if form.layout is Layout.BARE else ''}",
        ]
    else:
        bodies = [] if must_call else ["answer"]
        if form:
            bodies.append(f"{_either(form.openers)}{'?' if form.layout is Layout.BARE else ''} calls")
        rules.append(f"body: SPACE? ({' | '.join(bodies)})")
    if not shape.thinking:
        return [*rules, "start: body"]
    opening, closing = map(_literal, shape.thinking)
    if shape.is_thinking:
        return [*rules, f"thought[lazy]: ANY {closing}", "start: thought body"]
    return [*rules, f"thought[lazy]: ANY {closing}", f"start: (SPACE? {opening} thought)? body"]


def _channel_rules(shape: Shape, *, must_call: bool) -> list[str]:
    final = _literal(f"{CHANNEL}final{MESSAGE}")
    bodies = ["calls"] if shape.calls else []
    if not must_call:
        json_final = _literal(f"{CHANNEL}final {CONSTRAIN}json{MESSAGE}")
        bodies.append(f"({final} | {json_final}) answer" if shape.is_json else f"{final} TEXT")
    return [
        f"TEXT: ANY & ~(ANY {_literal(END)} ANY)",
        f"thought[lazy]: ANY {_literal(END)}",
        f"start: ({_literal(f'{CHANNEL}analysis{MESSAGE}')} thought {_literal(f'{START}assistant')})? body",
        f"body: {' | '.join(bodies)}",
    ]
