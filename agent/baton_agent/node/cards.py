"""Which of this host's cards each backend cannot use, and why. The planner is not shown those."""

import functools
import json
import re
import threading
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from baton_agent.errors import BatonError
from baton_agent.node import resources
from baton_agent.node.folder import StateFolder
from baton_agent.node.jobs import Job, run_job
from baton_agent.node.resources import Card, Resources
from baton_contract.cards import CudaSupport
from baton_contract.worker_pb2 import FORMAT_GGUF, FORMAT_SAFETENSORS

BACKENDS: dict[int, str] = {FORMAT_SAFETENSORS: "torch (safetensors)", FORMAT_GGUF: "llama.cpp (GGUF)"}
_MEMORY_LIMIT_BYTES = 4_000_000_000
_TIME_LIMIT_S = 120.0
_TARGET = re.compile(r"(?P<form>sm|compute)_(?P<number>\d+)(?P<only>[af]?)")
_asking = threading.Lock()


@dataclass(frozen=True)
class Obstacle:
    format: int
    uuids: tuple[str, ...]
    words: str  # A sentence or two for the operator, which start in lower case.


def find_obstacles(state: StateFolder) -> tuple[Obstacle, ...]:
    """With no card it starts nothing. Otherwise it blocks for seconds, once for each set of cards and driver."""
    cards, fault = resources.own_cards()
    if fault:
        reason = f"the NVIDIA driver reports {fault!r}. Check nvidia-smi"
        return tuple(Obstacle(each, (), f"{name} cannot use any card: {reason}.") for each, name in BACKENDS.items())
    if not cards:
        return ()
    with _asking:
        return judge(cards, _ask_backends(state, tuple(replace(card, free_bytes=0) for card in cards)))


@functools.cache
def _ask_backends(state: StateFolder, cards: tuple[Card, ...]) -> dict[int, CudaSupport]:
    def ask(model_format: int) -> CudaSupport:
        uuids = [card.uuid for card in cards if card.uuid]
        job = Job(["cards", str(model_format)], "asks it", _MEMORY_LIMIT_BYTES, _TIME_LIMIT_S, cards=uuids)
        try:
            return CudaSupport(**json.loads(run_job(state, job)))
        except BatonError as error:
            return CudaSupport(True, start_failure=" ".join(str(error).split()))

    with ThreadPoolExecutor() as threads:
        return dict(zip(BACKENDS, threads.map(ask, BACKENDS), strict=True))


def judge(cards: Sequence[Card], supports: Mapping[int, CudaSupport]) -> tuple[Obstacle, ...]:
    """One for each backend and reason."""
    refused: dict[tuple[int, str], list[Card]] = {}
    for model_format, support in supports.items():
        for card in cards:
            if reason := _why_not(card, support):
                refused.setdefault((model_format, reason), []).append(card)
    return tuple(
        Obstacle(each, tuple(card.uuid for card in some), f"{BACKENDS[each]} cannot use {name(some)}: {reason}.")
        for (each, reason), some in refused.items()
    )


def name(cards: Iterable[Card]) -> str:
    return ", ".join(f"{card.name} ({card.uuid[:12]})" if card.uuid else card.name for card in cards)


def _why_not(card: Card, support: CudaSupport) -> str | None:
    if not card.uuid:
        return "the NVIDIA driver cannot read it. Check nvidia-smi"
    if not support.is_built_in:
        return "it was built without CUDA. Install Baton's cuda package to use cards"
    needed = support.cuda_version or 0
    too_old = (
        f"the driver supports CUDA {_version(card.driver_cuda_version)}, and it needs {_version(needed)}. "
        "Upgrade the NVIDIA driver"
    )
    if support.start_failure:
        # Machine code runs under any driver of the same major version.
        if card.driver_cuda_version // 1000 < needed // 1000:
            return too_old
        return f"its CUDA does not start ({support.start_failure.rstrip('.')}). Mend that, and restart the node"
    targets = [target for text in support.targets if (target := _TARGET.fullmatch(text))]
    forms = {target["form"] for target in targets if _runs_on(target, card.capability)}
    if not forms:
        built_for = ", ".join(f"{number / 10:.1f}" for number in sorted({int(target["number"]) for target in targets}))
        return f"the card has compute capability {card.capability / 10:.1f}, and it was built for {built_for or 'none'}"
    # A driver cannot compile PTX that is newer than itself.
    return too_old if forms == {"compute"} and card.driver_cuda_version < needed else None


def _runs_on(target: re.Match[str], capability: int) -> bool:
    """A suffix ties a target to one architecture (a), or to one family (f)."""
    number = int(target["number"])
    if target["only"] == "a":
        return capability == number
    stays_in_family = target["form"] == "sm" or target["only"] == "f"
    return capability >= number and not (stays_in_family and capability // 10 != number // 10)


def _version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"


def without_unusable(room: Resources, obstacles: Iterable[Obstacle]) -> Resources:
    unusable = {uuid for obstacle in obstacles for uuid in obstacle.uuids}
    return replace(room, cards=tuple(card for card in room.cards if card.uuid not in unusable))
