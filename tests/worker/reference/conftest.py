import shutil

import pytest

from tests.parity.tiny import save_model


@pytest.fixture(scope="session")
def pristine(tmp_path_factory):
    return save_model("llama", tmp_path_factory.mktemp("pristine"))


@pytest.fixture
def folder(pristine, tmp_path):
    """A tiny Llama that the test may change."""
    return shutil.copytree(pristine, tmp_path / "model")
