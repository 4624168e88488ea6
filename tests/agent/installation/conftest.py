import shutil

import pytest

from tests.agent.installation.packages import install, make_package


@pytest.fixture(autouse=True)
def state(tmp_path, monkeypatch):
    monkeypatch.setenv("BATON_STATE", str(tmp_path / "state"))
    return tmp_path / "state"


@pytest.fixture
def prefix(tmp_path):
    """One with a release installed, whose package is gone."""
    prefix = tmp_path / "l'été du baton"
    install(make_package(tmp_path / "old", "old"), prefix)
    shutil.rmtree(tmp_path / "old")
    return prefix
