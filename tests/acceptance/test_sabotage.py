"""`make sabotage`: the real build, on a copy of the tree with one fault in it, must stop at the gate for that fault."""

import re
import shutil
import subprocess

import pytest

from baton_build.emit import artifact_path
from baton_build.recipe import CHECKOUT
from tests.build_stages.editing import replace_once

pytestmark = pytest.mark.timeout(3600)


@pytest.fixture
def copy(tmp_path):
    """It holds an artifact from an earlier build, which must go too."""
    root = shutil.copytree(CHECKOUT, tmp_path / "copy", ignore=shutil.ignore_patterns(".*", "dist", "__pycache__"))
    (root / "dist").mkdir()
    artifact_path(root, "cpu").write_text("an earlier build")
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

    assert gates == ["install", "imports"]
    assert "sentencepiece cannot be imported" in output


def test_a_removed_granite_multiplier_leaves_no_artifact(copy):
    table = copy / "worker/baton_worker/reference/architectures.py"
    replace_once(table, "lambda config: config.embedding_multiplier", "lambda config: 1.0")

    gates, output = failed_build(copy)

    assert gates == ["install", "imports", "parity"]
    assert re.search(r"\[.*granite.*\] did not pass", output)
