from dataclasses import replace
from random import Random

import pytest

from baton_agent.membership import rules, wire
from baton_agent.membership.effects import State
from baton_agent.membership.protocol import Membership
from baton_agent.membership.scenarios import booted, starve
from baton_agent.membership.simulator import LAN, WAN, Cluster, Network, is_signed

CLEAN_LAN = replace(LAN, loss=0.0)
SIZES = pytest.mark.parametrize("size", [2, 3, 8])


def tell(cluster, node, sender, *rumours):
    payload = wire.encode(wire.Signal(wire.Kind.GOSSIP, 0, 0.0, node, [wire.Rumour(*each) for each in rumours]))
    cluster.call(node, Membership.receive, sender, payload)


def every_link(cluster):
    return {(sender, node) for sender in cluster.nodes for node in cluster.nodes}


@pytest.mark.parametrize(
    ("news", "known", "wins"),
    [
        ((2, State.ALIVE), (1, State.LEFT), True),
        ((1, State.ALIVE), (1, State.SUSPECT), False),
        ((1, State.SUSPECT), (1, State.ALIVE), True),
        ((1, State.SUSPECT), (1, State.SUSPECT), False),
        ((1, State.DEAD), (2, State.ALIVE), False),
        ((1, State.DEAD), (1, State.LEFT), False),
    ],
)
def test_a_higher_incarnation_wins_and_then_the_graver_state(news, known, wins):
    assert rules.supersedes(*news, *known) is wins


def test_confirmations_shorten_a_suspicion_but_never_below_an_outage():
    times_s = [rules.suspicion_s(0.3, confirmations, 5, condemned=False) for confirmations in range(4)]
    assert times_s == pytest.approx([7.6, 6.275, 5.5, 5.5], abs=0.01)
    assert rules.suspicion_s(0.3, 0, 0, condemned=False) == 5.5
    assert rules.OUTAGE_S < rules.suspicion_s(0.3, 0, 5, condemned=True) < 5.5


def test_a_backlog_of_replies_is_one_sample():
    round_trip = rules.RoundTrip().after(0.0, 0.01).after(1.0, 1.01)
    for sent_s in range(2, 189):
        round_trip = round_trip.after(sent_s, 189.0)
    assert round_trip.samples_s == pytest.approx((0.01, 0.01, 1.0))
    assert round_trip.timeout_s == 0.3


def test_a_member_never_heard_from_is_not_alive_then_dead_then_alive_when_it_boots():
    cluster = Cluster(3, LAN, 0)
    first, second, late = cluster.nodes
    cluster.start(first)
    cluster.start(second)
    cluster.run(9.5)
    assert cluster.all_see(late, State.SUSPECT)
    cluster.run(1.5)
    assert cluster.all_see(late, State.DEAD)
    cluster.run(600)
    cluster.start(late)
    assert cluster.time_until(cluster.all_alive, 5) < 1
    assert cluster[late].member(late).incarnation == 1


@SIZES
def test_a_clean_stop_shows_as_left_and_a_restart_revives(size):
    cluster = booted(size, WAN, size)
    node = cluster.nodes[0]
    cluster.stop(node)
    cluster.run(30)
    assert cluster.all_see(node, State.LEFT)
    cluster.start(node)
    assert cluster.time_until(cluster.all_alive, 10) < 3
    assert not cluster.changes_to(State.DEAD)


@pytest.mark.parametrize("end", [Cluster.kill, Cluster.stop])
def test_a_node_restarted_ten_times_inside_the_suspicion_window_is_one_member(end):
    cluster = booted(3, LAN, 0)
    node = cluster.nodes[0]
    for _ in range(10):
        end(cluster, node)
        cluster.run(0.4)
        cluster.start(node)
        cluster.run(0.1)
    cluster.run(15)
    assert cluster.all_alive()
    assert not cluster.changes_to(State.DEAD)
    assert all(sorted(cluster[each].members()) == sorted(cluster.nodes) for each in cluster.nodes)
    (incarnation,) = {cluster[each].member(node).incarnation for each in cluster.nodes}
    assert incarnation <= 11


