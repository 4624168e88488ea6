"""The size of the tar in dist/, and the time that its commands take."""

import contextlib
import statistics
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from baton_build.emit import TOP_FOLDER, artifact_path
from baton_build.recipe import CHECKOUT
from tests.benchmarks.report import Figure
from tests.benchmarks.rows import Row
from tests.harness import Node

SIZE_MB, INSTALL_S, VERIFY_S, COMMAND_S, BUILD_S = 480, 30, 180, 0.5, 480


@dataclass(frozen=True)
class Installed:
    @contextlib.contextmanager
    def running(self, _):
        """Gives a node of the installed package, and how long the tar took to unpack and install."""
        with tempfile.TemporaryDirectory(prefix="baton-") as folder:
            installer = Node(Path(folder, "state"), baton=Path(folder, TOP_FOLDER, "baton"))
            install_s = _seconds(subprocess.check_call, ["tar", "-xf", _artifact(), "-C", folder])
            install_s += _seconds(installer.run, "install", "--prefix", Path(folder, "prefix"))
            yield Node(installer.state, baton=Path(folder, "prefix/bin/baton")), install_s


def _build(*_):
    """The caches are as the last build left them."""
    build_s = _seconds(subprocess.check_call, ["make", "package"], cwd=CHECKOUT, stdout=subprocess.DEVNULL)
    yield Figure.at_most("a warm `make package`", build_s, BUILD_S, "s")


def _install(_, server):
    yield Figure.at_most("the cpu tar", _artifact().stat().st_size / 1e6, SIZE_MB, "MB")
    yield Figure.at_most("unpacking and `baton install`", server(Installed())[1], INSTALL_S, "s")


def _commands(options, server):
    node, _ = server(Installed())
    with node.running():
        for command in ("--help", "status"):
            times_s = [_seconds(node.run, command) for _ in options.each_round(5)]
            yield Figure.at_most(f"`baton {command}`", statistics.median(times_s), COMMAND_S, "s", times_s=times_s)


def _verify(_, server):
    node, _ = server(Installed())
    yield Figure.at_most("`baton verify`", _seconds(node.run, "verify"), VERIFY_S, "s")


def _artifact():
    artifact = artifact_path(CHECKOUT, "cpu")
    assert artifact.exists(), "Run `make package` first."
    return artifact


def _seconds(function, *arguments, **options):
    began_s = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - began_s


ROWS = [
    Row("package/build", _build, optional=True),
    Row("package/install", _install, (Installed(),)),
    Row("package/commands", _commands, (Installed(),)),
    Row("package/verify", _verify, (Installed(),)),
]
