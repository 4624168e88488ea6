"""Gives the store another place. The old one is deleted only once the new one has been read back and committed to."""

import contextlib
import errno
import hashlib
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from baton_agent.durable import sync
from baton_agent.errors import BatonError
from baton_agent.models.files import SPARE_DISK_BYTES, Meter, Progress, occupied_bytes, quietly, read_chunks, writing_to
from baton_agent.node.folder import PRIVATE, StateFolder
from baton_agent.paths import expanded
from baton_agent.service import storage
from baton_agent.sizes import format_bytes
from baton_agent.state import formats, volume
from baton_agent.state.stamp import taking_turns
from baton_agent.state.volume import ARRIVING, FOLDERS, MARK, Record, StoreMissing

FSTAB = Path("/etc/fstab")
_WHY = "Its store is to be moved"


def choose(state: StateFolder, wanted: Path) -> None:
    """For --store and BATON_STORE. A setting that was mistyped or left behind must not set a hundred GB moving."""
    place, now = expanded(wanted).resolve(), volume.place_of(state.root).resolve()
    if place == now:
        return
    if size_bytes := held_bytes(state.root):
        raise BatonError(
            f"The store is in {now}, and holds {format_bytes(size_bytes)}, but --store or BATON_STORE names {place}. "
            f"Move it there with `baton store {place}`, or change the setting."
        )
    move(state, place, quietly)


def held_bytes(root: Path) -> int:
    """What the store takes on its disk."""
    return occupied_bytes(_files(root))


def move(state: StateFolder, wanted: Path, progress: Progress, *, takes_over: bool = False) -> None:
    """If `wanted` already holds a store, the node takes to that one, and its own must be empty or missing."""
    root, place = state.root.resolve(), expanded(wanted).resolve()
    with taking_turns(root):
        if place != volume.place_of(root) or takes_over:
            _refuse_if_unfit(root, place)
            with formats.stopped(state, _WHY), storage.granting(root, place, with_contents=takes_over):
                signs = (*FOLDERS, MARK) if takes_over else FOLDERS
                if place != root and any(os.path.lexists(place / name) for name in signs):
                    _adopt(root, place, takes_over=takes_over)
                else:
                    _carry(root, place, progress)
        volume.require(root)
        storage.tell_systemd(root, place)


def forget(state: StateFolder) -> None:
    with taking_turns(state.root), formats.stopped(state, "Its store is to be forgotten"):
        try:
            volume.require(state.root)
        except StoreMissing:
            volume.forget(state.root)
            storage.tell_systemd(state.root, state.root)
            return
    raise BatonError(f"The store in {volume.place_of(state.root)} is not missing. `baton store DIR` moves it.")


def _refuse_if_unfit(root: Path, place: Path) -> None:
    for mount_point in _expected_mounts():
        if place.is_relative_to(mount_point) and not _is_mounted(mount_point):
            raise BatonError(f"{FSTAB} has a volume for {mount_point}, which is not mounted. Mount it first.")
    if not place.parent.is_dir() or (place.exists() and not place.is_dir()):
        raise BatonError(f"{place} is not a folder, nor a new name in one. Check the path, and that it is mounted.")
    for folder in (root / name for name in FOLDERS):
        if place.is_relative_to(folder.resolve()):
            raise BatonError(f"{place} lies inside the store. Name a folder outside {folder.resolve()}.")
        if folder.is_mount():
            raise BatonError(f"A volume is mounted on {folder}, so that cannot be moved. Mount it elsewhere first.")


def _expected_mounts() -> list[Path]:
    with contextlib.suppress(OSError):
        return _mount_points(FSTAB)
    return []


def _is_mounted(mount_point: Path) -> bool:
    """`Path.is_mount` misses a folder that is bound to another of its own file system."""
    return mount_point.is_mount() or mount_point in _mount_points(Path("/proc/self/mounts"))


def _mount_points(table: Path) -> list[Path]:
    rows = (line.split() for line in table.read_bytes().splitlines() if not line.lstrip().startswith(b"#"))
    names = (re.sub(rb"\\([0-3][0-7]{2})", lambda code: bytes([int(code[1], 8)]), row[1]) for row in rows if row[1:])
    return [Path(os.fsdecode(name)) for name in names if name.startswith(b"/")]


def _adopt(root: Path, place: Path, *, takes_over: bool) -> None:
    """The store that is there is this node's own under a new path, or else it is taken from the node that had it."""
    record = volume.read_record(root)
    try:
        mark = volume.read_mark(place)
    except StoreMissing:
        if not takes_over:
            raise
        mark = volume.Mark("", str(root), "")
    if mark is None:
        raise BatonError(f"{place} already has one of {', '.join(FOLDERS)}, and is no store. Name a new folder in it.")
    is_own = record is not None and record.id == mark.id
    if not is_own and not takes_over:
        raise _in_use(place, mark)
    if place != volume.place_of(root) and (size_bytes := held_bytes(root)):
        raise BatonError(
            f"{place} already holds a store, and this node's in {volume.place_of(root)} holds "
            f"{format_bytes(size_bytes)}. Two cannot be merged. Name a new folder, or remove this node's models first."
        )
    with contextlib.ExitStack() as stack:
        if (other := Path(mark.state)).resolve() != root and (other / "node.lock").exists():
            stack.enter_context(formats.stopped(StateFolder(other), "Its store is to be taken over"))
        _commit(root, place, mark.id if is_own else secrets.token_hex(16), former=root)


