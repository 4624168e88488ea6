"""What `baton models` says of a store. It reads no model file, so that a listing is always quick."""

from typing import Any

from baton_agent.errors import BatonError
from baton_agent.models.record import read_record
from baton_agent.models.store import Store
from baton_contract.worker_pb2 import Format


def summarise(store: Store) -> list[dict[str, Any]]:
    return [{"name": name} | _facts(store, name) for name in store.names()]


def _facts(store: Store, name: str) -> dict[str, Any]:
    try:
        record = read_record(store.folder / name)
    except BatonError as error:
        return {"problem": str(error)}
    manifest = record.manifest
    return {
        "format": Format.Name(manifest.format).removeprefix("FORMAT_").lower(),
        "architecture": manifest.architecture,
        "layers": len(manifest.cpu.layer_bytes),
        "max_context_tokens": manifest.max_context_tokens,
        "has_chat_template": manifest.has_chat_template,
        "embeds": manifest.embeds,
        "size_bytes": record.size_bytes,
        "created": record.created,
        "digest": record.digest,
        "content": record.content,
        "problem": store.evident_damage(name, record),
    }
