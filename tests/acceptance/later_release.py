"""A second package to upgrade to, with another version, another format of state and other digests of models."""

import shutil
from unittest import mock

from baton_build.cache import cached, digest, scratch_folder, tree_digest
from baton_build.package import package
from baton_build.recipe import read_pyproject
from tests.acceptance.checkouts import copy_checkout
from tests.acceptance.packages import DIST
from tests.agent.state.later import give_another_format, give_other_habits
from tests.build_stages.editing import replace_once

VERSION = "99.0.0"
# One file for each backend, so that its `baton verify` takes seconds. The first package has them all.
PARITY_TESTS = ("test_caches.py", "test_fast.py")


def later_release():
    """Its dist folder. The build's own stages make it from a patched copy of the checkout, and it skips the gates."""
    if (DIST / "later").exists():  # a copy of the checkout is no successor of a package that was built elsewhere
        return DIST / "later"
    with scratch_folder() as work:
        root = copy_checkout(work / "later")
        for unshipped in {*root.glob("tests/*/"), root / "docs"} - {root / "tests/parity"}:
            shutil.rmtree(unshipped)
        replace_once(root / "pyproject.toml", f'"{read_pyproject(root)["project"]["version"]}"', f'"{VERSION}"')
        give_another_format(root / "agent/baton_agent")
        give_other_habits(root / "agent/baton_agent")
        for file in root.glob("tests/parity/test_*.py"):
            if file.name not in PARITY_TESTS:
                file.unlink()

        def build(folder):
            with mock.patch("baton_build.package.verify", return_value={"gates": {}}):
                shutil.move(package(root, "cpu").parent, folder)

        return cached("later-release", digest(tree_digest(root)), build) / "dist"