def _in_use(place: Path, mark: volume.Mark) -> BatonError:
    return BatonError(
        f"{place} is the store of the node in {mark.state} on {mark.host}, and two nodes cannot share one. Name "
        f"another folder. If that node is gone, `baton store {place} --take-over` gives this one its models."
    )


def _carry(root: Path, place: Path, progress: Progress) -> None:
    volume.require(root)
    (root / FOLDERS[0]).mkdir(PRIVATE, exist_ok=True)
    # Another node that is moving its store here holds this turn, and has left its mark by the end of it.
    with taking_turns(place) if place != root else contextlib.nullcontext(), volume.pinned(root, alone=True):
        if (mark := volume.read_mark(place)) and mark.state != str(root):
            raise _in_use(place, mark)
        former, store_id = volume.place_of(root), secrets.token_hex(16)
        try:
            with writing_to(place):
                _copy_all(root, place / ARRIVING, progress)
            _commit(root, place, store_id, former)
        except BaseException:
            if not ((record := volume.read_record(root)) and record.id == store_id) and volume.place_of(root) == former:
                shutil.rmtree(place / ARRIVING, ignore_errors=True)
                (place / MARK).unlink(missing_ok=True)
            raise


def _commit(root: Path, place: Path, store_id: str, former: Path) -> None:
    """What the store left in the state folder is then deleted, and so is what it left in `former`."""
    if place != root:
        with writing_to(place):
            volume.write_mark(place, root, store_id)
    new_place, former_place = (None if each == root else str(each) for each in (place, former))
    volume.write_record(root, Record(new_place, store_id, is_moving=True, former_place=former_place))
    volume.finish_move(root)


def _files(root: Path) -> Iterator[Path]:
    for name in FOLDERS:
        for folder, _, files in os.walk(root / name):
            yield from (Path(folder, file) for file in files)


def _copy_all(root: Path, target: Path, progress: Progress) -> None:
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir(PRIVATE)
    _try_features(target)
    size_bytes = held_bytes(root)
    is_same_volume = target.stat().st_dev == (root / FOLDERS[0]).stat().st_dev
    if not is_same_volume and (free_bytes := shutil.disk_usage(target).free) < size_bytes + SPARE_DISK_BYTES:
        raise BatonError(
            f"The store holds {format_bytes(size_bytes + SPARE_DISK_BYTES, round_up=True)}, and {target.parent} has "
            f"{format_bytes(free_bytes)} free. Nothing was moved. Name a larger volume, or remove a model first."
        )
    meter = Meter(progress, f"Copying the store to {target.parent}, and reading it back", size_bytes)
    for name in FOLDERS:
        if (root / name).exists():
            _copy_folder(root / name, target / name, meter)
        (target / name).mkdir(exist_ok=True)
        (target / name).chmod(PRIVATE)
    sync(target)
    sync(target.parent)


def _try_features(folder: Path) -> None:
    """FAT and exFAT have no links, which a conversion needs, and no holes, so a slice would take a model's space."""
    try:
        (folder / "trial").symlink_to(".")
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS):
            raise
        raise BatonError(
            f"The file system of {folder.parent} has no symbolic links, which a store needs. Use ext4, XFS or btrfs."
        ) from error
    (folder / "trial").unlink()


def _copy_folder(source: Path, target: Path, meter: Meter) -> None:
    """Times are kept, since by them the store knows that a model has not changed."""
    target.mkdir()
    for path in source.iterdir():
        if path.is_symlink():
            (target / path.name).symlink_to(path.readlink())
        elif path.is_dir():
            _copy_folder(path, target / path.name, meter)
        else:
            try:
                (target / path.name).hardlink_to(path)
            except OSError:
                _copy_file(path, target / path.name, meter)
    shutil.copystat(source, target)
    sync(target)


def _copy_file(source: Path, target: Path, meter: Meter) -> None:
    extents, written, found = _extents(source), hashlib.sha256(), hashlib.sha256()
    with target.open("xb") as file:
        for start, end in extents:
            file.seek(start)
            for chunk in read_chunks(source, start, end):
                file.write(chunk)
                written.update(chunk)
                meter.advance(len(chunk) // 2)
        file.truncate(source.stat().st_size)
        file.flush()
        shutil.copystat(source, target)
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)  # so that it is the disk that is read
    for start, end in extents:
        for chunk in read_chunks(target, start, end):
            found.update(chunk)
            meter.advance(len(chunk) // 2)
    if found.digest() != written.digest():
        raise BatonError(f"{target} did not read back as it was written. Nothing was moved. Check that disk.")


def _extents(path: Path) -> list[tuple[int, int]]:
    """The parts of a file that are no holes."""
    extents: list[tuple[int, int]] = []
    end = 0
    with path.open("rb", buffering=0) as file:
        while True:
            try:
                start = file.seek(end, os.SEEK_DATA)
            except OSError as error:
                if error.errno == errno.ENXIO:
                    return extents
                raise
            extents.append((start, end := file.seek(start, os.SEEK_HOLE)))
