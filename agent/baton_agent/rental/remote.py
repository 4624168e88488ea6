"""A rented machine over ssh, with a key and a list of known hosts that serve nothing else."""

import os
import signal
import subprocess
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from baton_agent.diagnostics.ssh import SshTarget, operators_environment, ssh_command
from baton_agent.durable import replace_file
from baton_agent.errors import BatonError
from baton_agent.rental.ledger import Machine, Phase, find_machine
from baton_agent.rental.package import Package
from baton_agent.rental.start import FOLDER
from baton_agent.rental.vast import LARGEST_LOG_BYTES, one_line

_KEY, _KNOWN_HOSTS = "ssh-key", "known-hosts"
_COMMAND_S = 60.0
_SSH_FAILED = 255
_MARK = b"baton-rental-output\n"  # whatever the login prints comes before it
_UNATTENDED = ("BatchMode=yes", "StrictHostKeyChecking=accept-new", "ServerAliveInterval=15", "LogLevel=ERROR")


class Unreachable(BatonError):
    """ssh could not run the command."""


@dataclass(frozen=True)
class Progress:
    """How far the start script has come."""

    received_bytes: int
    has_package: bool
    failure: str


def public_key(folder: Path) -> str:
    """Of the key that is made at first use."""
    if not (path := folder / _KEY).exists():
        form = serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH, serialization.NoEncryption()
        replace_file(path, Ed25519PrivateKey.generate().private_bytes(*form))
    try:
        key = serialization.load_ssh_private_key(path.read_bytes(), None).public_key()
    except ValueError:
        raise BatonError(f"{path} is damaged. Delete it, and Baton will make a new key.") from None
    return key.public_bytes(serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH).decode()


def shell_target(folder: Path, name: str) -> SshTarget | None:
    """For `baton shell`. None if no machine was rented under that name."""
    if (machine := find_machine(folder, name)) is None:
        return None
    if machine.phase is Phase.ENDED or not machine.ssh:
        raise BatonError(f"{machine.name} is a rented machine that is not running. See `baton rent list`.")
    remote, known = Remote(folder, machine), folder / _KNOWN_HOSTS
    # The operator's ssh may be root's, which must write nothing in the state folder. So the host is met here.
    if not known.exists() or machine.label not in known.read_text():
        remote.progress()
    return remote.target("StrictHostKeyChecking=yes")


class Remote:
    def __init__(self, folder: Path, machine: Machine) -> None:
        self._folder = folder
        self._label = machine.label
        self.addresses = machine.ssh  # the one that last worked comes first

    def target(self, *options: str) -> SshTarget:
        own = (
            f"IdentityFile={_quoted(self._folder / _KEY)}",
            f"UserKnownHostsFile={_quoted(self._folder / _KNOWN_HOSTS)}",
            f"HostKeyAlias={self._label}",  # an address passes from one renter to the next
            *(f"{name}=no" for name in ("CheckHostIP", "HashKnownHosts", "UpdateHostKeys")),
            *(f"{name}=no" for name in ("ForwardAgent", "ForwardX11", "PasswordAuthentication")),
            "IdentitiesOnly=yes",
            "ConnectTimeout=10",
        )
        return SshTarget(self.addresses[0].host, self.addresses[0].port, "root", options=(*options, *own))

    def progress(self) -> Progress:
        """Raises `Unreachable`."""
        script = (
            f"cd {FOLDER} || exit 0; [ -e package.part ] && wc -c <package.part || echo 0; "
            "[ -e package.tar ] || [ -e installed ]; echo $?; [ ! -e failed ] || { cat failed; tail -n 3 output.log; }"
        )
        with tempfile.SpooledTemporaryFile() as output:
            self.copy(script, output, 4096)
            output.seek(0)
            size, lack, failure = [*output.read().decode(errors="replace").split("\n", 2), "", ""][:3]
        cause, _, last_lines = failure.partition("\n")
        last_words = one_line(last_lines.replace(f"baton: {cause}", ""), 600)
        failure = one_line(cause) + (f' (it said "{last_words}")' if last_words else "")
        return Progress(int(size) if size.isdecimal() else 0, lack == "0", failure)

    def upload(self, package: Package, errors: IO[bytes]) -> subprocess.Popen[bytes]:
        """The script takes it once it has its name, which part of a package never gets."""
        script = (
            f"mkdir -p {FOLDER} && cd {FOLDER} && rm -f package.part && cat >package.part && "
            f"[ $(wc -c <package.part) -eq {package.size_bytes} ] && mv package.part package.tar"
        )
        with package.path.open("rb") as file:
            return self._start(self.target(*_UNATTENDED), script, file, subprocess.DEVNULL, errors)

    def copy(self, script: str, file: IO[bytes], most_bytes: int = LARGEST_LOG_BYTES) -> None:
        """The script's output, for a bounded time, at whichever address answers. Raises `Unreachable`."""
        words = "vast.ai has given no address"
        for _ in self.addresses:
            with tempfile.TemporaryFile() as errors:
                if self._copy(script, file, most_bytes, errors):
                    return
                words = last_words(errors) or "it did not answer in time"
            self.addresses = (*self.addresses[1:], self.addresses[0])
        raise Unreachable(f"ssh failed: {words}")

    def _copy(self, script: str, file: IO[bytes], most_bytes: int, errors: IO[bytes]) -> bool:
        target = self.target(*_UNATTENDED, "Compression=yes")
        script = f"echo; echo {_MARK.decode().strip()}; {script}"
        with self._start(target, script, subprocess.DEVNULL, subprocess.PIPE, errors) as process:
            assert process.stdout
            (limit := threading.Timer(_COMMAND_S, process.kill)).start()
            try:
                while (line := process.stdout.readline(4096)) not in (_MARK, b""):
                    pass
                while chunk := process.stdout.read(min(1 << 20, most_bytes - file.tell())):
                    file.write(chunk)
                is_cut = file.tell() < most_bytes and process.wait() in (_SSH_FAILED, -signal.SIGKILL)
            finally:
                limit.cancel()
                process.kill()
        if line == _MARK and is_cut:
            raise Unreachable(f"ssh was cut short: {last_words(errors) or 'its time ran out'}")
        return line == _MARK

    def _start(
        self, target: SshTarget, script: str, source: IO[bytes] | int, output: int, errors: IO[bytes]
    ) -> subprocess.Popen[bytes]:
        program, *words = ssh_command(target, [script])
        try:
            # In a session of its own, so that Ctrl-C does not cut the saving of logs short.
            return subprocess.Popen(
                [program, "-F", os.devnull, *words],
                stdin=source,
                stdout=output,
                stderr=errors,
                env=operators_environment(),
                start_new_session=True,
            )
        except OSError as error:
            raise Unreachable(f"ssh could not be run: {error.strerror}") from None


def last_words(errors: IO[bytes]) -> str:
    errors.seek(max(0, errors.seek(0, os.SEEK_END) - 300))
    return one_line(errors.read().decode(errors="replace"))


def _quoted(path: Path) -> str:
    """For an option of ssh's, which splits at spaces and expands %."""
    return '"' + str(path).replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'
