"""What follows for a recorded machine from what the provider says of it."""

from baton_agent.rental.ledger import Machine, Phase
from baton_agent.rental.vast import Instance

DESTROYED = "destroyed"
RELABELLED = "relabelled"
# How long a command waits for a new instance to be listed.
LATE_S = 60.0
# After this, a create that was never answered is taken to have failed. Its label is still watched.
CERTAIN_S = 3600.0


def judged(machine: Machine, instance: Instance | None, account: str, now_s: float) -> Machine:
    """`instance` has its label, or else its id. None means that neither was found, in a listing that was whole."""
    if instance is None:
        return _absent(machine, account, now_s)
    if instance.label != machine.label:
        return machine.but(status=RELABELLED)
    addresses = instance.ssh_addresses
    machine = machine.but(
        instance=instance.id,
        account=account,
        status=DESTROYED if machine.status == DESTROYED else instance.status,
        ssh=machine.ssh if set(addresses) <= set(machine.ssh) else addresses,  # the order says which one works
    )
    if machine.phase is Phase.ENDED:
        return machine.but(phase=Phase.DOOMED, ended_s=None, reason="it appeared after it was given up")
    if now_s > machine.deadline_s:
        return doomed(machine, "it outlived its deadline")
    return machine


def doomed(machine: Machine, reason: str) -> Machine:
    return machine if machine.phase in (Phase.DOOMED, Phase.ENDED) else machine.but(phase=Phase.DOOMED, reason=reason)


def may_yet_appear(machine: Machine, now_s: float) -> bool:
    """Whether it is worth waiting for."""
    return machine.status is None and now_s < machine.asked_s + LATE_S


def _absent(machine: Machine, account: str, now_s: float) -> Machine:
    is_due = now_s > machine.deadline_s
    if machine.phase is Phase.ENDED or (machine.account != account and not is_due) or may_yet_appear(machine, now_s):
        return machine
    if machine.instance is None and now_s < machine.asked_s + CERTAIN_S:
        return doomed(machine, "vast.ai never said whether it was rented")
    reason = machine.reason or ("its deadline came" if is_due else "vast.ai no longer lists it")
    ended_s = now_s if machine.status == DESTROYED else min(now_s, machine.deadline_s)
    return machine.but(phase=Phase.ENDED, ended_s=ended_s, reason=reason)
