"""Stage: the gates. The candidate tar is unpacked and installed on a bare host, and must prove itself there."""

import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from baton_build.archive import extract
from baton_build.emit import TOP_FOLDER
from baton_build.recipe import Recipe
from baton_build.sandbox import BareHost
from baton_build.shell import BuildError, say

# Unlike any path of the build, and with the characters that break relocation.
PREFIX = "/opt/operator's préfix"
GATE_LIMIT_S = 1800


def verify(recipe: Recipe, candidate: Path, host: BareHost, folder: Path) -> None:
    unpacked, prefix = folder / "unpacked", folder / "prefix"
    extract(host.toolchain, candidate, unpacked)
    prefix.mkdir()
    installer = host.command(read_only={"/media": unpacked}, writable={PREFIX: prefix})
    run_gate("install", [*installer, f"/media/{TOP_FOLDER}/baton", "install", "--prefix", PREFIX])
    shutil.rmtree(unpacked)

    release = (prefix / "bin/baton").resolve().parent.parent.relative_to(prefix.resolve())
    python = [
        *host.command(read_only={PREFIX: prefix}, writable={}),
        f"{PREFIX}/{release}/runtime/bin/python",
        "-I",
        "-u",
    ]
    run_gate("imports", [*python, "-m", "baton_gates.imports", *recipe.imports])
    run_gate("parity", [*python, "-m", "baton_gates.parity", "tests.parity"])
    run_gate("request", [*python, "-m", "baton_gates.request", f"{PREFIX}/bin/baton"])


def run_gate(name: str, command: Sequence[str | Path], limit_s: float = GATE_LIMIT_S) -> None:
    say(f"Gate {name}")
    started_s = time.monotonic()
    try:
        subprocess.run(command, stdin=subprocess.DEVNULL, stdout=sys.stderr, timeout=limit_s, check=True)
    except subprocess.TimeoutExpired as error:
        raise BuildError(f"The {name} gate did not finish in {limit_s:.0f} s, so there is no package.") from error
    except subprocess.CalledProcessError as error:
        raise BuildError(f"The {name} gate failed (status {error.returncode}), so there is no package.") from error
    say(f"Gate {name} passed in {time.monotonic() - started_s:.0f} s")
