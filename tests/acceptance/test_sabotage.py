"""`make sabotage`: the real build, on a copy of the tree with one fault in it, must stop at the gate for that fault."""

import re
import subprocess

import pytest

from baton_build.dist import KINDS
from baton_build.emit import artifact_path
from tests.acceptance.checkouts import copy_checkout
from tests.build_stages.editing import replace_once

pytestmark = pytest.mark.timeout(3600)


@pytest.fixture
def copy(tmp_path):
    """It holds the artifacts and papers of an earlier build, which must go too."""
    root = copy_checkout(tmp_path / "copy")
    (root / "dist").mkdir()
    for kind in KINDS:
        artifact_path(root, "cpu", kind).write_text("an earlier build")
    return root


def failed_build(root):
    """The gates that were reached, and all that the build wrote."""
    result = subprocess.run(["make", "package"], cwd=root, capture_output=True, text=True, check=False)
    print(result.stderr)
    assert result.returncode != 0
    assert list((root / "dist").iterdir()) == []
    return re.findall(r"^==> Gate (\w+)$", result.stderr, re.MULTILINE), result.stderr


def test_a_dropped_dependency_leaves_no_artifact(copy):
    # As if it were taken out of the recipe, and `make lock` run.
    replace_once(copy / "recipe.yaml", " sentencepiece,", "")
    lock = copy / "runtime/locks/cpu.yaml"
    lock.write_text(re.sub(r"(?m)^- \[sentencepiece,.*\n|'?sentencepiece>=[^,]*, ", "", lock.read_text()))

    gates, output = failed_build(copy)

    assert gates == ["install", "manifest", "elf", "imports"]
    assert "sentencepiece cannot be imported" in output


def test_a_removed_granite_multiplier_leaves_no_artifact(copy):
    table = copy / "worker/baton_worker/reference/architectures.py"
    replace_once(table, "lambda config: config.embedding_multiplier", "lambda config: 1.0")

    gates, output = failed_build(copy)

    assert gates == ["install", "manifest", "elf", "imports", "parity"]
    assert re.search(r"\[.*granite.*\] did not pass", output)


def test_a_library_that_the_host_would_have_to_supply_leaves_no_artifact(copy):
    replace_once(copy / "recipe.yaml", "    - lib/libprotoc.*\n", "    - lib/libprotoc.*\n    - lib/libbz2.*\n")

    gates, output = failed_build(copy)

    assert gates == ["install", "manifest", "elf"]
    assert re.search(r"_bz2\S+ needs libbz2.so", output)
