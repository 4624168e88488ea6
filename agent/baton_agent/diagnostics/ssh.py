"""Where and how to reach a host with the system's ssh."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from baton_agent.errors import BatonError
from baton_agent.mesh.addresses import is_host
from baton_agent.release import release_folder

# ssh hands the user and the host to a shell, wherever its configuration has %r or %h in a command.
_USER = re.compile(r"\w[\w.@-]*")


@dataclass(frozen=True)
class SshTarget:
    """What is left out is decided by the operator's own ssh configuration."""

    host: str
    port: int | None = None
    user: str | None = None
    identity: Path | None = None
    options: tuple[str, ...] = ()  # each as for `ssh -o`, where the first of a name wins. Never another machine's text.

    def __post_init__(self) -> None:
        if self.host.startswith("-") or not is_host(self.host.lower()):
            raise BatonError(f"{self.host!r} is not a host's name or address. Give one with --host.")
        if self.user is not None and not _USER.fullmatch(self.user):
            raise BatonError(f"{self.user!r} is not a user's name. Use letters, digits, dots, hyphens, _ and @.")


def ssh_command(target: SshTarget, remote: Sequence[str] = ()) -> list[str]:
    """As ever with ssh, the words of `remote` are joined and read by a shell on the host."""
    flags = [("-p", target.port), ("-l", target.user), ("-i", target.identity), *(("-o", o) for o in target.options)]
    words = [str(word) for flag, value in flags if value is not None for word in (flag, value)]
    return ["ssh", *words, "--", target.host, *remote]


def operators_environment() -> dict[str, str]:
    """As it was before PyInstaller put the bundle's libraries first, which the system's programs must not load.

    It lacks the provider's key, which an ssh that is configured with SendEnv would hand to a rented host.
    """
    variables = {name: value for name, value in os.environ.items() if name != "VAST_API_KEY"}
    if not release_folder():
        return variables
    variables = {name: value for name, value in variables.items() if not name.startswith(("_PYI_", "LD_LIBRARY_PATH"))}
    if original := os.environ.get("LD_LIBRARY_PATH_ORIG"):
        variables["LD_LIBRARY_PATH"] = original
    return variables
