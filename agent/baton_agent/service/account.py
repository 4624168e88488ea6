"""How root's commands act as the service's user.

Such a command may read anything, since a model may lie in /root or on a stick. It may write only what that user may,
so nothing in the state folder is root's, and no link placed there can turn root's writes elsewhere. Root stays the
saved user id, which a child does not inherit.
"""

import contextlib
import ctypes
import os
import pwd
from collections.abc import Iterator
from pathlib import Path

from baton_agent.errors import BatonError
from baton_agent.service import layout

_CAPABILITY_VERSION_3 = 0x20080522
_CAP_DAC_OVERRIDE, _CAP_DAC_READ_SEARCH = 1, 2
_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE = 47, 2
_EFFECTIVE, _PERMITTED, _INHERITABLE = range(3)


def user() -> pwd.struct_passwd:
    try:
        return pwd.getpwnam(layout.USER)
    except KeyError:
        raise BatonError(
            f"The service's user, {layout.USER}, does not exist. Run `baton install --service` again, "
            "or `dpkg-reconfigure baton`."
        ) from None


def is_service() -> bool:
    return os.geteuid() == user().pw_uid


def make_state_folder() -> None:
    """For root. The folder may have been deleted, or may be a disk that was mounted there just now."""
    layout.STATE.mkdir(0o700, exist_ok=True)
    if layout.STATE.stat().st_uid == 0:
        layout.STATE.chmod(0o700)
        os.chown(layout.STATE, user().pw_uid, user().pw_gid)


def adopt(state: Path) -> bool:
    """Makes root the service's user, if this is the service's state folder. Returns whether it did."""
    if os.geteuid() != 0 or not layout.is_services(state):
        return False
    make_state_folder()
    _step_down()
    return True


@contextlib.contextmanager
def as_owner_of(state: Path) -> Iterator[None]:
    """`adopt`, for a while."""
    adopted = adopt(state)
    try:
        yield
    finally:
        if adopted:
            _step_up()


@contextlib.contextmanager
def as_operator() -> Iterator[None]:
    """Undoes `adopt` for a while, in every thread, to write where the operator asked."""
    if not _has_stepped_down():
        yield
        return
    _step_up()
    try:
        yield
    finally:
        _step_down()


def give_up_root() -> None:
    """For good. A node that root starts by hand then has no more rights than under systemd."""
    if _has_stepped_down():
        os.setresgid(*[os.getegid()] * 3)
        os.setresuid(*[os.geteuid()] * 3)  # with no id left at zero, the kernel clears the capabilities


def _has_stepped_down() -> bool:
    _, effective, saved = os.getresuid()
    return saved == 0 and effective != 0


def _step_up() -> None:
    os.setresuid(0, 0, 0)
    os.setresgid(0, 0, 0)


def _step_down() -> None:
    service = user()
    os.initgroups(service.pw_name, service.pw_gid)
    os.setresgid(service.pw_gid, service.pw_gid, 0)
    os.setresuid(service.pw_uid, service.pw_uid, 0)
    _keep_reading()


def _keep_reading() -> None:
    """For this thread, and the threads and programs that it starts."""
    header, sets = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0), (ctypes.c_uint32 * 6)()
    _call("capget", header, sets)
    # A container's root usually lacks the first, and has only the second, which allows writing too.
    for capability in (_CAP_DAC_READ_SEARCH, _CAP_DAC_OVERRIDE):
        if sets[_PERMITTED] >> capability & 1:
            sets[_EFFECTIVE] = sets[_INHERITABLE] = 1 << capability
            _call("capset", header, sets)
            _call("prctl", *map(ctypes.c_ulong, (_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE, capability, 0, 0)))
            return


def _call(function: str, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments) != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), function)
