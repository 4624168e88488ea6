"""`baton chat`: one answer, or a conversation."""

import contextlib
import importlib
import json
import math
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, TextIO
from urllib.parse import quote

import httpx
import typer

from baton_agent.cli.client import QUICK_S, checked, connect
from baton_agent.cli.extract import text_of
from baton_agent.cli.terminal import printable, say
from baton_agent.documents.naming import framed
from baton_agent.errors import BatonError
from baton_agent.node.folder import StateFolder

# Far beyond any context. It only stops an endless pipe.
LONGEST_PIPED_BYTES = 32_000_000

type Messages = list[dict[str, str]]


def chat(
    name: Annotated[str, typer.Argument(metavar="NAME", help="A deployed model.")],
    prompt: Annotated[str | None, typer.Argument(metavar="[PROMPT]", help="What to ask.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    files: Annotated[
        list[Path] | None,
        typer.Option("--file", "-f", metavar="FILE", readable=False, help="A PDF or text file to attach. Repeatable."),
    ] = None,
    temperature: Annotated[float | None, typer.Option(help="0 always picks the likeliest token.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The most tokens in an answer.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
) -> None:
    """Talk to a deployed model. With no PROMPT, read one from a pipe, or start a conversation on a terminal."""
    if temperature is not None and not math.isfinite(temperature):
        raise BatonError(f"--temperature cannot be {temperature}. Give a number from 0 to 2.")
    # Before root becomes the service's user, who may not be able to read them.
    documents = "".join(f"{framed(path.name, text_of(path))}\n" for path in files or ())
    settings = {"stream": True, "temperature": temperature, "max_tokens": max_tokens, "seed": seed}
    request: dict[str, Any] = {key: value for key, value in settings.items() if value is not None}
    opening = [] if system is None else [_message("system", system)]
    if prompt is None and not sys.stdin.isatty():
        prompt = _piped()
    question = None if prompt is None else _message("user", documents + prompt)
    with connect(StateFolder.locate()) as client:
        request["model"] = _as_deployed(client, name)
        if question:
            _answer(client, request, [*opening, question])
        else:
            _converse(client, request, opening, documents)


def _as_deployed(client: httpx.Client, name: str) -> str:
    """Commands take a name in any letter case, and the API takes it exactly."""
    deployed = [model["id"] for model in checked(client.get("/v1/models", timeout=QUICK_S)).json()["data"]]
    return next((each for each in deployed if each.lower() == name.lower()), name)


def _message(role: str, content: str) -> dict[str, str]:
    try:
        content.encode()
    except UnicodeEncodeError as error:
        raise BatonError(f"The {role} message is not UTF-8 text. Convert it, with iconv for instance.") from error
    return {"role": role, "content": content}


def _piped() -> str:
    data = sys.stdin.buffer.read(LONGEST_PIPED_BYTES + 1)
    if len(data) > LONGEST_PIPED_BYTES:
        raise BatonError(f"The prompt on standard input is over {LONGEST_PIPED_BYTES:,} bytes. Send a part of it.")
    text = data.decode("utf-8-sig", "surrogateescape").replace("\r\n", "\n").rstrip("\n")
    if not text.strip():
        raise BatonError("There is no prompt. Give one after the model's name, or on standard input.")
    return text


def _converse(client: httpx.Client, request: dict[str, Any], opening: Messages, documents: str) -> None:
    """The documents go with the first question, and again after each /new."""
    checked(client.get(f"/v1/models/{quote(request['model'], safe='')}", timeout=QUICK_S))
    # Loading it gives `input` line editing, and lifts the terminal's limit of 4,095 bytes a line.
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")
    say("Ctrl-D ends the conversation, Ctrl-C stops an answer, and /new starts afresh.")
    history = opening
    for line in _typed_lines():
        if line.strip() == "/new":
            history = opening
            continue
        # A turn that fails or is stopped is forgotten, and the conversation goes on.
        try:
            asked = [*history, _message("user", documents + line if history is opening else line)]
            history = [*asked, _message("assistant", _answer(client, request, asked))]
        except KeyboardInterrupt:
            say("[stopped]")
        except BatonError as error:
            say(f"Error: {error}")


def _typed_lines() -> Iterator[str]:
    while True:
        try:
            if sys.stdout.isatty():
                line = input("> ")
            else:
                print("> ", end="", file=sys.stderr, flush=True)
                line = input()
        except EOFError:
            print(file=sys.stderr)
            return
        if line.strip():
            yield line


def _answer(client: httpx.Client, request: dict[str, Any], messages: Messages) -> str:
    """Prints the answer as it arrives, and returns it. Thinking can take minutes, so it is shown too, as progress."""
    text, reason, is_thinking = "", None, False
    with client.stream("POST", "/v1/chat/completions", json=request | {"messages": messages}) as response:
        try:
            for choice in _choices(checked(response).iter_bytes()):
                if thought := choice["delta"].get("reasoning_content"):
                    _show(thought if is_thinking else f"[Thinking: {thought.lstrip()}", sys.stderr)
                    is_thinking = True
                if (piece := choice["delta"].get("content") or "") and is_thinking:
                    _show("]\n", sys.stderr)
                    is_thinking = False
                _show(piece, sys.stdout)
                text, reason = text + piece, choice.get("finish_reason") or reason
        finally:
            if is_thinking:
                _show("]\n", sys.stderr)
            if text or reason:
                print(flush=True)
    if reason == "length":
        limit = "--max-tokens or the context" if "max_tokens" in request else "the end of the context"
        say(f"[The answer was cut short by {limit}.]")
    return text


def _show(piece: str, output: TextIO) -> None:
    # A pipe may end at a terminal too.
    print(printable(piece.replace("\r", "")), end="", file=output, flush=True)


def _choices(chunks: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    """Reads server-sent events. Lines are split as bytes, since text has line separators that JSON does not escape."""
    pending = b""
    for chunk in chunks:
        *lines, pending = (pending + chunk).split(b"\n")
        for data in (line.removeprefix(b"data:").strip() for line in lines if line.startswith(b"data:")):
            if data == b"[DONE]":
                return
            event = json.loads(data)
            if "error" in event:
                raise BatonError(event["error"]["message"])
            yield from event["choices"]
    raise BatonError("The answer broke off before its end. See `baton status` and the output of `baton serve`.")
