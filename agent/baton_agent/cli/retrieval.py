"""`baton import NAME --from-cluster`. The node gathers the files, and they then enter the store as any others do."""

import json
import shutil
from pathlib import Path
from typing import Any

from baton_agent.cli import client
from baton_agent.errors import BatonError
from baton_agent.models import names
from baton_agent.models.files import Progress
from baton_agent.models.importing import Arrival
from baton_agent.models.record import Base
from baton_agent.models.store import Store, StoredModel
from baton_agent.node.folder import StateFolder


def import_from_cluster(state: StateFolder, name: str, progress: Progress) -> StoredModel:
    store = Store(state.models)
    with store.changing(names.checked(name), progress) as staging:
        before = Arrival(store, store.find(name) or name, staging, progress)
        if not (held := before.held()) or before.damage:
            found = _gather(state, name, held.content if held else None, progress)
            base = Base(name=found["base"], content=found["base_content"]) if found["base"] else None
            arrival = before if held else Arrival(store, store.find(name) or found["name"], staging, progress, base)
            folder = Path(found["folder"])
            path = min((each for each in folder.iterdir() if each.suffix.lower() == ".gguf"), default=folder)
            origin = held.source if held else "cluster"
            arrival.take(path, origin=origin, content=found["content"], created=found["created"])
        shutil.rmtree(store.downloads(name), ignore_errors=True)
    return store.get(name, progress)


def _gather(state: StateFolder, name: str, content: str | None, progress: Progress) -> dict[str, Any]:
    with (
        client.connect(state) as node,
        node.stream("POST", "/control/gather", json={"name": name, "content": content}) as response,
    ):
        for event in map(json.loads, client.checked(response).iter_lines()):
            if "error" in event:
                raise BatonError(f"{name} was not imported: {event['error'].rstrip('.')}.")
            if "folder" in event:
                return dict(event)
            progress(f"Copying {name}", event["done"], event["total"])
    raise BatonError(f"The node stopped while it copied {name}. Once it runs again, the same command resumes.")
