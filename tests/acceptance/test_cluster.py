"""`make acceptance`: the cluster's main scene again, with the installed package as every node and as the relay."""

import subprocess
import tarfile

from baton_build.emit import TOP_FOLDER, artifact_path
from baton_build.recipe import CHECKOUT
from tests.end_to_end import test_cluster as scenes
from tests.network import agents


def test_installed_nodes_behind_nat_finish_an_answer_when_one_dies(tmp_path, monkeypatch):
    with tarfile.open(artifact_path(CHECKOUT, "cpu")) as package:
        package.extractall(tmp_path, filter="data")
    subprocess.run([tmp_path / TOP_FOLDER / "baton", "install", "--prefix", tmp_path / "prefix"], check=True)
    monkeypatch.setattr(agents, "BATON", (str(tmp_path / "prefix/bin/baton"),))
    scenes.test_three_hosts_behind_nat_serve_what_fits_none_alone_and_finish_an_answer_when_one_dies(tmp_path)
