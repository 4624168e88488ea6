"""Sets the service up, and takes it down. This runs from the unpacked tar, which lacks the larger libraries."""

import contextlib
import grp
import importlib.resources
import os
import pwd
import shutil
import subprocess
import time
from pathlib import Path

from baton_agent.durable import replace_file
from baton_agent.errors import BatonError
from baton_agent.service import account, layout
from baton_agent.state import contents, volume

PREFIX = Path("/opt/baton")
# The node goes on starting after this. Only the command stops waiting.
START_WAIT_S = 120

_PACKAGE_FILES = Path("/usr/lib/baton/package")
_WANTED = layout.UNIT.parent / "multi-user.target.wants" / layout.UNIT.name
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_LAST_LINES = 8


def runs_from(prefix: Path) -> bool:
    return layout.is_set_up() and _link_leads_to(prefix / "bin/baton")


def is_packaged() -> bool:
    """Whether dpkg installed the service, and someone else is asking."""
    return _PACKAGE_FILES.exists() and "DPKG_MAINTSCRIPT_PACKAGE" not in os.environ


def check(command: Path) -> None:
    """Refuses, before anything is changed, what `set_up` could not finish."""
    _require_root()
    if layout.is_set_up():
        return
    if os.path.lexists(layout.UNIT):
        raise BatonError(f"{layout.UNIT} exists, and Baton did not write it. Move it, and try again.")
    if os.path.lexists(layout.LINK) and not _link_leads_to(command):
        raise BatonError(f"{layout.LINK} exists, and is not this install's command. Move it, and try again.")


def set_up(command: Path) -> str:
    """Makes the user, the state folder, the settings and the unit, or brings them up to date, and starts the node."""
    check(command)
    _add_user()
    blank_settings = _blank_settings(command)
    account.make_state_folder()
    if not layout.SETTINGS.exists():
        make_folder(layout.SETTINGS.parent)
        replace_file(layout.SETTINGS, blank_settings.encode())
        # It may come to hold an invite. The node must not change its own settings.
        os.chown(layout.SETTINGS, 0, account.user().pw_gid)
        layout.SETTINGS.chmod(0o640)
    if not _link_leads_to(command):
        _point(layout.LINK, command)
    make_folder(_WANTED.parent)
    if not layout.is_set_up():  # an upgrade leaves a disabled service disabled
        _point(_WANTED, layout.UNIT)
    replace_file(layout.UNIT, importlib.resources.files(__package__).joinpath(layout.UNIT.name).read_bytes())
    layout.UNIT.chmod(0o644)
    systemctl("daemon-reload")
    return f"The service's settings are in {layout.SETTINGS}, and its data in {layout.STATE}.\n{restart()}"


def restart() -> str:
    """Says how it went. A node that does not start is no failure of the install, and must not block dpkg."""
    _require_root()
    if not _is_systemd_running():
        return (
            "systemd is not running here, so no node was started or restarted. To start one, run `baton serve` as "
            f"root: it becomes the user {layout.USER}, and reads the service's settings."
        )
    if not _WANTED.is_symlink() and _run("systemctl", "is-active", layout.UNIT.name).returncode != 0:
        return "The service is disabled, and stays so. `systemctl enable --now baton` starts it."
    _run("systemctl", "reset-failed", layout.UNIT.name)  # or the old release's failures would count against this one
    since = f"--since=@{int(time.time())}"
    try:
        started = _run("systemctl", "restart", layout.UNIT.name, limit_s=START_WAIT_S).returncode == 0
    except subprocess.TimeoutExpired:
        return "The service is still finishing its answers, or starting. `journalctl -fu baton` shows how far it is."
    if started:
        return "The service is running. `sudo baton status` shows it."
    _run("journalctl", "--sync")
    lines = _run("journalctl", "--unit=baton", "--output=cat", since).stdout.splitlines()[-_LAST_LINES:]
    return "\n  ".join(["The service did not start. `journalctl -u baton` says:", *lines])


def stop() -> None:
    _require_root()
    systemctl("stop", layout.UNIT.name)