def test_the_roster_alone_decides_who_belongs():
    cluster = booted(3, LAN, 0)
    first, second, revoked = cluster.nodes
    cluster.kill(second)
    cluster.call(first, Membership.set_roster, [first, second])
    tell(cluster, first, second, (revoked, State.ALIVE, 9, revoked))
    cluster.run(15)
    assert set(cluster[first].members()) == {first, second}
    assert cluster[first].counters.messages_from_strangers > 0
    assert cluster[revoked].member(first).state is State.DEAD
    cluster.call(first, Membership.set_roster, cluster.nodes)
    cluster.run(1)
    assert cluster.all_see(revoked, State.ALIVE)


def test_gossip_does_not_flap_in_seven_minutes_on_a_slow_lossy_network():
    cluster = booted(3, replace(WAN, duplication=0.1), 0)
    cluster.run(420)
    assert sum(cluster[node].counters.refutations for node in cluster.nodes) <= 3


def test_an_accusation_repeated_228_times_is_refuted_once():
    cluster = booted(3, CLEAN_LAN, 0)
    accused, accuser, bystander = cluster.nodes
    for _ in range(228):
        tell(cluster, accused, accuser, (accused, State.SUSPECT, 1, accuser))
        tell(cluster, bystander, accuser, (accused, State.SUSPECT, 1, accuser))
        cluster.run(0.1)
    assert cluster[accused].counters.refutations == 1
    assert cluster.all_alive()


@pytest.mark.parametrize("incarnation", [1, 50, wire.MAX_INCARNATION])
def test_a_peer_whose_probes_succeed_is_never_declared_dead_whatever_gossip_says(incarnation):
    cluster = booted(3, WAN, 0)
    healthy, accuser, listener = cluster.nodes
    for step in range(60):
        rumour = (healthy, State.DEAD, min(incarnation + step, wire.MAX_INCARNATION), accuser)
        tell(cluster, listener, accuser, rumour)
        cluster.run(0.5)
    suspicion = cluster.changes_to(State.SUSPECT)[0].effect
    assert suspicion.probes_succeeding
    assert accuser in suspicion.reason
    assert not cluster.changes_to(State.DEAD)


def test_a_node_back_from_isolation_does_not_kill_those_it_gave_up_on():
    cluster = booted(8, LAN, 0)
    isolated = cluster.nodes[0]
    cluster.cut = cluster.links([isolated])
    cluster.run(30)
    cluster.cut = set()
    assert cluster.time_until(cluster.all_alive, 10) < 3
    assert all(isolated in (death.observer, death.effect.node) for death in cluster.changes_to(State.DEAD))


@pytest.mark.parametrize("both_ways", [False, True])
def test_a_member_reached_only_through_another_is_not_suspected(both_ways):
    cluster = booted(3, CLEAN_LAN, 0)
    first, second, _ = cluster.nodes
    cluster.cut = {(first, second), (second, first)} if both_ways else {(first, second)}
    cluster.run(60)
    assert not cluster.changes_to(State.SUSPECT)


def test_probes_stay_small_with_much_to_gossip_and_a_large_table():
    cluster = Cluster(80, LAN, 0)
    for node in cluster.nodes:
        cluster.start_acquainted(node)
    first, second = cluster.nodes[:2]
    cluster.publish(first, "roster", bytes(50_000))
    tell(cluster, first, second, *[(node, State.ALIVE, 2, node) for node in cluster.nodes])
    cluster.run(0.5)
    assert 1000 < cluster[first].counters.largest_probe_bytes <= 1100
    assert cluster.largest_probe_bytes <= 1200


@SIZES
@pytest.mark.parametrize("network", [LAN, WAN])
def test_a_four_second_outage_among_starved_agents_kills_nobody(size, network):
    for seed in range(8):
        cluster = booted(size, network, seed)
        starve(cluster, 15)
        cluster.run(2)
        cluster.cut = every_link(cluster) if seed % 2 else cluster.links(cluster.nodes[:1])
        cluster.run(4)
        cluster.cut = set()
        cluster.run(12)
        assert cluster.changes_to(State.SUSPECT)
        assert not cluster.changes_to(State.DEAD)


@SIZES
@pytest.mark.parametrize("pause_s", [0.8, 3, 187])
def test_a_node_that_was_paused_blames_nobody(size, pause_s):
    cluster = booted(size, replace(WAN, loss=0.0), 0)
    sleeper = cluster.nodes[0]
    for _ in range(1 if pause_s > 10 else 8):
        cluster.pause(sleeper, pause_s)
        cluster.run(pause_s + 0.07)
    cluster.run(10)
    assert cluster[sleeper].counters.pauses > 0
    assert cluster[sleeper].counters.failed_probes == 0
    assert not [death for death in cluster.changes_to(State.DEAD) if death.observer == sleeper]


