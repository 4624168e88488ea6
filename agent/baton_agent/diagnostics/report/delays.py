"""Messages that came, but late, and where they waited."""

from collections.abc import Iterator

from baton_agent.diagnostics import events
from baton_agent.diagnostics.report.evidence import Evidence, Moment
from baton_agent.diagnostics.report.finding import Finding, Kind, duration, episodes, hour, listed, relay_named
from baton_agent.membership.rules import OUTAGE_S

type _Delay = Moment[events.ReplyDelayed]

# A lossy link between continents makes a reply this late now and then, so one alone must outlast an outage.
_LATE_S = 2.0
_OFTEN = 3
_STARTING_S = 3.0
_EPISODE_GAP_S = 30.0


def delay_findings(evidence: Evidence) -> Iterator[Finding]:
    late = [each for each in evidence.of(events.ReplyDelayed) if each.event.delay_s >= _LATE_S]
    late = [each for each in late if not _waited_at_an_end(evidence, each)]
    relayed = [each for each in late if each.event.path == "relayed"]
    for delays in (relayed, [each for each in late if each.event.path == "direct"]):
        for episode in episodes(delays, _span, _EPISODE_GAP_S):
            if len(episode) >= _OFTEN or max(each.event.delay_s for each in episode) >= OUTAGE_S:
                yield _blame(evidence, episode)


def _span(delay: _Delay) -> tuple[float, float]:
    return delay.time_s - delay.event.delay_s, delay.time_s


def _waited_at_an_end(evidence: Evidence, delay: _Delay) -> bool:
    """Whether either process was still starting, or paused for so much of the time that the network was not slow."""
    sent_s, came_s = _span(delay)
    lives = (*evidence.lives(delay.node), *evidence.lives(delay.event.peer))
    if any(
        life.started and life.enrolled_s and life.first_s <= sent_s <= life.enrolled_s + _STARTING_S for life in lives
    ):
        return True
    pauses = evidence.of(events.Paused, sent_s, came_s + _LATE_S)
    paused_s = sum(each.event.late_s for each in pauses if each.node in (delay.node, delay.event.peer))
    return paused_s >= delay.event.delay_s / 3


def _blame(evidence: Evidence, delays: list[_Delay]) -> Finding:
    pairs = {frozenset((each.node, each.event.peer)) for each in delays}
    nodes, shared = frozenset.union(*pairs), frozenset.intersection(*pairs)
    from_s, until_s = _span(delays[0])[0], max(each.time_s for each in delays)
    longest = duration(max(each.event.delay_s for each in delays))
    relays = [node for node in evidence.roles if evidence.is_relay(node) and node not in evidence.revoked_s]
    is_relayed = delays[0].event.path == "relayed"
    # If the others went on reporting, and found each other prompt, what is slow is the link of the one node.
    is_singled_out = len(shared) == 1 and all(evidence.ran(node, from_s, until_s) for node in nodes - shared)
    doubt = ""
    if is_relayed and relays and not is_singled_out:
        kind, node = Kind.RELAY, listed(map(evidence.name, relays))
        headline = f"The {relay_named(node)} held messages for up to {longest}."
        remedy = (
            f"Check the load and the link of {node}. Or open a UDP port between the nodes, so that they need no relay."
        )
        if shared:
            doubt = f"The evidence cannot rule out a slow link at {listed(map(evidence.name, shared))}."
    else:
        kind, node = Kind.SLOW_LINK, listed(map(evidence.name, shared or nodes))
        where = f"The link of node {node}" if len(shared) == 1 else f"The network between {node}"
        headline = f"{where} delayed messages for up to {longest}."
        remedy = "Look for a transfer that fills that link, or for loss on it. `baton doctor` times each link."
    between = listed(" - ".join(sorted(map(evidence.name, pair))) for pair in pairs)
    return Finding(
        kind,
        node,
        from_s,
        headline,
        remedy,
        until_s if until_s < evidence.end_s - _EPISODE_GAP_S else None,
        doubt,
        (f"{len(delays)} replies came late on {delays[0].event.path} paths, until {hour(until_s)}: {between}.",),
        repeated_s=until_s,
        involves=nodes | frozenset(relays if kind is Kind.RELAY else ()),
        via_relay=is_relayed,
    )
