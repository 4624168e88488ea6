"""Writes a node's state to a backup, and makes a node from one."""

import contextlib
import shutil
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

from baton_agent.coordinator.state import DesiredState
from baton_agent.durable import DRAFT_PREFIX, sync
from baton_agent.errors import BatonError
from baton_agent.keys import keyring
from baton_agent.mesh import credentials
from baton_agent.models.files import Meter, Progress, writing_to
from baton_agent.models.names import is_valid
from baton_agent.models.record import RECORD, read_record
from baton_agent.models.store import FILES, Store
from baton_agent.node.folder import PRIVATE, StateFolder
from baton_agent.state import archive, formats
from baton_agent.state.contents import CREDENTIALS, DATABASE, JOURNAL, NODE_FILES, node_files
from baton_agent.state.stamp import Stamp, change, read_stamp, taking_turns
from baton_contract import RELEASE


@dataclass(frozen=True)
class Restored:
    header: archive.Header
    node: credentials.Credentials
    absent_models: list[str]
    # The store had models of these names already.
    untouched_models: list[str]
    set_aside: Path | None


def _node_id(state: StateFolder) -> str:
    if (held := credentials.load(state.mesh)) is None:
        raise BatonError(f"No node has run in {state.root}, so there is nothing to back up. Check BATON_STATE.")
    return held.node.id


def refuse_to_overwrite(state: StateFolder, path: Path) -> None:
    """Only this node's own backup may be replaced. Another's may be the last copy of a coordinator's keys."""
    own = _node_id(state)
    if not path.exists():
        return
    header = None
    if path.is_file():
        with contextlib.suppress(BatonError), archive.reading(path) as reader:
            header = reader.header
    if header is None or header.node_id != own:
        fault = "is the backup of another node" if header else "is not a backup that this version can read"
        raise BatonError(f"{path} exists, and {fault}. Give -o the name of a new file.")


def back_up(state: StateFolder, output: IO[bytes], progress: Progress, *, with_models: bool) -> archive.Header:
    """A running node replaces each file whole, and starts from any mixture of them, as it must after a power cut."""
    store = Store(state.models)
    header = archive.Header(
        state_format=formats.FORMAT,
        release=RELEASE,
        node_id=_node_id(state),
        made_s=time.time(),
        models=store.names(),
        has_models=with_models,
    )
    with archive.writing(output, header) as writer:
        for name in node_files(state.root):
            if name == DATABASE:
                writer.add_bytes(name, DesiredState(state).snapshot())
            elif name != JOURNAL:
                writer.add_bytes(name, (state.root / name).read_bytes())
        for name in header.models if with_models else ():
            _add_model(writer, store, name, progress)
    return header


def _add_model(writer: archive.Writer, store: Store, name: str, progress: Progress) -> None:
    with store.changing(name, progress):  # so that nothing removes or replaces it meanwhile
        folder = store.folder / name
        record = read_record(folder)
        if damage := store.evident_damage(name, record):
            raise BatonError(damage)
        writer.add_bytes(f"models/{name}/{RECORD}", (folder / RECORD).read_bytes())
        meter = Meter(progress, f"Backing up {name}", record.size_bytes)
        for file, facts in record.files.items():
            if writer.add_file(f"models/{name}/{FILES}/{file}", folder / FILES / file, meter) != facts.sha256:
                raise BatonError(
                    f"{folder / FILES / file} has changed since it was stored. Import {name} again to repair it."
                )


def restore(state: StateFolder, path: Path, progress: Progress, *, replaces: bool) -> Restored:
    """Nothing changes until the whole file has proved sound. A model that the store already has stays as it is."""
    root, store = state.root, Store(state.models)
    with archive.reading(path) as reader, formats.stopped(state, "A backup is to be restored there"):
        if node_files(root) and not replaces:
            raise BatonError(
                f"{root} already holds a node's keys. Add --replace to set them aside, "
                "or set BATON_STATE to another folder."
            )
        draft = root / f"{DRAFT_PREFIX}restore"
        with contextlib.ExitStack() as stack:
            shutil.rmtree(draft, ignore_errors=True)
            stack.callback(shutil.rmtree, draft, ignore_errors=True)
            draft.mkdir(PRIVATE)
            new = [name for name in reader.header.models if is_valid(name) and not store.find(name)]
            stagings = {
                name: stack.enter_context(store.changing(name, progress)) for name in new if reader.header.has_models
            }
            with writing_to(store.folder if stagings else root):
                meter = Meter(progress, f"Reading {path.name}", path.stat().st_size)
                reader.unpack(lambda name: _place(name, draft, stagings), meter)
            if CREDENTIALS not in node_files(draft):
                raise archive.Damaged("it holds no node's keys")
            for name, staging in stagings.items():
                for each in (*staging.rglob("*"), staging):
                    sync(each)
                staging.rename(store.folder / name)
                sync(store.folder)
            aside = _take_over(root, draft, reader.header.state_format)
    formats.bring_up_to_date(state)
    with formats.stopped(state, "The invites in the backup are to be withdrawn"):
        node = credentials.note_restored(state.mesh, reader.header.made_s)
        if aside:
            keyring.recall(state, StateFolder(aside), node.node.id)
    untouched = [name for name in reader.header.models if name not in new]
    return Restored(reader.header, node, [name for name in new if name not in stagings], untouched, aside)


def _place(name: str, draft: Path, stagings: dict[str, Path]) -> Path | None:
    match name.split("/", 2):
        case ["models", model, rest]:
            return stagings[model] / rest if model in stagings else None
        case _ if name in NODE_FILES:
            return draft / name
    raise archive.Damaged(f"it holds {name!r}")


def _take_over(root: Path, draft: Path, state_format: int) -> Path | None:
    with taking_turns(root):
        aside = formats.set_aside(root, "restore") if node_files(root) else None
        if aside:
            for kept in formats.kept_copies(root):  # or a rollback would bring the former node back
                kept.rename(aside / kept.name)
        stamp = replace(read_stamp(root) or Stamp(state_format), format=state_format)
        change(root, stamp, {name: draft / name for name in node_files(draft)}, node_files(root))
    return aside
