"""What `baton models` says of a store. It reads no model file, so that a listing is always quick."""

from collections.abc import Mapping, Sequence
from typing import Any

from baton_agent.errors import BatonError
from baton_agent.models.record import Base, read_record
from baton_agent.models.store import Store
from baton_contract.worker_pb2 import Format, Manifest


def summarise(store: Store) -> list[dict[str, Any]]:
    return [{"name": name} | _facts(store, name) for name in store.names()]


def refuse_if_needed(name: str, entries: Sequence[Mapping[str, Any]]) -> None:
    """Refuses to let a model go while any of these is its adapter, unless they have its files under another name."""
    others = [entry for entry in entries if entry["name"].lower() != name.lower()]
    lost = {entry.get("content") for entry in entries} - {None, *(entry.get("content") for entry in others)}
    if adapters := sorted({entry["name"] for entry in others if entry.get("base_content") in lost}):
        raise BatonError(
            f"{name} is the base of {', '.join(adapters)}, which cannot run without it. Remove every such adapter "
            f"first. `baton export {adapters[0]} -o DIR` keeps a copy."
        )


def describe(manifest: Manifest, base: Base | None) -> dict[str, Any]:
    return {
        "format": Format.Name(manifest.format).removeprefix("FORMAT_").lower(),
        "architecture": manifest.architecture,
        "layers": len(manifest.cpu.layer_bytes),
        "max_context_tokens": manifest.max_context_tokens,
        "has_chat_template": manifest.has_chat_template,
        "embeds": manifest.embeds,
        "base": base and base.name,
        "base_content": base and base.content,
    }


def _facts(store: Store, name: str) -> dict[str, Any]:
    try:
        record = read_record(store.folder / name)
    except BatonError as error:
        return {"problem": str(error)}
    return describe(record.manifest, record.base) | {
        "size_bytes": record.size_bytes,
        "created": record.created,
        "digest": record.digest,
        "content": record.content,
        "problem": store.evident_damage(name, record),
    }
