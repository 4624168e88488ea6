"""The state folder: where each of a node's files lives."""

import contextlib
import fcntl
import os
import secrets
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import platformdirs

from baton_agent.errors import BatonError
from baton_agent.paths import expanded
from baton_agent.service import account, layout
from baton_agent.state import formats, volume

PRIVATE = 0o700


@dataclass(frozen=True)
class StateFolder:
    root: Path

    @staticmethod
    def default_root() -> Path:
        """The folder that BATON_STATE names, or the service's for root and for its user, or else the platform's."""
        if named := os.environ.get("BATON_STATE"):
            return expanded(named).absolute()
        if layout.is_set_up() and (os.geteuid() == 0 or account.is_service()):
            return layout.STATE
        return platformdirs.user_state_path("baton")

    @classmethod
    def locate(cls, store: Path | None = None) -> Self:
        """`made`, in this release's format, and with its store where `store` or BATON_STORE says."""
        formats.bring_up_to_date(state := cls.made())
        if wanted := store or os.environ.get("BATON_STORE"):
            from baton_agent.state.moving import choose  # it imports this module

            choose(state, Path(wanted))
        return state

    @classmethod
    def made(cls) -> Self:
        """`default_root`, made if it is missing. If it is the service's, root becomes its user."""
        root = cls.default_root()
        is_chosen = root == layout.STATE or os.environ.get("BATON_STATE")
        if layout.is_set_up() and not is_chosen and not any(root.glob("*")):
            raise BatonError(
                "This host's node is a system service, so run this command with sudo. "
                "For a node of your own beside it, set BATON_STATE to a folder that you own."
            )
        try:
            account.adopt(root)
            root.mkdir(PRIVATE, parents=True, exist_ok=True)
            # A folder that has other uses, such as /tmp, keeps its mode. The key and the sockets have their own.
            if root.stat().st_mode & 0o777 != PRIVATE and not any(root.iterdir()):
                root.chmod(PRIVATE)
        except OSError as error:
            raise BatonError(
                f"Cannot use {root} as the state folder: {error.strerror}. Set BATON_STATE to a folder that you own."
            ) from error
        if not formats.is_newer_than(root, formats.FORMAT):
            volume.mend(root)
        return cls(root)

    @property
    def store(self) -> Path:
        """Where `models`, `copies`, `training` and `uploads` really are, which may be on another volume."""
        return volume.place_of(self.root)

    @property
    def models(self) -> Path:
        return self.root / "models"

    @property
    def copies(self) -> Path:
        """The parts of other nodes' models that this node has run."""
        return self.root / "copies"

    @property
    def uploads(self) -> Path:
        """The files that clients uploaded to this node."""
        return self.root / "uploads"

    @property
    def mesh(self) -> Path:
        """This node's identity, and what it knows of its cluster."""
        return self.root / "mesh"

    @property
    def names(self) -> Path:
        return self.mesh / "names"

    @property
    def authority(self) -> Path:
        """The certificate that clients of the HTTPS API must trust."""
        return self.root / "authority.pem"

    @property
    def key_file(self) -> Path:
        return self.root / "api-key"

    @property
    def key_ledger(self) -> Path:
        """The hashes of the cluster's API keys, and of those that were revoked."""
        return self.root / "key-ledger.json"

    @property
    def database(self) -> Path:
        return self.root / "deployments.sqlite"

    @property
    def control_socket(self) -> Path:
        return self.root / "control.sock"

    @property
    def logs(self) -> Path:
        return self.root / "logs"

    @property
    def journal(self) -> Path:
        """This node's events."""
        return self.root / "journal"

    @property
    def collected(self) -> Path:
        """The events that nodes have sent to this one."""
        return self.root / "collected"

    @property
    def training(self) -> Path:
        """A folder for each fine-tuning job: its record, its examples and its checkpoint."""
        return self.root / "training"

    @property
    def rentals(self) -> Path:
        """The record of rented machines, and the logs that were saved from them."""
        return self.root / "rentals"

    @property
    def workers(self) -> Path:
        """Holds a private folder for each running worker."""
        return self.root / "workers"

    @property
    def scratch(self) -> Path:
        """The home and the temporary folder of workers and jobs."""
        return self.root / "scratch"

    @property
    def kernels(self) -> Path:
        """Compiled kernels."""
        return self.root / "kernels"

    def key(self) -> str:
        """The API key, made at first use. Commands that race to make it all get the same one."""
        path = self.key_file
        if not path.exists():
            with tempfile.NamedTemporaryFile("w", dir=self.root) as draft:
                draft.write(f"{new_secret()}\n")
                draft.flush()
                os.fsync(draft.fileno())
                with contextlib.suppress(FileExistsError):
                    path.hardlink_to(draft.name)
        key = path.read_text("utf-8-sig", "replace").strip()
        if not key or not all("!" <= character <= "~" for character in key):
            raise BatonError(f"{path} must hold one word of ASCII. Delete it, and Baton will make a new key.")
        return key

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Be this folder's only node. The kernel drops the claim when the process ends, however it ends."""
        with (self.root / "node.lock").open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise BatonError(
                    f"A node is already running in {self.root}. Give it a model with `baton deploy`, "
                    "or set BATON_STATE to another folder to run a second node."
                ) from None
            yield


def new_secret() -> str:
    return f"baton-{secrets.token_urlsafe(32)}"


@contextlib.contextmanager
def socket_address(path: Path) -> Iterator[str]:
    """A short, plain name for a Unix socket at any path, good in this process until the context ends.

    An address holds only 107 bytes, and gRPC reads it as a URL.
    """
    folder = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)
