"""The pure parts."""

import itertools
from dataclasses import replace
from pathlib import Path
from random import Random

import pytest

from baton_agent.diagnostics.checks import host, links, ports
from baton_agent.diagnostics.checks.links import Reading
from baton_agent.diagnostics.checks.outcome import Level
from baton_agent.diagnostics.checks.pipeline import first_damaged
from baton_agent.mesh.addresses import Address
from baton_agent.mesh.mesh import Route
from baton_agent.mesh.roster import Node, Role
from baton_agent.node.cards import Obstacle
from baton_agent.node.folder import StateFolder
from baton_agent.node.resources import Resources
from baton_worker.stub import stamped

GB = 10**9
FIT = host.Host(Resources(64 * GB, 8), [], ["avx2"], Path("/state"), 500 * GB, None, None, [], 1.8e9, True)
A = Node(key=b"a" * 32, name="a", role=Role.MEMBER, endpoints=(Address("127.0.0.1", 7447),))
B = Node(key=b"b" * 32, name="b", role=Role.MEMBER, endpoints=(Address("192.0.2.2", 7447),))
GOOD = Reading(Route.RELAYED, 0.2, 0.05, 10e6)


def test_a_fit_host_and_a_long_but_sound_link_pass():
    assert {outcome.level for outcome in [*host.judge("a", FIT), links.judge(A, B, GOOD)]} == {Level.OK}


@pytest.mark.parametrize(
    ("change", "check", "level", "words"),
    [
        ({"missing_features": ["POPCNT"]}, "cpu", Level.FAULT, "lacks POPCNT"),
        ({"processor_flags": ["avx"]}, "cpu", Level.WARNING, "lacks AVX2"),
        ({"free": Resources(GB // 10, 8)}, "memory", Level.FAULT, "100 MB"),
        ({"free": Resources(GB // 2, 8)}, "memory", Level.WARNING, "500 MB"),
        ({"disk_bytes": 0}, "disk", Level.FAULT, "The disk is full"),
        ({"disk_bytes": GB}, "disk", Level.WARNING, "1 GB is free in /state"),
        ({"write_failure": "Disk quota exceeded"}, "disk", Level.FAULT, "Disk quota exceeded"),
        ({"driver_fault": "version mismatch"}, "cards", Level.FAULT, "version mismatch"),
        ({"obstacles": [Obstacle(1, (), "torch cannot use it.")]}, "cards", Level.WARNING, "torch cannot use it."),
        ({"is_clock_synchronised": False}, "clock", Level.WARNING, "2027-01-15 08:00:00 UTC"),
    ],
)
def test_each_flaw_of_a_host_gives_one_finding_with_a_remedy(change, check, level, words):
    (found,) = (outcome for outcome in host.judge("a", replace(FIT, **change)) if outcome.level is not Level.OK)
    assert (found.check, found.level, words in found.cause, bool(found.remedy)) == (check, level, True, True)


def test_a_folder_that_takes_no_file_is_a_fault():
    (disk,) = (outcome for outcome in host.check_host("a", StateFolder(Path("/proc"))) if outcome.check == "disk")
    assert (disk.level, disk.cause.startswith("Nothing can be written in /proc")) == (Level.FAULT, True)


@pytest.mark.parametrize(
    ("reading", "level", "words"),
    [
        (Reading(Route.NONE, failure="silence"), Level.FAULT, "Let UDP through to 192.0.2.2:7447"),
        (Reading(Route.RELAYED, failure="silence"), Level.FAULT, "relayed path from a to b is open, but carries"),
        (replace(GOOD, round_trip_s=3.0), Level.FAULT, "Check the relay"),
        (replace(GOOD, round_trip_s=0.5), Level.WARNING, "500.0 ms"),
        (replace(GOOD, bytes_per_s=125e3), Level.WARNING, "1.0 Mbit/s"),
        (replace(GOOD, clock_ahead_s=-30), Level.WARNING, "b is 30 s behind that of a"),
    ],
)
def test_each_flaw_of_a_link_is_named(reading, level, words):
    found = links.judge(A, B, reading)
    assert (found.level, words in f"{found.cause} {found.remedy}") == (level, True)


def test_a_mesh_on_loopback_is_a_warning_only_if_others_are_elsewhere():
    assert ports.judge_held(A, None, [A]).level is Level.OK
    assert ports.judge_held(A, None, [A, B]).level is Level.WARNING


@pytest.mark.parametrize("count", range(1, 7))
def test_the_rounds_hold_each_ordered_pair_once_and_no_node_sends_twice_in_one(count):
    rounds = list(links.rounds(range(count)))
    assert sorted(itertools.chain(*rounds)) == list(itertools.permutations(range(count), 2))
    assert all(len(set(ends)) == count for pairs in rounds for ends in zip(*pairs, strict=True))


def test_damage_anywhere_is_found_and_damage_to_the_data_is_traced_to_its_hop():
    random = Random(7)
    for _ in range(300):
        count, sent = random.randint(1, 5), random.randbytes(100)
        hop, payload = random.choice([None, *range(count + 1)]), bytearray(sent)
        place = random.randrange(100 + 32 * (hop or 0))
        for index in range(count + 1):
            if index == hop:
                payload[place] ^= 1 << random.randrange(8)
            payload = bytearray(stamped(bytes(payload))) if index < count else payload
        found = first_damaged(sent, bytes(payload), count)
        assert found == hop if hop is None or place < 100 else found is not None
