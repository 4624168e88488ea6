import pytest

from baton_agent.errors import BatonError
from baton_agent.keys.keyring import Keyring, Knowledge
from baton_agent.keys.ledger import digest_of
from baton_agent.node.folder import StateFolder


@pytest.fixture
def state(tmp_path):
    return StateFolder(tmp_path)


def start(state, node="node"):
    return Keyring(state, node, is_coordinator=True)


def accepts(keyring, key):
    return keyring.known.ledger.accepted(digest_of(key.encode())) is not None


def test_a_key_that_the_operator_puts_in_the_coordinators_file_replaces_the_clusters(state):
    former, saved = start(state).known.cluster_key, b"\xef\xbb\xbfmine\r\n"
    state.key_file.write_bytes(saved)
    keyring = start(state)
    assert (accepts(keyring, former), accepts(keyring, "mine"), state.key_file.read_bytes()) == (False, True, saved)


def test_a_revoked_key_does_not_return_with_an_old_copy_of_its_file(state, caplog):
    leaked = start(state).known.cluster_key
    state.key_file.unlink()
    start(state)
    state.key_file.write_text(leaked)
    keyring = start(state)
    assert (accepts(keyring, leaked), accepts(keyring, state.key())) == (False, True)
    assert "held a key that was revoked" in caplog.text


def test_a_coordinator_that_lost_its_files_takes_the_members_key(state):
    start(state)
    state.key_file.write_text("current")
    members = start(state).known
    state.key_file.unlink()
    state.key_ledger.unlink()
    assert start(state).known.merged(members).cluster_key == "current"


def test_the_keys_of_a_former_identity_are_not_brought_into_a_cluster(state):
    start(state, "former")
    assert Keyring(state, "joined", is_coordinator=False).known == Knowledge(ledger={})


@pytest.mark.parametrize(
    ("text", "words"),
    [("", "is damaged"), ("[]", "is damaged"), ('{"format": 1}', "is damaged"), ('{"format": 2}', "is in format 2")],
)
def test_a_ledger_that_cannot_be_read_is_named_and_left(state, text, words):
    state.key_ledger.write_text(text)
    with pytest.raises(BatonError, match=f"key-ledger.json {words}"):
        start(state)
    assert state.key_ledger.read_text() == text
