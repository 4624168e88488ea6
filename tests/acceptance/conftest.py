import os
import subprocess
import tarfile

import pytest

from baton_build.emit import TOP_FOLDER
from tests.acceptance.packages import artifact
from tests.harness import BATON


@pytest.fixture(scope="session")
def baton(tmp_path_factory):
    """The command line of the package, installed once. With TEST_CHECKOUT=1, that of the checkout."""
    if os.environ.get("TEST_CHECKOUT"):
        return BATON
    folder = tmp_path_factory.mktemp("package")
    with tarfile.open(artifact()) as package:
        package.extractall(folder, filter="data")
    subprocess.run([folder / TOP_FOLDER / "baton", "install", "--prefix", folder / "prefix"], check=True)
    return (str(folder / "prefix/bin/baton"),)
