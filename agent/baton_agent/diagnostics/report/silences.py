"""Why nodes lost each other: a process died or froze, a link was cut, or what carried their traffic went.

A node that kept recording while others listed it as dead was cut off. One whose next process follows no stop, or whose
machine says that nothing listens, was killed. If its events only end, either is possible, and the finding says so.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from baton_agent.diagnostics import events
from baton_agent.diagnostics.report import absences
from baton_agent.diagnostics.report.absences import Loss, Outage
from baton_agent.diagnostics.report.evidence import Evidence
from baton_agent.diagnostics.report.finding import (
    Finding,
    Kind,
    duration,
    episodes,
    hour,
    listed,
    once_all,
    relay_named,
)

# Losses that begin within this time have one cause.
_TOGETHER_S = 10.0
# A freeze this long is a fault even if nobody missed the node.
_LONG_FREEZE_S = 10.0
# Beyond three heartbeats, for the last of them to arrive.
_OVERDUE_S = 2.0
_MOST_VIEWS = 6

_WHAT_TO_CHECK = "cables, routes, and firewalls on UDP. `baton doctor` tries each link."
_CANNOT_TELL = "The evidence cannot tell a machine that is down or suspended from a link that is still cut."
_ASK_THERE = "`baton bundle` on {node} can, and so can another here once it is back."


def silence_findings(evidence: Evidence) -> Iterator[Finding]:
    losses = absences.losses(evidence)
    outages: dict[str, list[Outage]] = {}
    for outage in absences.outages(evidence):
        outages.setdefault(outage.node, []).append(outage)
    for loss in losses:
        if not _outage_behind(loss, outages) and (shown := _refusal(evidence, loss) or _stall(evidence, loss, losses)):
            outages.setdefault(loss.peer, []).append(shown)

    caused: dict[Outage, list[Loss]] = {outage: [] for each in outages.values() for outage in each}
    cuts, unseen = [], []
    for loss in losses:
        if cause := _outage_behind(loss, outages) or _carrier_behind(evidence, loss, caused):
            caused[cause].append(loss)
        elif evidence.ran(loss.peer, loss.from_s, loss.dead_s):
            cuts.append(loss)
        else:
            unseen.append(loss)
    for outage, its_losses in caused.items():
        if finding := _outage_finding(evidence, outage, its_losses):
            yield finding
    for group in episodes(cuts, lambda loss: (loss.from_s, loss.from_s), _TOGETHER_S):
        yield _partition(evidence, group)
    for group in episodes(unseen, lambda loss: (loss.from_s, loss.from_s), _TOGETHER_S):
        yield _silence(evidence, group)
    explained = {loss.peer for loss in losses if loss.until_s is None}
    explained |= {outage.node for outage in caused if outage.until_s is None}
    yield from _overdue(evidence, explained | evidence.revoked_s.keys())


def _outage_behind(loss: Loss, outages: dict[str, list[Outage]]) -> Outage | None:
    own_freezes = (outage for outage in outages.get(loss.observer, ()) if outage.how == "frozen")
    return next((outage for outage in (*outages.get(loss.peer, ()), *own_freezes) if outage.explains(loss)), None)


def _refusal(evidence: Evidence, loss: Loss) -> Outage | None:
    """Behind NAT, a peer's address may be some other machine's, so a relayed one proves nothing."""
    if loss.relayed or evidence.ran(loss.peer, loss.from_s, loss.dead_s):
        return None
    for knock in evidence.of(events.Knocked, loss.from_s, loss.dead_s + _TOGETHER_S):
        if (knock.node, knock.event.peer, knock.event.refused) == (loss.observer, loss.peer, True):
            proof = f"At {hour(knock.time_s)} its machine answered that nothing listens at {knock.event.address}."
            return Outage(loss.peer, "killed", _last_sign_s(evidence, loss), loss.until_s, proof)
    return None


def _stall(evidence: Evidence, loss: Loss, losses: list[Loss]) -> Outage | None:
    """A cut in either direction fails the probes of both sides. So a node that missed nobody was not probing."""
    if loss.verdict is None or loss.until_s is None or not evidence.ran(loss.peer, loss.from_s, loss.until_s):
        return None
    changes = evidence.of(events.MemberChanged, loss.from_s - _TOGETHER_S, loss.dead_s)
    if any(each.node == loss.peer and each.event.state == "suspect" for each in changes) or any(
        other.observer == loss.peer and other.from_s <= loss.dead_s <= other.span[1] for other in losses
    ):
        return None
    proof = "Its process lived, and suspected nobody meanwhile, as it would have if its link were cut."
    return Outage(loss.peer, "frozen", loss.from_s, loss.until_s, proof)


def _last_sign_s(evidence: Evidence, loss: Loss) -> float:
    ends_s = (life.last_s for life in evidence.lives(loss.peer))
    return next((end_s for end_s in ends_s if loss.from_s - _TOGETHER_S <= end_s <= loss.dead_s), loss.from_s)


def _carrier_behind(evidence: Evidence, loss: Loss, outages: Iterable[Outage]) -> Outage | None:
    """The outage of a third node that took a relayed path with it. Any node forwards, but a relay does if one runs."""
    if not loss.relayed:
        return None
    has_relay = any(evidence.is_relay(node) and node not in evidence.revoked_s for node in evidence.roles)
    for outage in outages:
        may_carry = evidence.is_relay(outage.node) or not (has_relay or outage.node in (loss.observer, loss.peer))
        lasted = (outage.until_s or math.inf) >= loss.dead_s - absences.SHORTEST_FREEZE_S
        if may_carry and lasted and abs(outage.from_s - loss.from_s) <= _TOGETHER_S:
            return outage
    return None


def _outage_finding(evidence: Evidence, outage: Outage, losses: list[Loss]) -> Finding | None:
    node, is_relay = evidence.name(outage.node), evidence.is_relay(outage.node)
    subject = f"The {relay_named(node)}" if is_relay else f"Node {node}"
    stranded = [loss for loss in losses if outage.node not in (loss.observer, loss.peer)]
    lasted_s = (outage.until_s or math.inf) - outage.from_s
    facts = [f"Its last event was at {hour(outage.from_s)}, and it recorded no stop. {outage.proof}"]
    match outage.how:
        case "stopped" if stranded:
            kind, facts = Kind.RELAY, []
            headline = f"{subject} was stopped while it carried the traffic between other nodes."
            remedy = f"Start {node} again, or give the others another way to each other, such as a relay."
        case "frozen" if losses or lasted_s >= _LONG_FREEZE_S or (is_relay and _delayed_any(evidence, outage)):
            kind = Kind.RELAY if is_relay else Kind.NODE_FROZEN
            held = " held messages: it" * is_relay
            headline = f"{subject}{held} was frozen for {duration(lasted_s)}."
            remedy = (
                f"Find what suspended or starved the process on {node}: swapping, a paused virtual machine, or load."
            )
            facts = [outage.proof]
        case "killed":
            kind, headline = Kind.NODE_KILLED, f"{subject} was killed: its process died with no clean stop."
            remedy = (
                f"Start it again, or run `baton revoke {node}` if it is gone for good. "
                "`journalctl -k` and `journalctl -u baton` on its host may say what ended it."
            )
        case "rebooted":
            kind, headline = Kind.NODE_KILLED, f"{subject} was killed: its machine restarted with no clean stop."
            remedy = f"Look for a power cut or a crash of the kernel: `journalctl -b -1` on {node}."
        case _:
            return None
    apart = listed(evidence.name(each) for loss in stranded for each in (loss.observer, loss.peer))
    return Finding(
        kind,
        node,
        outage.from_s,
        headline,
        remedy,
        outage.until_s,
        evidence=(*facts, *_views(evidence, losses)),
        consequences=(f"{apart} lost each other, since their traffic went through it.",) if stranded else (),
        lasting=True,
        involves=_parties(stranded) | {outage.node},
    )


def _delayed_any(evidence: Evidence, outage: Outage) -> bool:
    delays = evidence.of(events.ReplyDelayed, outage.from_s, (outage.until_s or math.inf) + _TOGETHER_S)
    return any(each.event.path == "relayed" for each in delays)


def _partition(evidence: Evidence, losses: list[Loss]) -> Finding:
    """Of nodes that all went on running."""
    nodes, pairs = _parties(losses), {frozenset((loss.observer, loss.peer)) for loss in losses}
    strangers = {node: frozenset(other for other in nodes if frozenset((node, other)) in pairs) for node in nodes}
    kept_running = "Their heartbeats went on meanwhile, so every process was running."
    for relay in filter(evidence.is_relay, nodes):
        if len(nodes) > 2 and strangers[relay] == nodes - {relay}:
            headline = f"The {relay_named(evidence.name(relay))} passed no messages: every node lost it while it ran."
            remedy = f"Check the link of {evidence.name(relay)}, and that UDP can reach its port."
            return _lost_link(evidence, Kind.RELAY, [relay], headline, remedy, losses, kept_running)
    # Nodes that lost the same others are one side. Of two equal sides, the one without the coordinator is cut off.
    coordinators = evidence.coordinators
    worst = max(
        sorted(nodes), key=lambda node: (len(strangers[node]), not evidence.is_relay(node), node not in coordinators)
    )
    side = [node for node in nodes if strangers[node] == strangers[worst]]
    here, there = (listed(map(evidence.name, each)) for each in (side, strangers[worst]))
    headline = f"A network partition cut {_nodes(side)} {here} off from {there}."
    remedy = f"Check the network between {here} and {there}: {_WHAT_TO_CHECK}"
    return _lost_link(evidence, Kind.PARTITION, side, headline, remedy, losses, kept_running)


def _silence(evidence: Evidence, losses: list[Loss]) -> Finding:
    """Of nodes whose own events for that time are not to be had."""
    peers, observers = sorted({loss.peer for loss in losses}), sorted({loss.observer for loss in losses})
    names, witnesses = listed(map(evidence.name, peers)), listed(map(evidence.name, observers))
    fact = f"No event of {names} is held for the time just after {hour(_last_sign_s(evidence, losses[0]))}."
    relays = list(filter(evidence.is_relay, peers))
    if relays and all(loss.relayed or loss.peer in relays for loss in losses):
        kind, blamed, names = Kind.RELAY, relays, listed(map(evidence.name, relays))
        headline = f"The {relay_named(names)} stopped passing messages to and from {witnesses}."
        remedy = f"Check that {names} is running, and that UDP can reach its port from {witnesses}."
        doubt = (
            f"The evidence cannot tell a relay that is down or holds messages from a cut in the link of {witnesses}."
        )
    elif len(peers) > 1 and len(observers) == 1:
        kind, blamed = Kind.PARTITION, observers
        headline = f"A network partition seems to have cut node {witnesses} off: it lost {names} at once."
        remedy = f"Check the network of {witnesses}: {_WHAT_TO_CHECK}"
        doubt = f"The evidence cannot rule out that {names} all went down together. `baton bundle` on one of them can."
    else:
        kind, blamed = Kind.NODE_SILENT, peers
        headline = f"{_nodes(peers).title()} {names} went silent: killed with its machine, or cut off by a partition."
        remedy = f"Check that {names} is up and running Baton, and then its network. If it is gone for good, revoke it."
        doubt = f"{_CANNOT_TELL} {_ASK_THERE.format(node=names)}"
    return replace(_lost_link(evidence, kind, blamed, headline, remedy, losses, fact), doubt=doubt)


def _lost_link(
    evidence: Evidence, kind: Kind, blamed: list[str], headline: str, remedy: str, losses: list[Loss], fact: str
) -> Finding:
    return Finding(
        kind,
        listed(map(evidence.name, blamed)),
        losses[0].from_s,
        headline,
        remedy,
        once_all(loss.until_s for loss in losses),
        evidence=(fact, *_views(evidence, losses)),
        lasting=True,
        involves=_parties(losses) if kind is Kind.RELAY else frozenset(blamed),
        via_relay=all(loss.relayed or loss.verdict is None for loss in losses),
    )


def _overdue(evidence: Evidence, explained: set[str]) -> Iterator[Finding]:
    """Nodes whose heartbeats have stopped, though nobody has given a verdict: it is too early, or they are alone."""
    now_s = evidence.vantage.now_s
    if now_s is None:
        return
    lasts = {node: evidence.lives(node)[-1] for node in list(evidence.histories)}
    quiet = {node for node, life in lasts.items() if now_s - life.last_s > 3 * life.heartbeat_s + _OVERDUE_S}
    for node in quiet - explained:
        life, name, cluster = lasts[node], evidence.name(node), evidence.histories[node].cluster
        is_listened_to = evidence.vantage.is_collector or evidence.histories[node].coordinator in lasts.keys() - quiet
        witnesses = [
            each for other, each in evidence.histories.items() if each.cluster == cluster and other not in quiet
        ]
        # A verdict of weeks ago has rotated out of the journals, and only the snapshots still show it.
        views = (view for each in witnesses if each.snapshot for view in each.snapshot.event.members)
        is_dead = any((view.peer, view.state) == (node, "dead") for view in views)
        # Those that still run would have given their verdict by now, so it is only the events that do not arrive.
        is_vouched_for = witnesses and not is_dead and now_s - life.last_s > 3 * _TOGETHER_S
        if life.heartbeat_s and is_listened_to and not is_vouched_for:
            yield Finding(
                Kind.NODE_SILENT,
                name,
                life.last_s,
                f"Node {name} went silent: it was killed, or cut off by a partition.",
                f"Check that {name} is up and running Baton, and then its network.",
                doubt=f"The evidence cannot tell which. {_ASK_THERE.format(node=name)}",
                evidence=(
                    f"Its heartbeats, one every {life.heartbeat_s:g} s, end at {hour(life.last_s)} with no stop.",
                ),
                lasting=bool(cluster),
                involves=frozenset([node]),
            )


def _views(evidence: Evidence, losses: list[Loss]) -> list[str]:
    return [describe(evidence, loss) for loss in losses[:_MOST_VIEWS]]


def describe(evidence: Evidence, loss: Loss) -> str:
    observer, peer = evidence.name(loss.observer), evidence.name(loss.peer)
    if loss.verdict is None:
        return f"{observer} lost its path to the {relay_named(peer)} at {hour(loss.dead_s)}."
    probes = "were" if loss.verdict.probes_succeeding else "were not"
    return (
        f"{observer} listed {peer} as dead at {hour(loss.dead_s)}, at incarnation {loss.verdict.incarnation}: "
        f"{loss.verdict.reason}. Its probes {probes} succeeding, and the path had been "
        f"{'relayed' if loss.relayed else 'direct'}."
    )


def _parties(losses: list[Loss]) -> frozenset[str]:
    return frozenset(node for loss in losses for node in (loss.observer, loss.peer))


def _nodes(nodes: list[str]) -> str:
    return "nodes" if len(nodes) > 1 else "node"
