"""Lets the service use a store outside its state folder, where neither its user nor its unit may write unasked."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from baton_agent.durable import replace_file
from baton_agent.errors import BatonError
from baton_agent.service import account, layout, setup
from baton_agent.state import volume
from baton_agent.state.volume import FOLDERS, MARK

# The unit has folders of its own in their place.
_HIDDEN = ("/tmp", "/var/tmp")


@contextlib.contextmanager
def granting(root: Path, place: Path, *, with_contents: bool) -> Iterator[None]:
    """Makes the folder, and for the service gives it to that user. Whichever is left empty goes again."""
    is_new, former = not place.exists(), volume.place_of(root)
    try:
        if layout.is_services(root):
            _give_to_service(root, place, with_contents=with_contents)
        else:
            _make(place)
        yield
    finally:
        own_id = os.geteuid()
        with account.as_operator():
            for folder in {former, *[place] * is_new} - {root, volume.place_of(root)}:
                with contextlib.suppress(OSError):
                    if folder.stat().st_uid == own_id or folder == place:
                        folder.rmdir()


def tell_systemd(root: Path, place: Path) -> None:
    """`place` is what the operator typed. The service's user can write the store's record, so that is never used."""
    if not layout.is_services(root):
        return
    with account.as_operator():
        _require_root(place)
        if place == root:
            layout.STORE_DROP_IN.unlink(missing_ok=True)
        else:
            name = str(place).replace("%", "%%")
            text = f'[Unit]\nRequiresMountsFor="{name}"\n\n[Service]\nReadWritePaths="-{name}"\n'
            setup.make_folder(layout.STORE_DROP_IN.parent)
            replace_file(layout.STORE_DROP_IN, f"# Written by `baton store`.\n{text}".encode())
            layout.STORE_DROP_IN.chmod(0o644)
        setup.systemctl("daemon-reload")


def _make(place: Path) -> None:
    try:
        place.mkdir(0o700, exist_ok=True)
    except OSError as error:
        raise BatonError(f"Cannot make {place}: {error.strerror}. Name a folder that you can write to.") from error


def _give_to_service(root: Path, place: Path, *, with_contents: bool) -> None:
    if place != root and (any(map(place.is_relative_to, _HIDDEN)) or re.search(r'[^ -~]|["\\]', str(place))):
        raise BatonError(
            f"The service cannot use {place}. Name a folder outside {' and '.join(_HIDDEN)}, whose path is plain "
            "ASCII with no quotation mark or backslash."
        )
    with account.as_operator():
        _require_root(place)
        _make(place)
        ids = account.user().pw_uid, account.user().pw_gid
        # A folder that has other uses keeps its owner.
        if {path.name for path in place.iterdir()} <= {"lost+found", *((MARK, *FOLDERS) if with_contents else ())}:
            os.chown(place, *ids)
        if with_contents and (place / MARK).is_file():  # on another host, the user had another id
            os.chown(place / MARK, *ids, follow_symlinks=False)
            for top in (place / name for name in FOLDERS if (place / name).is_dir()):
                for _, _, files, folder in os.fwalk(top):
                    for name in (".", *files):
                        os.chown(name, *ids, dir_fd=folder, follow_symlinks=False)
    if not os.access(place, os.W_OK | os.X_OK):  # which leaves out the capability that root's commands keep
        raise BatonError(
            f"The user {layout.USER} cannot write to {place}. Name a new or empty folder, inside folders that every "
            "user may enter."
        )


def _require_root(place: Path) -> None:
    if os.geteuid() != 0:
        raise BatonError(f"Only root can let the service write to {place}. Run `sudo baton store {place}`.")
