"""`make package`: the stages, in order."""

from pathlib import Path

from baton_build.cache import scratch_folder
from baton_build.emit import artifact_path, assemble, publish
from baton_build.environment import tool_environment
from baton_build.freeze import freeze_agent
from baton_build.recipe import read_recipe
from baton_build.runtime import libraries_layer, worker_layer
from baton_build.sandbox import BareHost
from baton_build.source import unpack_source
from baton_build.verify import verify


def package(root: Path, flavour_name: str) -> Path:
    artifact = artifact_path(root, flavour_name)
    # First of all, so that an earlier build cannot be mistaken for this one, however this one ends.
    artifact.unlink(missing_ok=True)

    recipe = read_recipe(root)
    flavour = recipe.flavour(flavour_name)
    toolchain = tool_environment(recipe, "toolchain")
    with scratch_folder() as work, scratch_folder() as home:
        host = BareHost(toolchain, home)
        host.check()
        agent_environment = tool_environment(recipe, "agent", shipped=True)
        source = unpack_source(recipe, agent_environment, work / "source")
        worker = worker_layer(recipe, source, agent_environment, toolchain, work / "worker")
        installer, agent = freeze_agent(recipe, agent_environment, toolchain, source)
        libraries = libraries_layer(recipe, flavour, agent_environment, toolchain)
        candidate = assemble(recipe, flavour, installer, [agent, libraries, worker], work)
        verify(recipe, candidate, host, work)
        publish(candidate, artifact)
    return artifact
