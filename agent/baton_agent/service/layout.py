"""Where the service keeps things. The unit and the .deb's scripts spell out the same paths."""

from pathlib import Path

USER = "baton"
STATE = Path("/var/lib/baton")
SETTINGS = Path("/etc/baton/baton.conf")
UNIT = Path("/etc/systemd/system/baton.service")
# Lets the unit write to a store on another volume.
STORE_DROP_IN = Path("/etc/systemd/system/baton.service.d/store.conf")
# What the unit runs, so that no prefix needs quoting. /usr/local/bin would not do: RHEL's sudo does not search it.
LINK = Path("/usr/bin/baton")

_OUR_UNIT = b"# Written by `baton install --service`"


def is_set_up() -> bool:
    """A unit of the same name that the operator wrote does not count."""
    try:
        return UNIT.read_bytes().startswith(_OUR_UNIT)
    except OSError:
        return False


def is_services(state: Path) -> bool:
    return is_set_up() and state.resolve() == STATE.resolve()
