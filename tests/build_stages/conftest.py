import shutil

import pytest

from baton_build.recipe import CHECKOUT


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BATON_BUILD_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def checkout(tmp_path):
    """A copy of the files that describe a build."""
    root = tmp_path / "checkout"
    shutil.copytree(CHECKOUT / "runtime/locks", root / "runtime/locks")
    for name in ("pyproject.toml", "recipe.yaml", "LICENSE"):
        shutil.copy(CHECKOUT / name, root)
    return root
