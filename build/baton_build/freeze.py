"""Stage: freeze the agent with PyInstaller, into a folder that needs no Python."""

import ast
import os
from collections.abc import Iterator
from pathlib import Path

from baton_build.archive import Layer, sort_zip
from baton_build.cache import cached, code_digest, digest, scratch_folder, tree_digest
from baton_build.components import packages_with_files
from baton_build.environment import forget_builder
from baton_build.recipe import Recipe
from baton_build.shell import run, say
from baton_build.source import metadata_name

OPTIONS = (
    "--name=baton",
    "--onedir",  # a single file would unpack itself at every start
    "--strip",
    "--noupx",
    "--copy-metadata=baton",
    f"--runtime-hook={Path(__file__).with_name('install_first.py')}",
    # Both import by name at run time, which PyInstaller cannot follow.
    "--collect-all=baton_agent",
    "--collect-submodules=huggingface_hub",
    # Optional imports of our libraries that would bring in the build's own tools.
    *(f"--exclude-module={name}" for name in ("setuptools", "tkinter", "pydantic.mypy", "pydantic.v1.mypy")),
    # The host's locale must not decide whether a path or an answer can be written.
    "--python-option=X utf8",
)

# Large, and not needed by `baton install`, so they travel compressed.
DEFERRED_LIBRARIES = ("cryptography", "grpc", "hf_xet", "nacl", "zenoh")

# PyInstaller only warns of a module that it cannot find.
IMPORT_EVERY_MODULE = """
import importlib, pkgutil, baton_agent
for module in pkgutil.walk_packages(baton_agent.__path__, "baton_agent."):
    if module.name != "baton_agent.__main__":
        importlib.import_module(module.name)
"""


def freeze_agent(recipe: Recipe, environment: Path, toolchain: Path, source: Path) -> tuple[Path, Layer]:
    """Return the folder in which `baton install` can run, and the layer that completes it."""
    code = [tree_digest(source / name) for name in ("baton_agent", "baton_contract", metadata_name(recipe))]
    stages = code_digest("archive", "components", "environment", "freeze", "install_first", "manifest")
    key = digest(environment.name, toolchain.name, code, stages)
    folder = cached("frozen", key, lambda folder: _freeze(environment, toolchain, source, folder))
    return folder / "baton", Layer(folder, "agent")


def _freeze(environment: Path, toolchain: Path, source: Path, folder: Path) -> None:
    say("Freezing the agent")
    python = (environment / "bin/python", "-s", "-B")
    with scratch_folder() as work:
        env = {
            "PATH": f"{toolchain / 'bin'}:{os.defpath}",
            "HOME": str(work),
            "PYTHONPATH": str(source),
            "PYTHONHASHSEED": "0",
            # Otherwise PyInstaller collects the builder's libstdc++, which needs the builder's glibc.
            "LD_LIBRARY_PATH": str(environment / "lib"),
        }
        run(*python, "-c", IMPORT_EVERY_MODULE, cwd=work, env=env)
        entry = source / "baton_agent/__main__.py"
        run(*python, "-m", "PyInstaller", *OPTIONS, f"--distpath={folder}", entry, cwd=work, env=env)
        packages = packages_with_files(environment, _collected_files(work / "build/baton"))
    # PyInstaller's launcher needs zlib before it has set a library path, and a bare host has none of its own.
    run(toolchain / "bin/patchelf", "--set-rpath", "$ORIGIN/_internal", folder / "baton/baton")
    forget_builder(folder / "baton/_internal")
    sort_zip(folder / "baton/_internal/base_library.zip")  # PyInstaller's order changes from run to run
    with scratch_folder() as work:
        (work / "agent/_internal").mkdir(parents=True)
        for library in (folder / "baton/_internal").iterdir():
            if library.name in DEFERRED_LIBRARIES:
                library.rename(work / "agent/_internal" / library.name)
        Layer(folder, "agent").write(toolchain, work / "agent", packages)


def _collected_files(notes: Path) -> Iterator[Path]:
    """Where PyInstaller took each file from. Its tables of contents are nested lists, written as Python."""
    for table in ("Analysis-00.toc", "EXE-00.toc"):
        for node in ast.walk(ast.parse((notes / table).read_bytes())):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield Path(os.path.normpath(node.value))
