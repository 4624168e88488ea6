"""Reads that fail, though the weights are right."""

import contextlib
import resource

import pytest

from baton_agent.errors import BatonError
from baton_agent.models import checking
from baton_agent.models.copies import Copies
from baton_agent.models.stored import Stored
from baton_agent.node.folder import StateFolder
from tests.agent.models.fakes import store_model


@contextlib.contextmanager
def out_of_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.fixture
def stored(tmp_path):
    [stored] = Stored.at(store_model(StateFolder(tmp_path), "alpha").path.parent)
    return stored


@pytest.fixture
def copy(stored, tmp_path):
    copy = Copies(tmp_path / "copies").begin(stored.contents)
    copy.prepare(())
    assert all(copy.write(number, stored.read(number)) for number in stored.held())
    return copy


@pytest.mark.parametrize("kind", ["stored", "copy"])
def test_a_piece_that_cannot_be_read_is_damaged_only_if_that_lasts(kind, request, monkeypatch, caplog):
    source = request.getfixturevalue(kind)
    everything = source.held()
    with out_of_descriptors():
        assert source.check(3)
    assert (source.survey(), source.unsound()) == ((everything, {3}), set())
    assert "weights: Too many open files" in caplog.text
    assert source.check(3) and source.survey() == (everything, set())

    monkeypatch.setattr(checking, "UNREADABLE_S", 0)
    with out_of_descriptors():
        assert not source.check(3)
    assert source.unsound() == {3}


def test_a_copy_keeps_a_piece_that_it_had_no_descriptor_to_pass_on(copy):
    with pytest.raises(BatonError, match="Too many open files"), out_of_descriptors():
        copy.read(3)
    assert copy.read(3) is not None
