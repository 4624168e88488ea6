"""Finds the model that an adapter changes. It is known by its content, so it may be stored under any name."""

import contextlib
from pathlib import Path

from baton_agent.errors import BatonError
from baton_agent.models import names
from baton_agent.models.files import Progress
from baton_agent.models.record import Base, Record, read_record
from baton_agent.models.store import Store, StoredModel
from baton_contract.worker_pb2 import FORMAT_GGUF, Manifest


def base_named(store: Store, name: str | None, progress: Progress) -> Base | None:
    """What --base names, if it was given."""
    if name is None:
        return None
    model = store.get(name, progress)
    if kind := _other_kind(model.manifest):
        raise BatonError(f"{model.name} is {kind}. Give --base the safetensors model that the adapter was trained on.")
    return Base(name=model.name, content=model.content)


def base_hinted(store: Store, hint: str) -> Base:
    """The one stored model that was pulled from what the adapter calls its base, or else is named after it."""
    records = _possible_bases(store)
    pulled = [name for name in records if records[name].source.lower().startswith(f"huggingface {hint.lower()}@")]
    namesakes = [name for name in records if hint and name.lower() == names.default_name(Path(hint)).lower()]
    matches = pulled or namesakes
    if len({records[name].content for name in matches}) == 1:
        return Base(name=matches[0], content=records[matches[0]].content)
    said = f"was trained on {hint!r}" if hint else "does not say what it was trained on"
    held = f"This host stores {', '.join(matches or records)}." if records else "Import or pull that model here first."
    raise BatonError(f"This is an adapter, which {said}. Name that model with --base NAME. {held}")


def find_base(store: Store, base: Base, progress: Progress) -> StoredModel | None:
    """None if this host does not store it."""
    held = [name for name, record in _possible_bases(store).items() if record.content == base.content]
    return store.get(base.name if base.name in held else held[0], progress) if held else None


def _possible_bases(store: Store) -> dict[str, Record]:
    records = {}
    for name in store.names():
        with contextlib.suppress(BatonError):
            records[name] = read_record(store.folder / name)
    return {name: record for name, record in records.items() if not _other_kind(record.manifest)}


def _other_kind(manifest: Manifest) -> str | None:
    if manifest.HasField("adapter"):
        return "an adapter itself"
    if manifest.format == FORMAT_GGUF:
        return "a GGUF, which takes no adapters"
    return "an embedding model" if manifest.embeds else None
