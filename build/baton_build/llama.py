"""Stage: compile llama-cpp-python for the oldest supported host, and take llama.cpp's converter from its source."""

import os
import re
import shutil
import tarfile
from pathlib import Path

from baton_build.archive import extract
from baton_build.cache import cached, digest, scratch_folder
from baton_build.components import Component, wheel_component
from baton_build.environment import download, downloaded_path, install_wheels, pip, tool_environment
from baton_build.lockfile import Lock, Pin, read_lock
from baton_build.recipe import Flavour, Recipe
from baton_build.shell import BuildError, run, say

CONVERTER_HOME = "share/baton/llama.cpp"
# The script puts the gguf-py beside it ahead of an installed gguf, which may lag behind this llama.cpp.
CONVERTER_FILES = ("convert_hf_to_gguf.py", "conversion", "gguf-py/gguf", "LICENSE")

OBJECTS = "objects"
# Where the wheel has the backends that llama.cpp loads at run time.
PLUGINS = "bin"
# Each of the wheel's library folders finds the others and the environment's own `lib`, wherever that is moved.
SEARCH_PATHS = {
    "llama_cpp/lib": "$ORIGIN:$ORIGIN/../../../..",
    PLUGINS: "$ORIGIN/../llama_cpp/lib:$ORIGIN/../../..",
}
# CMake installs a second copy of the libraries here, with headers. The binding loads neither.
UNUSED_FOLDERS = ("lib", "lib64", "include")
# The binding forces this on, past any -D option, and never loads the result, which takes most of the compile time.
COMMON_LIBRARY_EDIT = ("set(LLAMA_BUILD_COMMON ON ", "set(LLAMA_BUILD_COMMON OFF ")


def llama_key(recipe: Recipe, flavour: Flavour, lock: Lock) -> str:
    toolchain = read_lock(recipe, flavour.toolchain).conda
    layout = (CONVERTER_FILES, _search_paths(flavour), UNUSED_FOLDERS, COMMON_LIBRARY_EDIT)
    return digest(lock.sources, toolchain, _options(flavour), layout)


def compiled_llama(recipe: Recipe, flavour: Flavour, lock: Lock) -> Path:
    """A folder with the wheel of the lock's compiled library, and the converter that matches it."""
    [source] = lock.sources
    return cached("llama", llama_key(recipe, flavour, lock), lambda folder: _build(recipe, flavour, source, folder))


def install_llama(built: Path, prefix: Path) -> None:
    install_wheels(list(built.glob("*.whl")), prefix)
    shutil.rmtree(prefix / CONVERTER_HOME, ignore_errors=True)
    shutil.copytree(built / "converter", prefix / CONVERTER_HOME)


def llama_components(recipe: Recipe, flavour: Flavour, lock: Lock) -> list[Component]:
    """The binding, and the llama.cpp in its source archive, whose only version is a commit in the change log."""
    built, [source] = compiled_llama(recipe, flavour, lock), lock.sources
    binding = wheel_component(source, *built.glob("*.whl"))
    with tarfile.open(downloaded_path(source)) as archive:
        changes = archive.extractfile(next(each for each in archive if re.fullmatch("[^/]+/CHANGELOG.md", each.name)))
        assert changes is not None
        commit = re.findall(r"llama\.cpp@([0-9a-f]+)", changes.read().decode())[0]
    texts = {"LICENSE": (built / "converter/LICENSE").read_bytes()}
    return [binding, Component("llama.cpp", commit, f"pkg:github/ggml-org/llama.cpp@{commit}", "MIT", texts, source)]


