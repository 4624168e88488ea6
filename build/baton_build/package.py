"""`make package`: the stages, in order."""

import json
from pathlib import Path

from baton_build.archive import Layer
from baton_build.bom import write_bom
from baton_build.cache import scratch_folder
from baton_build.components import Component, locked_components
from baton_build.deb import build_deb
from baton_build.dist import KINDS, check_key, publish, withdraw
from baton_build.emit import artifact_path, assemble
from baton_build.environment import tool_environment
from baton_build.freeze import freeze_agent
from baton_build.licences import licences_layer, write_licences
from baton_build.llama import llama_components
from baton_build.lockfile import read_lock
from baton_build.recipe import Flavour, Recipe, read_pyproject, read_recipe
from baton_build.runtime import libraries_layer, worker_layer
from baton_build.sandbox import BareHost
from baton_build.source import unpack_source
from baton_build.verify import verify


def package(root: Path, flavour_name: str, *, card_architectures: str = "", signing_key: str = "") -> Path:
    """Return the tar. The .deb and the papers are beside it."""
    published = {kind: artifact_path(root, flavour_name, kind) for kind in KINDS}
    # First of all, so that an earlier build cannot be mistaken for this one, however this one ends.
    withdraw(list(published.values()))

    recipe = read_recipe(root)
    flavour = recipe.flavour(flavour_name, card_architectures)
    with scratch_folder() as work, scratch_folder() as home:
        if signing_key:
            check_key(signing_key, work)
        host = BareHost(tool_environment(recipe, "toolchain"), home)
        host.check()
        staged = {kind: work / path.name for kind, path in published.items()}
        _make_candidate(recipe, flavour, host.toolchain, work, staged)
        report = verify(recipe, flavour, staged["tar"], host, work)
        staged["gates.json"].write_text(json.dumps(report, indent=2) + "\n")
        build_deb(staged["tar"], staged["deb"])
        publish(work, list(published.values()), signing_key)
    return published["tar"]


def _make_candidate(recipe: Recipe, flavour: Flavour, toolchain: Path, work: Path, staged: dict[str, Path]) -> None:
    agent_environment = tool_environment(recipe, "agent", shipped=True)
    libraries = libraries_layer(recipe, flavour, agent_environment, toolchain)
    source = unpack_source(recipe, agent_environment, work / "source")
    worker = worker_layer(recipe, source, agent_environment, toolchain, work / "worker")
    installer, agent = freeze_agent(recipe, agent_environment, toolchain, source)

    baton, parts = _baton(recipe, flavour), _parts(recipe, flavour, agent, libraries)
    everything = [baton, *(component for part in parts.values() for component in part)]
    licences = licences_layer(recipe.root, everything, toolchain, work / "licences")
    manifest = assemble(recipe, flavour, installer, [agent, libraries, worker, licences], staged["tar"])
    manifest.rename(staged["manifest.json"])
    write_licences(licences, staged["licences.txt"])
    write_bom(staged["cdx.json"], baton, staged["tar"], parts)


def _baton(recipe: Recipe, flavour: Flavour) -> Component:
    purl = f"pkg:generic/baton@{recipe.version}?flavour={flavour.name}"
    licence = read_pyproject(recipe.root)["project"]["license"]
    return Component("baton", recipe.version, purl, licence, {"LICENSE": (recipe.root / "LICENSE").read_bytes()})


def _parts(recipe: Recipe, flavour: Flavour, agent: Layer, libraries: Layer) -> dict[str, list[Component]]:
    lock = read_lock(recipe, flavour.name)
    return {
        "agent": locked_components(read_lock(recipe, "agent"), agent.packages),
        "runtime": [*locked_components(lock, libraries.packages), *llama_components(recipe, flavour, lock)],
    }
