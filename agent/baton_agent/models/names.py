"""A model's name is both a folder in the store and an id in the API."""

import re
import unicodedata
from pathlib import Path

from baton_agent.errors import BatonError

LONGEST_NAME = 96
GGUF_ENDING = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE)


def is_valid(name: str) -> bool:
    return len(name) <= LONGEST_NAME and re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]*", name) is not None


def checked(name: str) -> str:
    if not is_valid(name):
        raise BatonError(
            f"{name!r} cannot be a model's name. Use up to {LONGEST_NAME} ASCII letters, digits, dots, hyphens and "
            f"underscores, starting with a letter or a digit, as in --name {made_valid(name)}."
        )
    return name


def made_valid(text: str) -> str:
    plain = "".join(part for part in unicodedata.normalize("NFKD", text) if not unicodedata.combining(part))
    return re.sub(r"-*[^A-Za-z0-9._-][^A-Za-z0-9._]*", "-", plain).strip("._-")[:LONGEST_NAME] or "model"


def default_name(path: Path) -> str:
    """The name for the model at an absolute path."""
    if path.suffix.lower() in (".safetensors", ".json"):
        path = path.parent
    repository = path.parent.parent.name
    if path.parent.name == "snapshots" and repository.startswith("models--"):
        return made_valid(repository.rpartition("--")[2])
    return made_valid(GGUF_ENDING.sub("", path.name))
