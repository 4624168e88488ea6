"""Which deployment an adapter runs on, and what that forbids. Pure."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from baton_agent.coordinator.desire import Desire
from baton_agent.coordinator.listings import Adapter, Listing
from baton_agent.coordinator.plan import Wishes
from baton_agent.errors import BatonError
from baton_agent.node.inventory import Model
from baton_agent.replica_names import deployment_of


def on_base(model: Model, base: Model) -> Adapter:
    assert model.base
    if base.content != model.base.content:
        raise _no_base(model, "another model")
    layer_bytes = tuple(model.manifest.adapter.layer_bytes)
    deploy = secrets.token_hex(8)
    return Adapter(model.name, deploy, model.digest, model.content, model.created, base.name, base.content, layer_bytes)


def deployed_base(model: Model, wishes: Wishes, replicas: int | None, desires: Iterable[Desire]) -> Desire | None:
    """Any deployment of the right weights will do, and one with the name that the adapter knows comes first."""
    assert model.base
    name, content = model.base.name.lower(), model.base.content
    able = [each for each in desires if each.model.content == content and not each.training]
    base = min(able, key=lambda each: each.model.name.lower() != name, default=None)
    count = sum(each.model.name == base.model.name for each in able) if base else 0
    if base and (wishes not in (Wishes(), base.wishes) or replicas not in (None, count)):
        raise BatonError(
            f"{model.name} runs on the pipeline of {base.model.name}, which is deployed with other options. Leave them "
            f"out, or first give them to `baton deploy {base.model.name}`."
        )
    return base


def stored_base(model: Model, entries: Sequence[Mapping[str, Any]], deployed: Iterable[str]) -> str:
    """The name under which the base can be deployed. `entries` are what the stores list."""
    assert model.base
    name, taken = model.base.name.lower(), {deployment_of(each).lower() for each in deployed}
    able = {each["name"] for each in entries if each.get("content") == model.base.content}
    if free := [each for each in able if each.lower() not in taken]:
        return str(min(free, key=lambda each: (each.lower() != name, each)))
    if able:
        raise BatonError(f"{model.name} needs the stored {min(able)}, and other weights are deployed under that name.")
    formats = {each.get("format") for each in entries if each["name"].lower() == name}
    namesake = "a GGUF, which takes no adapters" if "gguf" in formats else "another model"
    raise _no_base(model, namesake if formats else None)


def _no_base(model: Model, namesake: str | None) -> BatonError:
    assert model.base
    found = f"The stored {model.base.name} is {namesake}." if namesake else "No member that is up stores it."
    return BatonError(
        f"{model.name} is an adapter of {model.base.name}, as it was with the content {model.base.content[:12]}. "
        f"{found} Import the safetensors model that the adapter was made for, under any name."
    )


def note(adapter: Adapter, *, is_deployed: bool) -> str:
    how = "whose pipeline it shares" if is_deployed else "which is not running, and so is deployed with it"
    return f"{adapter.name} is an adapter of {adapter.base}, {how}."


def refuse_if_carrying(name: str, listings: Iterable[Listing]) -> None:
    """For a deployment that is about to stop, or to get other weights."""
    if carried := {each.name for listing in listings for each in listing.adapters if each.base.lower() == name.lower()}:
        commands = " and ".join(f"`baton undeploy {each}`" for each in sorted(carried))
        raise BatonError(f"{name} runs adapters, which would stop with it. Run {commands} first.")
