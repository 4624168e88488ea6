"""Small packages. Their agent is a copy of the shell, so that it is a real program that finds its own release."""

import contextlib
import hashlib
import io
import json
import random
import subprocess
import tarfile
from pathlib import Path

from backports import zstd

from baton_agent.cli import install as commands
from baton_agent.installation.install import install_package
from baton_agent.installation.package import read_package
from baton_agent.models.files import quietly

LIBRARY = random.Random(0).randbytes(100_000)
SAY_BUILD = 'own=$(readlink /proc/$$/exe); cat "${own%/agent/baton}/runtime/build"'


def make_package(folder, build, members=None, **changes):
    (folder / "agent").mkdir(parents=True)
    (folder / "agent/baton").write_bytes(program := Path("/bin/sh").read_bytes())
    (folder / "agent/baton").chmod(0o700)
    contents = {"runtime/lib/library": LIBRARY, "runtime/build": build.encode()}
    checked = {zstd.CompressionParameter.checksum_flag: 1}
    with (
        zstd.open(folder / "layer", "w", options=checked) as stream,
        tarfile.open(fileobj=stream, mode="w|") as archive,
    ):
        for name, content in (members or contents).items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    files = {
        name: {"sha256": hashlib.sha256(content).hexdigest(), "bytes": len(content), "executable": content is program}
        for name, content in (contents | {"agent/baton": program}).items()
    }
    (folder / "manifest.json").write_text(json.dumps({"format": 1, "files": files}))
    fields = {"format": 1, "version": "1.0", "flavour": "cpu", "build": build, "layers": ["layer"]}
    (folder / "package.json").write_text(json.dumps(fields | {"installed_bytes": 1} | changes))
    return folder


def install(folder, prefix, progress=quietly):
    return install_package(read_package(Path(folder)), Path(prefix), progress)


def rollback(prefix):
    commands.rollback(str(prefix))


def uninstall(prefix, **options):
    commands.uninstall(str(prefix), **options)


def running(prefix):
    """The build that the command runs."""
    return subprocess.check_output([prefix / "bin/baton", "-c", SAY_BUILD], text=True)


def release(prefix):
    return (prefix / "bin/baton").resolve().parent.parent


def builds(prefix):
    return sorted(path.read_text() for path in prefix.rglob("runtime/build"))


@contextlib.contextmanager
def node(prefix):
    """A process of the installed agent. Gives a function that asks it for its build."""
    script = f"while echo && read line; do {SAY_BUILD}; done"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([prefix / "bin/baton", "-c", script], **pipes) as process:
        process.stdout.readline()

        def build():
            print(file=process.stdin, flush=True)
            return process.stdout.readline().strip()

        build.pid = process.pid
        yield build