def remove(purge: bool) -> str:
    """Stops the node and removes the unit. `purge` deletes the settings, the data and the user too."""
    _require_root()
    if is_packaged():
        raise BatonError("dpkg installed this Baton. Remove it with `dpkg -r baton`.")
    stop()
    if purge:
        _purge()
    for link in (_WANTED, layout.LINK):
        if link.is_symlink():
            link.unlink()
    layout.UNIT.unlink(missing_ok=True)
    systemctl("daemon-reload")
    if purge and layout.STATE.exists():
        return f"The service is removed, with its settings and its data. {layout.STATE} and its user stay."
    if purge:
        return "The service is removed, with its settings and its data."
    return f"The service is removed. Its settings stay in {layout.SETTINGS}, and its models and keys in {layout.STATE}."


def _purge() -> None:
    with account.as_owner_of(layout.STATE):
        store = volume.place_of(layout.STATE)
        contents.purge(layout.STATE)
    for file in (layout.SETTINGS, layout.STORE_DROP_IN):
        file.unlink(missing_ok=True)
    owned = [store] if store.exists() and store.stat().st_uid == account.user().pw_uid else []
    for folder in (layout.SETTINGS.parent, layout.STORE_DROP_IN.parent, *owned, layout.STATE):
        with contextlib.suppress(OSError):  # it is a link or a mount point, or holds files of the operator's
            folder.rmdir()
    # While anything of the user's remains, its id must not pass to another.
    if not any(folder.exists() for folder in (layout.STATE, *owned)):
        _run("userdel", layout.USER)


def _require_root() -> None:
    if os.geteuid() != 0:
        raise BatonError("Only root can change the service. Run this again with sudo.")


def _add_user() -> None:
    with contextlib.suppress(KeyError):
        pwd.getpwnam(layout.USER)
        return
    try:
        group = f"--gid={grp.getgrnam(layout.USER).gr_gid}"
    except KeyError:
        group = "--user-group"
    shell = shutil.which("nologin", path=_SYSTEM_PATH) or "/bin/false"
    home = ("--home-dir", str(layout.STATE), "--no-create-home")
    _must("useradd", "--system", group, *home, "--shell", shell, "--comment", "Baton", layout.USER)


def _blank_settings(command: Path) -> str:
    """Only the installed command knows its keys. Asking as the service's user proves that this user can run it."""
    result = _run(str(command), "serve", "--print-settings", user=account.user())
    if result.returncode != 0:
        raise BatonError(
            f"The user {layout.USER} cannot run {command}: {result.stdout.strip()}\n"
            f"Install under a --prefix that every user can read, such as {PREFIX}."
        )
    return result.stdout


def make_folder(folder: Path) -> None:
    """Readable by all, whatever root's umask."""
    if not folder.exists():
        make_folder(folder.parent)
        folder.mkdir()
        folder.chmod(0o755)


def _link_leads_to(command: Path) -> bool:
    """Under the prefix /usr it is the command itself, whose link is relative."""
    is_ours = layout.LINK.is_symlink() and layout.LINK.readlink().is_absolute()
    return (layout.LINK.readlink() if is_ours else layout.LINK).parent.resolve() == command.parent.resolve()


def _point(link: Path, target: Path) -> None:
    pending = link.with_name(f".{link.name}.new")
    pending.unlink(missing_ok=True)
    pending.symlink_to(target)
    pending.replace(link)


def _is_systemd_running() -> bool:
    """A chroot may have the host's /run, whose systemd knows nothing of this root."""
    return Path("/run/systemd/system").is_dir() and _run("systemd-detect-virt", "--chroot").returncode != 0


def systemctl(*arguments: str) -> None:
    if _is_systemd_running():
        _must("systemctl", *arguments)


def _must(*command: str) -> None:
    result = _run(*command)
    if result.returncode != 0:
        raise BatonError(f"`{' '.join(command)}` failed: {result.stdout.strip()}")


def _run(
    *command: str, user: pwd.struct_passwd | None = None, limit_s: float | None = None
) -> subprocess.CompletedProcess[str]:
    """The environment is built from nothing: ours may have no PATH, and has the frozen bundle's library path."""
    try:
        return subprocess.run(
            command,
            env={"PATH": _SYSTEM_PATH, "LC_ALL": "C.UTF-8"},
            cwd="/",
            user=user and user.pw_uid,
            group=user and user.pw_gid,
            extra_groups=user and [],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            timeout=limit_s,
            check=False,
        )
    except OSError as error:
        return subprocess.CompletedProcess(command, 127, f"{error.strerror}.")
