"""What giving text alone to a multimodal model takes."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from baton_worker.engine.backend import Vocabulary
from baton_worker.engine.confined.child import Exhausted, Failed
from baton_worker.engine.refusal import Refused

type Turns = list[dict[str, Any]]

# Gemma 3's and Mistral's. They are known by their spelling, since a GGUF does not say which they are.
_IMAGE_TOKENS = ("<start_of_image>", "<image_soft_token>", "<end_of_image>", "[IMG]", "[IMG_BREAK]", "[IMG_END]")
_READS_PARTS = re.compile(r"""['"]text['"]|\.text\b""")
_SAMPLE_ROLES = (("user", "assistant", "user"), ("system", "user"))


def refuse_images(tokens: Iterable[int], vocabulary: Vocabulary, param: str) -> None:
    """Such a token marks where an image's features go. Without them, the model would describe a picture of its own."""
    known = {
        names[text]: text for names in (vocabulary.special, vocabulary.added) for text in _IMAGE_TOKENS if text in names
    }
    if found := known.keys() & tokens:
        raise Refused(
            f"The prompt has the token {known[min(found)]}, which stands for an image, and Baton gives a model only "
            "text. Remove it.",
            param=param,
        )


def in_parts(turns: Turns) -> Turns:
    return [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]


def needs_parts(source: str, render: Callable[[Turns], str]) -> bool:
    """Whether a template fails on a message whose content is a string, or drops it, and shows a list of parts."""
    if not _READS_PARTS.search(source):
        return False
    for roles in _SAMPLE_ROLES:
        words = [f"qzword{number}" for number in range(len(roles))]
        turns = [{"role": role, "content": word} for role, word in zip(roles, words, strict=True)]
        if not _shows(render, turns, words) and _shows(render, in_parts(turns), words):
            return True
    return False


def _shows(render: Callable[[Turns], str], turns: Turns, words: Sequence[str]) -> bool:
    try:
        text = render(turns)
    except Exhausted:
        raise
    except Failed:
        return False
    # A template that takes a list for a string prints it as Python would.
    return all(word in text and repr(word) not in text for word in words)
