"""`baton rent`."""

import contextlib
import json
import math
import shutil
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from baton_agent.cli.options import AsJson
from baton_agent.cli.terminal import columns, printable, say
from baton_agent.diagnostics.standalone.access import Access
from baton_agent.errors import BatonError
from baton_agent.mesh.addresses import Address, as_ip
from baton_agent.mesh.authority import moment
from baton_agent.node.folder import StateFolder
from baton_agent.rental import keepsakes, remote, start
from baton_agent.rental.clock import Clock
from baton_agent.rental.fleet import Fleet
from baton_agent.rental.home import Doorway, Home
from baton_agent.rental.launch import Launch
from baton_agent.rental.ledger import Busy, Ledger, Machine, Phase
from baton_agent.rental.offers import CUDA_VERSION, Needs, Quote, dollars, quote
from baton_agent.rental.package import Package, read_package
from baton_agent.rental.signals import holding_signals
from baton_agent.rental.vast import Offer, Vast, one_line
from baton_agent.service.options import checked_run
from baton_agent.sizes import format_bytes, parse_bytes

rent = typer.Typer(no_args_is_help=True, help="Rent GPU nodes on vast.ai. VAST_API_KEY must hold the account's key.")

_LEAST_DISK_BYTES = 8 * 10**9
_RECENT_S = 86400


def _above_zero(value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise typer.BadParameter("Give a number above zero.")
    return value


_PRICE = typer.Option(metavar="DOLLARS", callback=_above_zero, help="For one machine for an hour, with its disk.")
Hours = Annotated[
    float, typer.Option(metavar="H", max=24 * 30, callback=_above_zero, help="Each machine then destroys itself.")
]
Gpu = Annotated[str | None, typer.Option(metavar="NAME", help="As `offers` shows it, such as 'RTX 4090'.")]
Disk = Annotated[str, typer.Option(metavar="60GB", help="Each machine's. It holds Baton, and its slices' weights.")]


@rent.command()
def offers(
    max_price: Annotated[float | None, _PRICE] = None,
    gpu: Gpu = None,
    hours: Hours = 1,
    disk: Disk = "60GB",
    package: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: what the cuda package runs on.")
    ] = None,
    limit: Annotated[int, typer.Option(min=1, help="How many to show.")] = 20,
    as_json: AsJson = False,
) -> None:
    """Show the machines that `up` would choose from, the cheapest first."""
    fleet = _fleet()
    needs = _needs(hours, disk, max_price or math.inf, gpu, read_package(package) if package else None)
    _tidy(fleet)
    found = _search(fleet, needs, 1)[:limit]
    if as_json:
        print(json.dumps([each.model_dump() | {"price": needs.price(each)} for each in found], indent=2))
    else:
        print(printable("\n".join(_offer_table(needs, found))))


@rent.command()
def up(
    max_price: Annotated[float, _PRICE],
    hours: Hours,
    package: Annotated[Path, typer.Option(metavar="FILE", help="The tar that each machine installs.")],
    count: Annotated[int, typer.Option(metavar="N", min=1, max=64, help="How many machines.")] = 1,
    gpu: Gpu = None,
    disk: Disk = "60GB",
    package_url: Annotated[
        str | None, typer.Option(metavar="URL", help="Machines fetch that same tar here. Default: it is sent by ssh.")
    ] = None,
    env: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="For each node. Repeatable.")] = None,
    collector: Annotated[
        str | None, typer.Option(metavar="ADDRESS", envvar="BATON_COLLECTOR", help="From `baton collector`.")
    ] = None,
    run: Annotated[str | None, typer.Option(metavar="ID", envvar="BATON_RUN", help="Default: this node's.")] = None,
    image: Annotated[str, typer.Option(metavar="NAME", help="A Docker image that has curl.")] = start.IMAGE,
    replacements: Annotated[int, typer.Option(metavar="N", min=0, help="How many may fail to start.")] = 3,
    patience: Annotated[
        float, typer.Option(metavar="MINUTES", callback=_above_zero, help="For a machine that gets no further.")
    ] = 10,
    yes: Annotated[bool, typer.Option("--yes", help="Rent without asking.")] = False,
) -> None:
    """Rent machines, and return when all have joined as compute nodes. If that fails, none is left."""
    fleet, settings, url = _fleet(), start.operators_settings(env or ()), start.checked_url(package_url)
    if any(map(fleet.vast.is_key_in, (*(env or ()), url or "", image, run or ""))):
        raise BatonError("An option holds the account's key, which a rented machine must never see. Leave it out.")
    if not url and not shutil.which("ssh"):
        raise BatonError("ssh is not installed on this host. Install OpenSSH's client, or give --package-url.")
    tar = read_package(package)
    needs = _needs(hours, disk, max_price, gpu, tar)
    with fleet.ledger.locked():
        with holding_signals() as check:
            fleet.doom(fleet.adopt(), "the `up` that rented it was killed")
            fleet.sweep(waits=False)
            check()
        doorway = fleet.home.doorway()
        settings |= _way_home(doorway, collector, run)
        agreed = quote(needs, _search(fleet, needs, count), count, replacements, tar.size_bytes)
        _show_quote(fleet, agreed, tar)
        if not yes:
            _ask()
        key = remote.public_key(fleet.ledger.folder)
        outfit = start.Outfit(tar, url, settings, image, needs.disk_gb, fleet.vast.url, key)
        with holding_signals() as check:
            machines = Launch(fleet, agreed, outfit, doorway.cluster, 60 * patience, check).run()
            with contextlib.suppress(OSError):  # to fail now would say that nothing is rented
                _show_machines(fleet, machines)
    _tell(f"Each destroys itself at {moment(machines[0].deadline_s)}. To keep its logs, run `baton rent down` first.")