def _build(recipe: Recipe, flavour: Flavour, pin: Pin, folder: Path) -> None:
    toolchain = tool_environment(recipe, flavour.toolchain)
    python = toolchain / "bin/python"
    [archive] = download([pin], toolchain, [f"--no-binary={pin.name}", "--no-build-isolation"])

    def unpack(tree: Path) -> None:
        extract(toolchain, archive, tree)
        _leave_out_common_library(*tree.glob("*/CMakeLists.txt"))

    # The objects outlive an interruption, so that hours of compiling go on from where they stopped.
    tree = cached("compiling", folder.name, unpack)
    [source] = tree.iterdir()
    say(f"Compiling {pin.name} {pin.version}, once. Progress is in {source / OBJECTS / '.ninja_log'}")
    with scratch_folder() as work:
        _copy_converter(source / "vendor/llama.cpp", folder / "converter")
        options = ("--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--wheel-dir", work)
        pip(toolchain, "--isolated", "wheel", *options, source, env=_compiler_environment(flavour, source))
        run(python, "-I", "-m", "wheel", "unpack", "--dest", work / "wheel", *work.glob("*.whl"))
        [unpacked] = (work / "wheel").iterdir()
        _make_relocatable(unpacked, flavour, toolchain)
        run(python, "-I", "-m", "wheel", "pack", "--dest-dir", folder, unpacked)
    shutil.rmtree(tree)


def _options(flavour: Flavour) -> tuple[str, ...]:
    if not flavour.card_architectures:
        return flavour.llama_options
    # With no suffix each gets PTX too, which the driver compiles for a newer card. A node relies on that.
    return (*flavour.llama_options, f"CMAKE_CUDA_ARCHITECTURES={';'.join(map(str, flavour.card_architectures))}")


def _search_paths(flavour: Flavour) -> dict[str, str]:
    others = [f"$ORIGIN/../{folder}" for folder in flavour.llama_libraries]
    return SEARCH_PATHS | {PLUGINS: ":".join([SEARCH_PATHS[PLUGINS], *others])}


def _copy_converter(source: Path, destination: Path) -> None:
    destination.mkdir()
    for name in CONVERTER_FILES:
        copy = shutil.copytree if (source / name).is_dir() else shutil.copy
        copy(source / name, destination / name)


def _leave_out_common_library(cmake_lists: Path) -> None:
    text = cmake_lists.read_text()
    if COMMON_LIBRARY_EDIT[0] not in text:
        raise BuildError(f"llama-cpp-python's CMakeLists.txt has changed: update COMMON_LIBRARY_EDIT in {__file__}.")
    cmake_lists.write_text(text.replace(*COMMON_LIBRARY_EDIT))


def _compiler_environment(flavour: Flavour, source: Path) -> dict[str, str]:
    """Nothing of the builder's is inherited: a stray CFLAGS=-march=native would tie the package to this CPU."""
    hide_build_folder = f"-ffile-prefix-map={source}=."
    return {
        "CC": "x86_64-conda-linux-gnu-gcc",
        "CXX": "x86_64-conda-linux-gnu-g++",
        "CUDAHOSTCXX": "x86_64-conda-linux-gnu-g++",
        "CFLAGS": hide_build_folder,
        "CXXFLAGS": hide_build_folder,
        "CUDAFLAGS": f"-Xcompiler={hide_build_folder}",
        "SKBUILD_BUILD_DIR": OBJECTS,
        "CMAKE_ARGS": " ".join(f"-D{option}" for option in _options(flavour)),
        "CMAKE_BUILD_PARALLEL_LEVEL": str(len(os.sched_getaffinity(0))),
    }


def _make_relocatable(wheel: Path, flavour: Flavour, toolchain: Path) -> None:
    for name in UNUSED_FOLDERS:
        shutil.rmtree(wheel / name, ignore_errors=True)
    # The binding installs the CUDA backend a second time. Both would load, and llama.cpp would see each card twice.
    for plugin in (wheel / PLUGINS).iterdir():
        (wheel / "llama_cpp/lib" / plugin.name).unlink(missing_ok=True)
    for name, search_path in _search_paths(flavour).items():
        for library in (wheel / name).glob("*.so*"):
            run(toolchain / "bin/patchelf", "--force-rpath", "--set-rpath", search_path, library)
