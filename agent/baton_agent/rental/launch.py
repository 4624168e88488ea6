"""`up`: rents machines and sees each into the cluster, or else leaves none."""

import contextlib
import secrets
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import IO

from baton_agent.errors import BatonError
from baton_agent.rental import verdicts
from baton_agent.rental.fleet import POLL_S, Fleet, StillBilling
from baton_agent.rental.ledger import NAME_PREFIX, Machine, Phase
from baton_agent.rental.offers import Quote
from baton_agent.rental.remote import Remote, Unreachable, last_words
from baton_agent.rental.start import Outfit
from baton_agent.rental.vast import Ambiguous, Instance, Missing, Offer, ProviderError, Refused, one_line
from baton_agent.sizes import format_bytes

# The life of an invite, and so the longest that a machine may take to join.
LONGEST_START_S = 3600.0
_MOST_VANISHED = 20  # offers, besides one for each machine
_MOST_UPLOADS = 3
_HOPELESS = ("exited", "unknown", "offline")
_REPEAT_S = 30.0
_OUTAGE_S = 60.0  # of the provider or of our node, which machines that are starting can sit out


class _Failed(Exception):
    """A machine will not join. The text follows "because"."""


@dataclass
class _Start:
    """What is known of a machine that is starting, beyond the record."""

    label: str
    moved_s: float
    """When it last got further than it had been."""
    marks: set[object] = field(default_factory=set)
    stage: str = ""
    told_s: float = 0
    is_admitted: bool = False
    has_joined: bool = False
    trouble: str = ""
    uploads: int = 0
    upload: tuple[subprocess.Popen[bytes], IO[bytes]] | None = None

    def end_upload(self) -> None:
        if self.upload:
            (process, errors), self.upload = self.upload, None
            process.kill()
            with errors:
                if process.wait() > 0:
                    self.trouble = f"sending the package failed: {last_words(errors)}"