@rent.command("list")
def list_(
    everything: Annotated[bool, typer.Option("--all", help="With those that ended over a day ago.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show the rented machines, with their state and their cost so far."""
    fleet = _fleet()
    try:
        _tidy(fleet)
    finally:  # the record matters most when the provider cannot be asked
        since_s = 0 if everything else fleet.clock.now_s() - _RECENT_S
        machines = [each for each in fleet.ledger.machines.values() if _is_shown(each, since_s)]
        if as_json:
            print(json.dumps(_views(fleet, machines), indent=2))
        else:
            _show_machines(fleet, machines)


@rent.command()
def down(
    names: Annotated[list[str] | None, typer.Argument(metavar="[NODE]...", help="Default: all of them.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Even a node whose journal could not be saved.")] = False,
) -> None:
    """Save each machine's logs and journal, then destroy it and revoke its node."""
    fleet = _fleet()
    with fleet.ledger.locked(), holding_signals():
        wanted = {name.lower() for name in names or ()}
        if unknown := wanted - {machine.name for machine in fleet.ledger.machines.values()}:
            raise BatonError(f"No rented machine is named {', '.join(sorted(unknown))}. See `baton rent list`.")
        fleet.adopt()
        machines = [machine for machine in fleet.ledger.open() if not wanted or machine.name in wanted]
        now_s = fleet.clock.now_s()
        precious = [each.label for each in machines if each.phase is Phase.READY and now_s < each.deadline_s]
        fleet.doom(machines, "it was given back")
        fleet.sweep(precious=() if force else precious)
    _show_machines(fleet, [fleet.ledger.machines[machine.label] for machine in machines])


def _fleet() -> Fleet:
    state, clock = StateFolder.locate(), Clock()
    return Fleet(Ledger(state.rentals, _tell), Vast.from_environment(clock), Home(state), clock, _tell)


def _tell(text: str) -> None:
    with contextlib.suppress(OSError):
        say(text)


def _tidy(fleet: Fleet) -> None:
    """Finishes what earlier commands could not."""
    try:
        with fleet.ledger.locked(), holding_signals():
            strays = [machine.label for machine in fleet.adopt()]
            fleet.sweep(waits=False)
    except Busy:
        return _tell("Another `baton rent` is at work, and keeps the record.")
    for machine in fleet.ledger.open():
        if machine.label in strays:
            _tell(f"{machine.name} was left by an `up` that was killed, and has not joined. Run `baton rent down`.")
        if machine.account != fleet.vast.account:
            _tell(f"{machine.name} was rented with another VAST_API_KEY or VAST_URL, and this key does not see it.")
    return None


def _needs(hours: float, disk: str, max_price: float, gpu: str | None, package: Package | None) -> Needs:
    # While it is installed, there are the tar, its contents, and the release.
    least_bytes = max(_LEAST_DISK_BYTES, 2 * package.size_bytes + package.installed_bytes if package else 0)
    if (disk_bytes := parse_bytes(disk)) < least_bytes:
        raise BatonError(f"--disk must be at least {format_bytes(least_bytes, round_up=True)}, and more for weights.")
    wants_cuda = package is None or package.flavour != "cpu"
    return Needs(hours, math.ceil(disk_bytes / 1e9), max_price, gpu=gpu, wants_cuda=wants_cuda)


def _search(fleet: Fleet, needs: Needs, count: int) -> list[Offer]:
    found = needs.ranked(fleet.vast.offers(needs.filters()))
    if len(found) < count:
        terms = [f"{needs.disk_gb} GB of disk for {needs.hours:g} hours"]
        terms += [f"at most ${needs.max_price:g} an hour"] * (needs.max_price < math.inf)
        terms += [f"a card named {needs.gpu}"] * bool(needs.gpu)
        terms += [f"a card and a driver for CUDA {CUDA_VERSION:g}, as the cuda package needs"] * needs.wants_cuda
        lack = f"Only {len(found)} of the {count} machines are" if found else "No machine is"
        raise BatonError(f"{lack} on offer with {', '.join(terms)}. Ask for less, and see `baton rent offers`.")
    return found


def _way_home(doorway: Doorway, collector: str | None, run: str | None) -> dict[str, str]:
    checked_run(run := run or doorway.run)
    settings = {"BATON_RELAY": ",".join(map(str, doorway.relays)), "BATON_RUN": run}
    _warn_if_private("relay", doorway.relays)
    if collector:
        access = Access.parse(collector, "send")
        settings["BATON_COLLECTOR"] = access.line()
        _warn_if_private("collector", [access.address])
    return settings


def _warn_if_private(role: str, addresses: Sequence[Address]) -> None:
    if all(each.is_loopback or ((ip := as_ip(each.host)) and not ip.is_global) for each in addresses):
        say(f"Warning: the {role} is at {addresses[0]}, a private address that a rented machine is unlikely to reach.")


def _show_quote(fleet: Fleet, agreed: Quote, package: Package) -> None:
    needs = agreed.needs
    lines = [
        *_offer_table(needs, agreed.first_choices),
        f"The most that it can cost is {dollars(agreed.rent + agreed.traffic)}:",
        f"  {dollars(agreed.rent)} for {agreed.count} x {needs.hours:g} hours at up to ${needs.max_price:g}, "
        f"each with {needs.disk_gb} GB of disk",
        f"  {dollars(agreed.traffic)} for {agreed.traffic_gb} GB of traffic each way, which fills every disk once. "
        f"vast.ai has no cap: each GB more is up to ${needs.max_traffic_price:.3f}",
        "The owner of a rented host can see the text that passes through its slice.",
    ]
    if held := fleet.ledger.open():
        lines.append(f"That is besides what is rented already: {', '.join(machine.name for machine in held)}.")
    if not needs.wants_cuda:
        lines.append(f"Warning: {package.path.name} is the cpu package, so the cards will be paid for and NOT USED.")
    say("\n".join(lines))


def _ask() -> None:
    if not sys.stdin or not sys.stdin.isatty():
        raise BatonError("Nothing was rented, since there is no terminal to ask. To agree to that cost, add --yes.")
    print("Type yes to rent: ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise BatonError("Nothing was rented.")


def _offer_table(needs: Needs, found: Iterable[Offer]) -> list[str]:
    rows = [
        (
            str(offer.id),
            f"{offer.num_gpus}x {one_line(offer.gpu_name, 40)}",
            f"{offer.num_gpus * offer.gpu_ram / 1024:.0f} GiB",
            f"{offer.cuda_max_good or 0:.1f}",
            f"{needs.price(offer):.3f}",
            f"{offer.inet_down_cost:.3f}",
            f"{offer.inet_up_cost:.3f}",
            one_line(offer.geolocation or "", 40),
        )
        for offer in found
    ]
    return columns([("OFFER", "CARDS", "MEMORY", "CUDA", "$/HOUR", "$/GB IN", "$/GB OUT", "PLACE"), *rows])


def _is_shown(machine: Machine, since_s: float) -> bool:
    return machine.ended_s is None or (machine.instance is not None and machine.ended_s > since_s)


def _views(fleet: Fleet, machines: Sequence[Machine]) -> list[dict[str, Any]]:
    """Scripts depend on these names."""
    nodes = {}
    with contextlib.suppress(BatonError):
        nodes = fleet.home.nodes()
    return [
        {
            "name": machine.name,
            "label": machine.label,
            "instance": machine.instance,
            "gpu": machine.gpu,
            "state": _state(machine),
            "reason": machine.reason or None,
            "node": nodes.get(machine.name, {}).get("state"),
            "problems": nodes.get(machine.name, {}).get("problems", []),
            "price": machine.price,
            "cost": machine.cost(fleet.clock.now_s()),
            "deadline_s": machine.deadline_s,
            "logs": str(logs) if (logs := keepsakes.folder_of(fleet.ledger.folder, machine)).exists() else None,
        }
        for machine in machines
    ]


def _state(machine: Machine) -> str:
    if machine.phase is Phase.ENDED:
        return "destroyed"
    if machine.instance is None:
        return "unconfirmed"
    return "destroying" if machine.phase is Phase.DOOMED else machine.status or "created"


def _show_machines(fleet: Fleet, machines: Sequence[Machine]) -> None:
    if not machines:
        return print("No machine is rented.")
    views = _views(fleet, machines)
    rows = [
        (
            *(str(view[name] or "-") for name in ("name", "instance", "gpu", "state", "node")),
            f"{view['price']:.3f}",
            dollars(view["cost"]),
            moment(machine.ended_s or machine.deadline_s),
        )
        for machine, view in zip(machines, views, strict=True)
    ]
    lines = columns([("NAME", "INSTANCE", "CARDS", "STATE", "NODE", "$/HOUR", "SO FAR", "UNTIL"), *rows])
    lines += [f"{view['name']}: {one_line(problem)}" for view in views for problem in view["problems"]]
    lines.append(f"About {dollars(sum(view['cost'] for view in views))} so far, besides traffic.")
    return print(printable("\n".join(lines)))
