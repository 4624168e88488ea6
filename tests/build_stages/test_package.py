import hashlib
import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from baton_agent.installation.install import install_package
from baton_agent.installation.package import read_package
from baton_agent.models.files import quietly
from baton_build.archive import Layer, extract, write_tar
from baton_build.dist import KINDS
from baton_build.emit import TOP_FOLDER, artifact_path, assemble
from baton_build.manifest import describe_tree, differences, read_manifest
from baton_build.pack import compile_bytecode
from baton_build.package import package
from baton_build.recipe import read_recipe
from baton_build.shell import BuildError
from baton_build.verify import Gates, run_program
from tests.build_stages.editing import replace_once

# The development environment has the toolchain's zstd and Python too.
TOOLS = Path(sys.prefix)


def tree(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def test_what_the_build_emits_is_what_the_agent_installs(tmp_path, checkout):
    recipe = read_recipe(checkout)
    layers = [Layer(tmp_path / name, name) for name in ("libraries", "worker")]
    for layer in layers:
        layer.write(TOOLS, tree(layer.folder / "runtime", {f"lib/{layer.name}": layer.name}))
    agent = tree(tmp_path / "frozen", {"baton": "the agent"})
    (agent / "baton").chmod(0o700)
    (agent / "link").symlink_to("./baton")

    manifest = assemble(recipe, recipe.flavour("cpu"), agent, layers, tmp_path / "candidate.tar")

    extract(TOOLS, tmp_path / "candidate.tar", tmp_path / "unpacked")
    started = tmp_path / "unpacked" / TOP_FOLDER / "baton"
    command = install_package(read_package(started.resolve().parent.parent), tmp_path / "prefix", quietly)
    assert command.read_text() == "the agent"
    release, listed = command.resolve().parent.parent, read_manifest(manifest)
    assert list(listed) == ["agent/baton", "agent/link", "runtime/lib/libraries", "runtime/lib/worker"]
    assert listed["agent/baton"] == {"sha256": hashlib.sha256(b"the agent").hexdigest(), "bytes": 9, "executable": True}
    assert differences(listed, describe_tree(release)) == []

    (release / "agent/baton").chmod(0o644)
    (release / "runtime/lib/worker").rename(release / "runtime/stray")
    assert differences(listed, describe_tree(release)) == [
        "agent/baton is different",
        "runtime/lib/worker is missing",
        "runtime/stray is not listed",
    ]


def test_a_tar_does_not_depend_on_the_builders_clock_or_umask(tmp_path):
    def packed():
        output = io.BytesIO()
        write_tar({"top": tmp_path}, output)
        return output.getvalue()

    tree(tmp_path, {"data": "", "program": ""})
    (tmp_path / "program").chmod(0o775)
    first = packed()
    (tmp_path / "program").chmod(0o700)
    (tmp_path / "data").chmod(0o600)
    os.utime(tmp_path / "data", (1, 1))
    assert packed() == first
    with tarfile.open(fileobj=io.BytesIO(first)) as archive:
        assert {member.name: member.mode for member in archive} == {
            "top": 0o755,
            "top/data": 0o644,
            "top/program": 0o755,
        }


def test_bytecode_is_still_used_after_a_move_that_loses_times(tmp_path):
    compile_bytecode(Path(sys.executable), tree(tmp_path / "built", {"module.py": ""}))
    moved = (tmp_path / "built").rename(tmp_path / "moved")
    os.utime(moved / "module.py", (1, 1))
    [bytecode] = moved.rglob("*.pyc")
    trace = subprocess.run([sys.executable, "-vBSc", "import module"], cwd=moved, capture_output=True, check=True)
    assert f"code object from '{bytecode}'" in trace.stderr.decode()
    assert bytes(tmp_path) not in bytecode.read_bytes()


@pytest.mark.parametrize(
    ("old", "new", "words"), [("flavours:", "flavors:", "malformed"), ("      - ninja\n", "", "make lock")]
)
def test_a_failed_build_leaves_no_earlier_artifact_of_the_same_name(checkout, old, new, words):
    other_release = "dist/baton-node-agent-0.0.1-linux-x86_64-cpu.tar"
    tree(checkout, {other_release: "kept", **{artifact_path(checkout, "cpu", kind): "stale" for kind in KINDS}})
    replace_once(checkout / "recipe.yaml", old, new)
    with pytest.raises(BuildError, match=words):
        package(checkout, "cpu")
    assert list((checkout / "dist").iterdir()) == [checkout / other_release]


def test_a_gate_that_fails_or_hangs_is_named_and_not_reported_as_passed():
    gates = Gates()
    with pytest.raises(BuildError, match=r"The parity gate failed \(status 1\)"), gates.gate("parity"):
        run_program("false")
    with pytest.raises(BuildError, match="The request gate did not finish"), gates.gate("request"):
        run_program("sleep", "60", limit_s=0.1)
    assert gates.results == {}
