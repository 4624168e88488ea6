"""Stage: the gates. The candidate tar is unpacked and installed on a bare host, and must prove itself there."""

import contextlib
import json
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from baton_build import elf
from baton_build.archive import extract
from baton_build.emit import TOP_FOLDER
from baton_build.environment import tool_environment
from baton_build.manifest import describe_tree, differences, read_manifest
from baton_build.recipe import Flavour, Recipe
from baton_build.sandbox import BareHost
from baton_build.shell import BuildError, say

# Unlike any path of the build, and with the characters that break relocation.
PREFIX = "/opt/operator's préfix"
GATE_LIMIT_S = 1800
REPORT_FORMAT = 1
# In the CUDA toolchain. It has the driver's symbols, and fails every call.
DRIVER_STUB = "targets/x86_64-linux/lib/stubs/libcuda.so"


class Gates:
    """Runs gates, and keeps what each measured. The first that fails ends the build."""

    def __init__(self) -> None:
        self.results: dict[str, dict[str, Any]] = {}

    @contextlib.contextmanager
    def gate(self, name: str) -> Iterator[dict[str, Any]]:
        say(f"Gate {name}")
        started_s = time.monotonic()
        measured: dict[str, Any] = {}
        try:
            yield measured
        except subprocess.TimeoutExpired as error:
            raise BuildError(
                f"The {name} gate did not finish in {error.timeout:.0f} s, so there is no package."
            ) from error
        except subprocess.CalledProcessError as error:
            raise BuildError(f"The {name} gate failed (status {error.returncode}), so there is no package.") from error
        except BuildError as error:
            raise BuildError(f"{error}\nThe {name} gate failed, so there is no package.") from error
        self.results[name] = {"passed": True, "seconds": round(time.monotonic() - started_s), **measured}
        say(f"Gate {name} passed in {self.results[name]['seconds']} s")


def run_program(*command: str | Path, limit_s: float = GATE_LIMIT_S) -> None:
    subprocess.run(command, stdin=subprocess.DEVNULL, stdout=sys.stderr, timeout=limit_s, check=True)


def verify(recipe: Recipe, flavour: Flavour, candidate: Path, host: BareHost, folder: Path) -> dict[str, Any]:
    """Return the gates' report."""
    gates, glibc = Gates(), recipe.environments[flavour.name].glibc
    unpacked, prefix = folder / "unpacked", folder / "prefix"
    with gates.gate("install"):
        extract(host.toolchain, candidate, unpacked)
        prefix.mkdir()
        installer = host.command(read_only={"/media": unpacked}, writable={PREFIX: prefix})
        run_program(*installer, f"/media/{TOP_FOLDER}/baton", "install", "--prefix", PREFIX)
        shutil.rmtree(unpacked)
    release = (prefix / "bin/baton").resolve().parent.parent

    with gates.gate("manifest") as measured:
        listed = read_manifest(release / "manifest.json")
        _expect_none(differences(listed, describe_tree(release)))
        measured["files"] = len(listed)
    with gates.gate("elf") as measured:
        binaries = elf.read_binaries(release)
        _expect_none(elf.problems(release, binaries, glibc))
        measured.update({"files": len(binaries), "newest_glibc_needed": elf.newest_glibc(binaries)})

    python = (f"{PREFIX}/{release.relative_to(prefix.resolve())}/runtime/bin/python", "-I", "-u", "-m")
    sandbox = host.command(read_only={PREFIX: prefix}, writable={})
    with gates.gate("imports"):
        run_program(*sandbox, *python, "baton_gates.imports", *recipe.imports)
    if flavour.card_architectures:
        with gates.gate("cuda") as measured:
            stub = tool_environment(recipe, flavour.toolchain) / DRIVER_STUB
            with_stub = host.command(read_only={PREFIX: prefix, "/driver": stub}, writable={})
            wanted = map(str, flavour.card_architectures)
            run_program(*with_stub, *python, "baton_gates.cuda", "/driver", "/tmp/cuda.json", *wanted)
            measured.update(json.loads((host.scratch / "cuda.json").read_bytes()))
    with gates.gate("parity") as measured:
        run_program(*sandbox, *python, "baton_gates.parity", "tests.parity", "--report", "/tmp/parity.json")
        measured.update(json.loads((host.scratch / "parity.json").read_bytes()))
    with gates.gate("request"):
        run_program(*sandbox, *python, "baton_gates.request", f"{PREFIX}/bin/baton")

    package = json.loads((release / "package.json").read_bytes())
    shutil.rmtree(prefix)
    return {
        "format": REPORT_FORMAT,
        **{key: package[key] for key in ("version", "flavour", "build")},
        "glibc": glibc,
        "card_architectures": flavour.card_architectures,
        "gates": gates.results,
    }


def _expect_none(problems: Sequence[str]) -> None:
    if problems:
        raise BuildError("\n".join(problems))
