"""The converter can succeed, and yet give a model that computes something else. These checks read no weights."""

from pathlib import Path

import llama_cpp

from baton_worker.conversion.converter import INSTEAD, Converter
from baton_worker.conversion.source import Source
from baton_worker.engine.backend import ModelError
from baton_worker.fast.files import read_model
from baton_worker.fast.model import Model, outline_model
from baton_worker.fast.tokenizer import GgufTokenizer

# Plain text only: the two libraries are known to differ over runs of white space and rare scripts.
_PROBE = "The operator carried 2,048 files through the gate.\nThey're interesting, aren't they? (Yes: café!)"


def reconcile(name: str, source: Source, converter: Converter, path: Path) -> list[str]:
    """Refuses a header that cannot be right, mends what it can, and gives a note of each difference that is left."""
    try:
        outline = outline_model(read_model(path))
    except ModelError as error:
        reason = str(error).replace(str(path), "the result").split(". ")[0]
        raise ModelError(f"{name} cannot be converted: {reason}. {INSTEAD}") from error
    return _compare_tokenizers(name, source, GgufTokenizer(outline)) + keep_within_window(source, converter, outline)


def keep_within_window(source: Source, converter: Converter, outline: Model) -> list[str]:
    window = min(filter(None, source.windows), default=0)
    # Up to the window's length, a model with one and a model without it are the same.
    if 0 < window < llama_cpp.llama_model_n_ctx_train(outline.handle) and not llama_cpp.llama_model_n_swa(
        outline.handle
    ):
        converter.limit_context(window)
        return [f"llama.cpp has no sliding window for this architecture, so its context is {window:,} tokens."]
    return []


def _compare_tokenizers(name: str, source: Source, converted: GgufTokenizer) -> list[str]:
    original = source.tokenizer
    embeds = bool(source.embedding_keys)  # then the tokens around a text are part of every vector
    expected, found = (each.encode(_PROBE, parse_special=False, add_special=embeds) for each in (original, converted))
    if expected != found:
        lacks_scores = original.vocabulary.strips_leading_space and not (source.folder / "tokenizer.model").exists()
        remedy = "If it was published with a tokenizer.model, import it again with that. " * lacks_scores
        raise ModelError(
            f"llama.cpp would split text into other tokens than {name} was trained on, which degrades every answer. "
            f"{remedy}{INSTEAD}"
        )
    if embeds:
        return []
    notes = []
    stop_ids = {token for token in original.vocabulary.stop_ids if token < original.vocabulary.size}
    if lost := sorted(stop_ids - converted.vocabulary.stop_ids):
        spellings = ", ".join(repr(original.spelling(token).decode(errors="replace")) for token in lost)
        notes.append(f"Unlike {name}, it does not end an answer at {spellings}. Give that as a request's `stop`.")
    if original.vocabulary.chat_template not in (None, converted.vocabulary.chat_template):
        notes.append(f"The converter gave it another chat template than {name}'s.")
    return notes