def test_time_spent_paused_does_not_count_against_a_suspect_or_a_member_yet_to_be_heard():
    cluster = Cluster(3, CLEAN_LAN, 0)
    sleeper, suspect, unheard = cluster.nodes
    cluster.start(sleeper)
    cluster.start(suspect)
    cluster.run(2)
    cluster.cut = every_link(cluster)
    cluster.run(2)
    assert cluster[sleeper].member(suspect).state is State.SUSPECT
    cluster.pause(sleeper, 60)
    cluster.run(60)
    cluster.cut = set()
    cluster.start(unheard)
    cluster.run(5)
    assert cluster.all_alive()
    assert not [death for death in cluster.changes_to(State.DEAD) if death.observer == sleeper]


def test_a_node_that_is_late_for_every_tick_still_finds_a_death():
    cluster = booted(2, LAN, 0)
    survivor, victim = cluster.nodes
    cluster.kill(victim)
    for _ in range(100):
        cluster.pause(survivor, 0.8)
        cluster.run(0.801)
    assert cluster.all_see(victim, State.DEAD)


@pytest.mark.parametrize(("size", "victims"), [(3, 2), (8, 4), (8, 7)])
def test_several_deaths_at_once_are_known_within_ten_seconds(size, victims):
    for seed in range(5):
        cluster = booted(size, LAN, seed)
        for node in cluster.nodes[:victims]:
            cluster.kill(node)
        cluster.run(10)
        assert all(cluster.all_see(node, State.DEAD) for node in cluster.nodes[:victims])
        assert not any(death.effect.probes_succeeding for death in cluster.changes_to(State.DEAD))


@SIZES
def test_a_187_second_backlog_does_not_poison_the_timeouts(size):
    cluster = booted(size, LAN, 0)
    victim = cluster.nodes[0]
    cluster.hold(cluster.links([victim]), 187)
    cluster.run(188)
    assert cluster.all_alive()
    assert all(cluster[node].member(victim).round_trip_s < 0.51 for node in cluster.nodes[1:])
    cluster.kill(victim)
    assert cluster.time_until(lambda: cluster.all_see(victim, State.DEAD), 30) < 10


@pytest.mark.parametrize("round_trip_s", [2, 8])
def test_timeouts_grow_to_fit_a_path_that_is_slower_than_they_are(round_trip_s):
    cluster = booted(3, LAN, 0)
    cluster.network = Network(round_trip_s / 2, round_trip_s / 20)
    cluster.run(8 * round_trip_s)
    cluster.changes.clear()
    cluster.run(120)
    assert cluster.all_alive()
    assert not cluster.changes
    assert cluster[cluster.nodes[0]].member(cluster.nodes[1]).round_trip_s == pytest.approx(round_trip_s, rel=0.1)


def test_damaged_messages_are_counted_and_never_raise():
    cluster, random, seen = Cluster(3, WAN, 0).boot(), Random(0), {}
    cluster.on_send = lambda sender, node, payload: seen.setdefault(payload[1], payload)
    first, second, third = cluster.nodes
    cluster.run(3)
    cluster.publish(first, "early", b"value")
    cluster.cut = {(first, third), (second, first)}
    cluster.publish(second, "late", b"value")
    cluster.run(5)
    cluster.cut = set()
    cluster.run(5)
    assert set(seen) == set(wire.Kind)
    membership = Membership(first, cluster.nodes, 0.0, random, is_signed)
    for step in range(10_000):
        payload = bytearray(random.choice(list(seen.values())))
        for _ in range(random.randrange(4)):
            payload[random.randrange(len(payload))] = random.choice([0, 1, 0x7F, 0xFF, random.randrange(256)])
        membership.receive(second, bytes(payload[: random.choice([None, random.randrange(len(payload))])]), step / 100)
        membership.tick(step / 100)
    assert membership.counters.malformed_messages > 1000
    assert membership.counters.rejected_entries > 0
    assert all(is_signed(entry) for entry in membership.names.values())