class Launch:
    def __init__(
        self, fleet: Fleet, quote: Quote, outfit: Outfit, cluster: str, patience_s: float, check: Callable[[], None]
    ) -> None:
        """`check` raises if the operator wants it ended. It is called between steps, so that none is left half done."""
        self._fleet, self._ledger, self._clock = fleet, fleet.ledger, fleet.clock
        self._quote, self._outfit, self._cluster = quote, outfit, cluster
        self._patience_s, self._check = patience_s, check
        self._deadline_s = fleet.clock.now_s() + 3600 * quote.needs.hours
        self._starts: list[_Start] = []
        self._offers = list(quote.first_choices)
        self._tried: set[int] = set()  # offers
        self._hosts: dict[str, int] = {}  # by label
        self._failed_hosts: set[int] = set()
        self._failures = self._vanished = 0
        self._blind_since_s: float | None = None

    def run(self) -> list[Machine]:
        """Returns when all are in the cluster at once."""
        try:
            while not self._advance():
                self._clock.sleep(POLL_S)
            self._check()
        except BaseException as error:
            self._undo(error)
            raise
        for start in self._starts:
            self._ledger.amend(start.label, phase=Phase.READY)
        return [self._ledger.machines[start.label] for start in self._starts]

    def _undo(self, error: BaseException) -> None:
        for start in self._starts:
            start.end_upload()
        self._fleet.doom((self._ledger.machines[start.label] for start in self._starts), "`up` did not finish")
        if self._starts:
            self._fleet.tell("Destroying the machines that this command rented.")
        try:
            self._fleet.sweep()
        except BatonError as leak:
            raise leak if isinstance(error, StillBilling) else BatonError(f"{error}\n{leak}") from error

    def _advance(self) -> bool:
        while len(self._starts) < self._quote.count:
            self._check()
            self._rent(self._next_offer())
        try:
            sightings, nodes = self._fleet.survey(), self._fleet.home.nodes()
        except BatonError as error:
            self._check()
            self._blind_since_s = self._blind_since_s or self._clock.now_s()
            if self._clock.now_s() > self._blind_since_s + _OUTAGE_S:
                raise
            self._fleet.tell(f"Trying again. {error}")
            return False
        self._blind_since_s = None
        causes = []
        for start in list(self._starts):
            self._check()
            instance = next(iter(sightings.get(start.label, ())), None)
            start.has_joined = nodes.get(self._ledger.machines[start.label].name, {}).get("state") == "alive"
            try:
                self._tend(start, instance)
            except _Failed as failure:
                start.end_upload()
                self._fleet.doom([machine := self._ledger.machines[start.label]], str(failure))
                self._starts.remove(start)
                self._failed_hosts.add(self._hosts[start.label])
                causes.append(f"{machine.name} failed, because {failure}.")
        for cause in causes:
            self._count_failure(cause)
        # Before any is replaced, or more machines would bill than were agreed to.
        if causes or any(self._ledger.machines[label].phase is Phase.DOOMED for label in sightings):
            self._fleet.sweep(waits=False)
        return sum(start.has_joined for start in self._starts) == self._quote.count

    def _count_failure(self, cause: str) -> None:
        self._failures += 1
        if self._failures > self._quote.replacements:
            raise BatonError(f"{cause} That is one more than --replacements {self._quote.replacements} allows.")
        self._fleet.tell(f"{cause} Another will take its place.")

    def _next_offer(self) -> Offer:
        def is_fresh(offer: Offer) -> bool:
            return offer.id not in self._tried and offer.machine_id not in self._failed_hosts

        if self._clock.now_s() >= self._deadline_s:
            raise BatonError("The hours ran out before the machines had joined. Give more --hours.")
        if not any(map(is_fresh, self._offers)):
            self._offers = self._quote.needs.ranked(self._fleet.vast.offers(self._quote.needs.filters()))
        offer = next(filter(is_fresh, self._offers), None)
        if offer is None or self._vanished > _MOST_VANISHED + self._quote.count:
            raise BatonError("No offer is left at the prices that were agreed. Try again, or raise --max-price.")
        self._tried.add(offer.id)
        return offer

    def _rent(self, offer: Offer) -> None:
        fleet, now_s, token = self._fleet, self._clock.now_s(), secrets.token_hex(8)
        invite, ticket = fleet.home.invite(min(LONGEST_START_S, self._deadline_s - now_s))
        machine = Machine(
            label=f"baton-{self._cluster}-{token}",
            name=NAME_PREFIX + token[:6],
            account=fleet.vast.account,
            ticket=ticket,
            gpu=f"{offer.num_gpus}x {one_line(offer.gpu_name, 40)}",
            price=self._quote.needs.price(offer),
            asked_s=now_s,
            deadline_s=self._deadline_s,
        )
        order = self._outfit.order(machine.label, machine.name, invite, now_s, self._deadline_s)
        self._ledger.add(machine)
        self._starts.append(start := _Start(machine.label, now_s))
        self._hosts[machine.label] = offer.machine_id
        try:
            instance = fleet.vast.create(offer.id, order)
        except Ambiguous as error:
            start.trouble = str(error)
            fleet.tell(f"{machine.name} may or may not be rented, so its label is being looked for. {error}")
        except ProviderError as error:
            self._starts.remove(start)
            self._ledger.amend(machine.label, phase=Phase.ENDED, ended_s=now_s, reason="vast.ai did not rent it")
            if isinstance(error, Missing):
                self._vanished += 1
                fleet.tell(f"Offer {offer.id} has gone.")
            elif isinstance(error, Refused):
                self._count_failure(f"Offer {offer.id} was refused: {error}")
            else:
                raise
            fleet.sweep(waits=False)
        else:
            self._ledger.amend(machine.label, instance=instance)
            fleet.tell(f"{machine.name} is instance {instance}: {machine.gpu} at ${machine.price:.3f} an hour.")

    def _tend(self, start: _Start, instance: Instance | None) -> None:
        """Raises `_Failed`."""
        machine, now_s = self._ledger.machines[start.label], self._clock.now_s()
        if machine.phase is not Phase.STARTING:
            raise _Failed(machine.reason)
        if instance is None:
            if not verdicts.may_yet_appear(machine, now_s):
                raise _Failed("vast.ai no longer lists it under its label")
            return None
        said = f' ("{one_line(instance.status_msg)}")' if instance.status_msg else ""
        if instance.status in _HOPELESS:
            raise _Failed(f"vast.ai says that it is {instance.status}{said}")
        if start.has_joined:
            start.end_upload()
            start.moved_s = now_s
            return self._note(start, "has joined")
        self._admit(start, instance)
        if instance.status == "running":
            self._supply(start, machine)
        else:
            start.trouble = ""
            self._note(start, f"is {instance.status}", instance.status_msg)
        if now_s > start.moved_s + self._patience_s:
            trouble = f" ({start.trouble})" if start.trouble else said
            raise _Failed(f"it got no further for {self._patience_s / 60:g} minutes. It {start.stage}{trouble}")
        if now_s > machine.asked_s + LONGEST_START_S:
            raise _Failed("it had not joined after an hour. If the package is slow to send, use --package-url")
        return None

    def _admit(self, start: _Start, instance: Instance) -> None:
        """The start script adds the key too. This way works on a machine where that never ran."""
        if not start.is_admitted:
            start.is_admitted = True
            with contextlib.suppress(ProviderError):
                self._fleet.vast.admit(instance.id, self._outfit.ssh_key)

    def _supply(self, start: _Start, machine: Machine) -> None:
        remote, package = Remote(self._ledger.folder, machine), self._outfit.package
        if start.upload and start.upload[0].poll() is not None:
            start.end_upload()
        try:
            progress = remote.progress()
        except Unreachable as error:
            start.trouble = str(error)
            return self._note(start, "is running, and ssh does not reach it")
        self._ledger.amend(start.label, ssh=remote.addresses)
        if progress.failure:
            raise _Failed(progress.failure)
        if progress.has_package:
            start.trouble = ""
            return self._note(start, "is installing and joining")
        if not self._outfit.package_url and not start.upload:
            if start.uploads == _MOST_UPLOADS:
                raise _Failed(start.trouble or "it does not keep the package")
            errors = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the upload)
            start.upload, start.uploads = (remote.upload(package, errors), errors), start.uploads + 1
        amount = f": {100 * progress.received_bytes // package.size_bytes}% of {format_bytes(package.size_bytes)}"
        return self._note(start, "is receiving the package", (start.uploads, progress.received_bytes), amount)

    def _note(self, start: _Start, stage: str, detail: object = None, amount: str = "") -> None:
        """Only what was never seen before is progress, so a machine that goes back and forth is given up too."""
        now_s = self._clock.now_s()
        if (stage, detail) not in start.marks:
            start.marks.add((stage, detail))
            start.moved_s = now_s
        if stage != start.stage or (amount and now_s > start.told_s + _REPEAT_S):
            start.stage, start.told_s = stage, now_s
            self._fleet.tell(f"{self._ledger.machines[start.label].name} {stage}{amount}.")
