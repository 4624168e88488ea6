import random

import pytest

from baton_agent.diagnostics.envelope import Record
from baton_agent.diagnostics.events import STANDALONE, Heartbeat
from baton_agent.diagnostics.report.clocks import Clocks


def beat(true_s, ahead_s, *, node="b", process="b1", reference="a", error_s=0.0, round_trip_s=0.002, reference_s=0.0):
    """`reference_s` is how far the reference is ahead of the truth."""
    sample = Heartbeat(2.0, 0.0, reference, reference and ahead_s - reference_s + error_s, round_trip_s)
    return Record("run", node, node, process, 1, true_s + ahead_s, true_s - 900, sample)


def test_a_sample_from_a_slow_lopsided_trip_gives_way_to_a_quick_one():
    chance = random.Random(0)
    trips_s = [chance.uniform(0.2, 4) for _ in range(50)]
    trips_s[30] = 0.004
    beats = [beat(1000 + 2 * n, 77, error_s=chance.uniform(-s, s) / 2, round_trip_s=s) for n, s in enumerate(trips_s)]
    clocks = Clocks(beats)
    assert [clocks.time_s(each) for each in beats] == pytest.approx(range(1000, 1100, 2), abs=0.002)


def test_a_clock_that_is_put_right_while_the_link_is_down_moves_no_event():
    beats = [beat(1000, -3600), beat(1002, 0, reference=None), beat(1004, 0)]
    assert [Clocks(beats).time_s(each) for each in beats] == pytest.approx([1000, 1002, 1004])
    assert Clocks(beats).offset("b").ahead_s == 0


def test_a_clock_that_drifts_is_followed():
    beats = [beat(1000 + 60 * n, 0.006 * n) for n in range(1000)]
    beats = [Record("run", "b", "b", "b1", 1, each.wall_s, each.wall_s - 900, each.event) for each in beats]
    clocks = Clocks(beats)
    assert max(abs(clocks.time_s(each) - 1000 - 60 * n) for n, each in enumerate(beats)) < 0.03


def test_a_process_that_never_had_a_link_borrows_its_nodes_offset_and_a_stranger_keeps_its_own_time():
    clocks = Clocks([beat(1000, 50)])
    assert clocks.time_s(beat(2000, 50, process="b2", reference=None)) == 2000
    assert clocks.time_s(beat(2000, 50, node="c", process="c1", reference=None)) == 2050


def test_nodes_that_sample_the_coordinator_and_nodes_that_sample_the_collector_agree():
    beats = [
        beat(1000, 20, reference_s=5),
        beat(1000, 5, node="a", process="a1", reference=STANDALONE),
        beat(1000, -9, node="c", process="c1", reference=STANDALONE),
    ]
    assert [Clocks(beats).time_s(each) for each in beats] == pytest.approx([1000] * 3)
