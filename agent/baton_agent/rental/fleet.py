"""Keeps the record true, and destroys what is doomed. Whoever calls it holds the record's lock."""

import math
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from baton_agent.errors import BatonError
from baton_agent.mesh.authority import moment
from baton_agent.rental import keepsakes, verdicts
from baton_agent.rental.clock import Clock
from baton_agent.rental.home import Home
from baton_agent.rental.ledger import Ledger, Machine, Phase
from baton_agent.rental.vast import Instance, ProviderError, Vast
from baton_agent.rental.verdicts import DESTROYED, RELABELLED

POLL_S = 3.0
_INSIST_S = 30.0  # for how long one command goes on destroying an instance that is still listed
_SAVERS = 8

type Sightings = dict[str, list[Instance]]  # by label


class StillBilling(BatonError):
    """A machine that should be gone may not be."""


@dataclass(frozen=True)
class Fleet:
    ledger: Ledger
    vast: Vast
    home: Home
    clock: Clock
    tell: Callable[[str], None]  # it must not raise, even if the terminal has gone

    def survey(self) -> Sightings:
        """Brings the record up to date. Gives the instances that are ours."""
        sightings: Sightings = {}
        for listed in self.vast.instances(self.ledger.machines):
            sightings.setdefault(str(listed.label), []).append(listed)
        for machine in list(self.ledger.machines.values()):
            instance = next(iter(sightings.get(machine.label, ())), None)
            # A listing may lag, and pages shift under their reader.
            if not instance and machine.instance is not None and machine.phase is not Phase.ENDED:
                instance = self.vast.instance(machine.instance)
                if instance and instance.label == machine.label:
                    sightings[machine.label] = [instance]
            self.ledger.put(judged := verdicts.judged(machine, instance, self.vast.account, self.clock.now_s()))
            has_just_ended = judged.phase is Phase.ENDED and machine.phase is not Phase.ENDED
            if has_just_ended and judged.account != self.vast.account:
                self.tell(
                    f"{machine.name} is past its deadline, and was rented with another VAST_API_KEY or VAST_URL. "
                    f"Check in vast.ai's console that {machine.label} is gone."
                )
        return sightings

    def adopt(self) -> list[Machine]:
        """Takes on the machines of a killed `up` that have joined. Gives those that are known not to have."""
        starting = [machine for machine in self.ledger.open() if machine.phase is Phase.STARTING]
        try:
            nodes = self.home.nodes() if starting else {}
        except BatonError as error:
            names = ", ".join(machine.name for machine in starting)
            self.tell(f"An `up` that was killed left {names}, which may or may not have joined. {error}")
            return []
        for machine in starting:
            if machine.name in nodes:
                self.ledger.amend(machine.label, phase=Phase.READY)
        return [machine for machine in starting if machine.name not in nodes]

    def doom(self, machines: Iterable[Machine], reason: str) -> None:
        for machine in machines:
            self.ledger.put(verdicts.doomed(self.ledger.machines[machine.label], reason))

    def sweep(self, *, waits: bool = True, precious: Collection[str] = ()) -> None:
        """Saves the logs of every doomed machine, and destroys it. Raises `StillBilling`.

        `waits` is for creates that may yet take effect. A label in `precious` is spared if its journal was not saved.
        """
        if not self.ledger.machines:
            return
        until_s: dict[int, float] = {}  # by instance
        faults: dict[str, str] = {}
        spared: list[str] = []
        while True:
            doomed = self._doomed_instances(faults)
            targets = [each for each in doomed if self.clock.now_s() < until_s.get(each.id, math.inf)]
            for instance in self._save([each for each in targets if each.id not in until_s]):
                if instance.label in precious and instance.status == "running":
                    self.ledger.amend(str(instance.label), phase=Phase.READY, reason="")
                    spared.append(str(instance.label))
                    targets.remove(instance)
            is_repeated = any(each.id in until_s for each in targets)
            for instance in targets:
                until_s.setdefault(instance.id, self.clock.now_s() + _INSIST_S)
                self._destroy(instance, faults)
            is_awaited = waits and any(verdicts.may_yet_appear(each, self.clock.now_s()) for each in self._doomed())
            if not targets and not is_awaited:
                break
            if is_repeated or not targets:
                self.clock.sleep(POLL_S)
        self._withdraw()
        self._report(faults, spared)

    def _doomed(self) -> list[Machine]:
        return [machine for machine in self.ledger.open() if machine.phase is Phase.DOOMED]

    def _doomed_instances(self, faults: dict[str, str]) -> list[Instance]:
        """One that cannot be seen is known by the id that its create gave."""
        sightings: Sightings = {}
        try:
            sightings = self.survey()
            faults.pop("", None)
        except ProviderError as error:
            faults[""] = str(error)
        return [
            instance
            for machine in self._doomed()
            if machine.instance is not None and machine.status != RELABELLED and machine.account == self.vast.account
            for instance in sightings.get(machine.label)
            or [Instance(id=machine.instance, label=machine.label, actual_status=machine.status)]
        ]

    def _save(self, instances: list[Instance]) -> list[Instance]:
        """Gives those of which no journal was saved."""

        def save(instance: Instance) -> bool:
            machine = self.ledger.machines[str(instance.label)]
            self.tell(f"{machine.name}: saving its logs.")
            folder = keepsakes.folder_of(self.ledger.folder, machine)
            missed = ", ".join(keepsakes.save(self.ledger.folder, machine, instance, self.vast, self.home))
            outcome = f"could not save all of {missed}. The causes and the rest are" if missed else "its logs are"
            self.tell(f"{machine.name}: {outcome} in {folder}")
            return keepsakes.has_journal(folder)

        with ThreadPoolExecutor(_SAVERS) as savers:
            return [each for each, is_saved in zip(instances, savers.map(save, instances), strict=True) if not is_saved]

    def _destroy(self, instance: Instance, faults: dict[str, str]) -> None:
        machine = self.ledger.machines[str(instance.label)]
        try:
            if self.vast.destroy(instance.id) and machine.status != DESTROYED:
                self.ledger.amend(machine.label, status=DESTROYED)
                self.tell(f"{machine.name}: instance {instance.id} is being destroyed, because {machine.reason}.")
        except ProviderError as error:
            faults[machine.label] = str(error)

    def _withdraw(self) -> None:
        for machine in list(self.ledger.machines.values()):
            is_over = machine.phase is Phase.ENDED or (
                machine.phase is Phase.DOOMED and machine.account == self.vast.account
            )
            if machine.ticket and is_over:
                try:
                    self.home.withdraw(machine.ticket)
                except BatonError as error:
                    self.tell(f"{machine.name} is not yet revoked, so run `baton rent list` later. {error}")
                    return
                self.ledger.amend(machine.label, ticket=None)

    def _report(self, faults: dict[str, str], spared: Collection[str]) -> None:
        lines = []
        for machine in self.ledger.open():
            if machine.label in spared:
                cause = (
                    "Its journal could not be saved, so it was kept. `baton rent down --force` destroys it "
                    f"regardless, and it destroys itself at {moment(machine.deadline_s)}."
                )
            elif machine.phase is not Phase.DOOMED:
                continue
            elif machine.account != self.vast.account:
                cause = "It was rented with another VAST_API_KEY or VAST_URL, and this key does not see it."
            elif machine.status == RELABELLED:
                cause = "Its label was changed, so Baton will not touch it."
            elif machine.instance is None and "" not in faults:
                self.tell(
                    f"{machine.name} was asked for and has not appeared. `baton rent list` destroys it if it does."
                )
                continue
            else:
                cause = faults.get(machine.label) or faults.get("") or "vast.ai still lists it."
            instance = f"label {machine.label}" if machine.instance is None else f"instance {machine.instance}"
            lines.append(f"  {machine.name} ({instance}, ${machine.price:.3f} an hour): {cause}")
        if lines:
            remedy = "Run `baton rent down` again, or destroy them in vast.ai's console."
            raise StillBilling("\n".join(["These machines MAY STILL BE BILLING:", *lines, remedy]))
        if "" in faults:
            raise ProviderError(faults[""])
