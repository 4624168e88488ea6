"""Shows a deploy as it goes, for `baton deploy` and `baton serve`."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from baton_agent.cache_type import CacheType
from baton_agent.cli.progress import showing_progress
from baton_agent.cli.terminal import say
from baton_agent.errors import BatonError
from baton_agent.sizes import format_bytes


def summary(plan: Mapping[str, Any]) -> str:
    count, replicas = len(plan["slices"]), len({part["replica"] for part in plan["slices"]})
    slices = f"{count} slices" if count > 1 else "1 slice"
    memory = format_bytes(sum(part["estimated_bytes"] for part in plan["slices"]), round_up=True)
    shape, in_all = (f"{replicas} replicas in {slices}, each with", " in all") if replicas > 1 else (f"{slices},", "")
    cache = "q8_0 cache" if plan["cache_type"] == CacheType.Q8_0 else "cache"
    return (
        f"{plan['name']}: {shape} context {plan['context']}, parallel {plan['parallel']}, "
        f"a {cache} of {plan['cache_tokens']} tokens, at most {memory} of memory{in_all}."
    )


def with_replicas(rows: list[list[str]], plan: Mapping[str, Any]) -> list[list[str]]:
    """A table of the slices, with a column more if they are of several replicas."""
    numbers = ["REPLICA", *(str(part["replica"]) for part in plan["slices"])]
    return [[number, *row] for number, row in zip(numbers, rows, strict=True)] if plan["replicas"] > 1 else rows


@contextlib.contextmanager
def showing_rollout(name: str) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Gives a function for each of the events of `views.progress`. It raises the error that one of them carries."""
    with showing_progress(in_bytes=False) as progress:

        def show(event: Mapping[str, Any]) -> None:
            # Output that goes to a full disk is no reason to give up a deploy.
            with contextlib.suppress(OSError):
                match event:
                    case {"waiting": _}:
                        progress(f"Waiting to load {name}", 0, 0)
                    case {"plan": plan}:
                        say("\n".join([summary(plan), *plan["notes"]]))
                    case {"copied": done_bytes, "of": total_bytes}:
                        progress(f"Copying {name}, {format_bytes(total_bytes)}", done_bytes, total_bytes)
                    case {"loaded": fraction}:
                        progress(f"Loading {name}", round(1000 * fraction), 1000)
                    case {"error": reason}:
                        raise BatonError(reason)

        yield show
