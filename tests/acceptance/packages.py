"""The package under test. It is in dist/, or in the folder that TEST_DIST names."""

import os
from pathlib import Path

from baton_build.emit import artifact_path
from baton_build.recipe import CHECKOUT

DIST = Path(os.environ.get("TEST_DIST") or CHECKOUT / "dist").absolute()


def artifact(kind="tar"):
    path = DIST / artifact_path(CHECKOUT, "cpu", kind).name
    assert path.exists(), f"There is no {path}. Run `make package` first."
    return path
