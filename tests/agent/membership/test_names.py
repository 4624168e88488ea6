from collections import Counter
from dataclasses import replace
from random import Random

import pytest

from baton_agent.errors import BatonError
from baton_agent.membership import simulator, wire
from baton_agent.membership.effects import NameChanged
from baton_agent.membership.names import MAX_ENTRY_BYTES, Entry, restore_names, save_names
from baton_agent.membership.protocol import Membership
from baton_agent.membership.scenarios import booted
from baton_agent.membership.simulator import LAN, WAN, is_signed, sign

FIRST, SECOND = "a" * 16, "b" * 16


def alone(*names):
    return Membership(FIRST, [FIRST, SECOND], 0.0, Random(0), is_signed, names)


def changes(membership, *entries):
    effects = membership.receive(SECOND, wire.encode(wire.Entries(list(entries))), 0.0)
    return [effect.entry for effect in effects if isinstance(effect, NameChanged)]


def bytes_by_kind(cluster):
    sent = Counter()
    cluster.on_send = lambda sender, node, payload: sent.update({payload[1]: len(payload)})
    return sent


@pytest.mark.parametrize("size", [2, 8, 24])
def test_a_new_name_spreads_promptly(size):
    cluster = booted(size, replace(LAN, loss=0.0), 0)
    entry = cluster.publish(cluster.nodes[0], "entry/model", b"node")
    assert cluster.time_until(lambda: cluster.all_hold([entry]), 5) <= (0.06 if size <= 8 else 1)


def test_the_name_of_an_entry_reaches_the_others_though_its_announcement_was_lost():
    for seed in range(10):
        cluster = booted(3, WAN, seed)
        cluster.cut = cluster.links(cluster.nodes[:1])
        entry = cluster.publish(cluster.nodes[0], "entry/model", b"node")
        cluster.cut = set()
        cluster.run(5)
        assert cluster.all_hold([entry])


def test_the_highest_version_wins_in_any_order_and_ties_agree():
    entries = [sign(Entry("key", version, value)) for version, value in [(1, b"a"), (2, None), (3, b"b"), (3, b"c")]]
    winners = set()
    for seed in range(20):
        membership = alone()
        changes(membership, *Random(seed).sample(entries, len(entries)))
        winners.add(membership.names["key"])
    assert [winner.version for winner in winners] == [3]


def test_a_name_changes_once_however_often_it_arrives():
    membership, entry = alone(), sign(Entry("key", 1, b"value"))
    assert changes(membership, entry, entry) == [entry]
    assert changes(membership, entry) == []


def test_a_deletion_survives_a_power_cut_and_a_node_that_missed_it():
    cluster = booted(3, LAN, 0)
    writer, other, absent = cluster.nodes
    cluster.publish(writer, "key", b"value")
    cluster.run(1)
    cluster.kill(absent)
    deletion = cluster.publish(writer, "key", None)
    cluster.run(1)
    cluster.kill(writer)
    cluster.kill(other)
    cluster.start(absent)
    cluster.run(60)
    assert cluster[absent].names["key"].value == b"value"
    cluster.start(other)
    cluster.run(0.05)  # Well before any periodic digest.
    assert cluster.all_hold([deletion])


@pytest.mark.parametrize("forgery", [{"key": "other"}, {"version": 9}, {"value": b"x"}, {"value": None}])
def test_the_signature_covers_key_version_value_and_deletion(forgery):
    membership = alone()
    assert changes(membership, replace(sign(Entry("key", 1, b"")), **forgery)) == []
    assert (membership.names, membership.counters.rejected_entries) == ({}, 1)


def test_a_refused_entry_is_taken_once_its_signer_is_trusted(monkeypatch):
    trusted = True
    monkeypatch.setattr(simulator, "is_signed", lambda entry: trusted)
    cluster = booted(2, LAN, 0)
    entry = cluster.publish(cluster.nodes[0], "key", b"value")
    trusted = False
    cluster.run(30)
    assert 1 < cluster[cluster.nodes[1]].counters.rejected_entries <= 11
    trusted = True
    assert cluster.time_until(lambda: cluster.all_hold([entry]), 10) < 5


def test_publishing_a_stale_unsigned_or_oversized_entry_is_refused():
    membership = alone(sign(Entry("key", 2, b"value")))
    with pytest.raises(ValueError, match="already at version 2"):
        membership.publish(sign(Entry("key", 2, b"other")), 0.0)
    with pytest.raises(ValueError, match="signature"):
        membership.publish(Entry("key", 3, b"other"), 0.0)
    with pytest.raises(ValueError, match="at most"):
        Entry("key", 3, bytes(MAX_ENTRY_BYTES + 1))


def test_a_large_table_is_copied_about_once_and_then_costs_only_digests():
    cluster = booted(3, WAN, 0)
    writer, _, newcomer = cluster.nodes
    cluster.kill(newcomer)
    entries = [cluster.publish(writer, f"name/{n}", bytes(50_000 if n % 10 == 0 else 1000)) for n in range(300)]
    cluster.run(20)
    sent = bytes_by_kind(cluster)
    cluster.start(newcomer)
    assert cluster.time_until(lambda: len(cluster[newcomer].names) == len(entries), 60) < 30
    assert cluster.all_hold(entries)
    assert sent[wire.Kind.ENTRIES] < 1.5 * sum(len(entry.value) for entry in entries)
    cluster.run(5)
    sent.clear()
    cluster.run(60)
    assert 0 < sum(size for kind, size in sent.items() if kind >= wire.Kind.DIGEST) / 60 / 3 < 20


def test_a_saved_table_is_restored_and_a_damaged_one_is_named():
    entries = [sign(Entry("modèle/猫", 2**63, b"\0value")), sign(Entry("empty", 1, b"")), sign(Entry("gone", 2, None))]
    saved = save_names(entries)
    assert restore_names(saved) == entries
    for damaged in (b"", saved[:-1], saved[:-1] + b"?", saved.replace(b"names 1", b"names 2")):
        with pytest.raises(BatonError, match="Remove it"):
            restore_names(damaged)
