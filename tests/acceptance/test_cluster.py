"""`make acceptance`: the cluster's main scene again, with the installed package as every node and as the relay."""

from tests.end_to_end import test_cluster as scenes
from tests.network import agents


def test_installed_nodes_behind_nat_finish_an_answer_when_one_dies(baton, tmp_path, monkeypatch):
    monkeypatch.setattr(agents, "BATON", baton)
    scenes.test_three_hosts_behind_nat_serve_what_fits_none_alone_and_finish_an_answer_when_one_dies(tmp_path)
