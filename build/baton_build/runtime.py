"""Stage: make the runtime's two layers. Libraries change seldom and are slow to pack, so Baton's code has its own."""

import shutil
from pathlib import Path

from baton_build.archive import Layer
from baton_build.cache import cached, code_digest, digest, scratch_folder
from baton_build.components import packages_with_files
from baton_build.environment import create_environment
from baton_build.llama import compiled_llama, install_llama, llama_key
from baton_build.lockfile import read_lock
from baton_build.pack import compile_bytecode, pack_environment
from baton_build.recipe import Flavour, Recipe
from baton_build.shell import say
from baton_build.source import metadata_name


def libraries_layer(recipe: Recipe, flavour: Flavour, agent_environment: Path, toolchain: Path) -> Layer:
    lock = read_lock(recipe, flavour.name)

    def fill(folder: Path) -> None:
        llama = compiled_llama(recipe, flavour, lock)
        with scratch_folder() as work:
            create_environment(lock, work / "environment", shipped=True)
            install_llama(llama, work / "environment")
            say("Packing the runtime")
            pack_environment(flavour, work / "environment", work / "runtime", agent_environment, toolchain)
            say("Compressing the runtime")
            kept = (work / "environment" / path.relative_to(work / "runtime") for path in work.glob("runtime/**/*"))
            packages = packages_with_files(work / "environment", kept)
            Layer(folder, "libraries").write(toolchain, work / "runtime", packages)

    code = code_digest("archive", "components", "environment", "manifest", "pack", "runtime")
    packer = [pin for pin in read_lock(recipe, "agent").wheels if pin.name == "conda-pack"]
    key = digest(lock, llama_key(recipe, flavour, lock), flavour, packer, code)
    return Layer(cached("runtime", key, fill), "libraries")


def worker_layer(recipe: Recipe, source: Path, agent_environment: Path, toolchain: Path, folder: Path) -> Layer:
    """The worker, the contract, the gates and the parity tests."""
    runtime = folder / "runtime"
    site_packages = runtime / recipe.site_packages
    trees = {name: source / name for name in ("baton_worker", "baton_contract", metadata_name(recipe))}
    trees |= {"baton_gates": recipe.root / "runtime/baton_gates", "tests/parity": recipe.root / "tests/parity"}
    for name, tree in trees.items():
        shutil.copytree(tree, site_packages / name, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    shutil.copy(recipe.root / "tests/__init__.py", site_packages / "tests")
    compile_bytecode(agent_environment / "bin/python", runtime)
    layer = Layer(folder, "worker")
    layer.write(toolchain, runtime)
    return layer
