"""Stage: compile llama-cpp-python for the oldest supported host, and take llama.cpp's converter from its source."""

import os
import shutil
from pathlib import Path

from baton_build.archive import extract
from baton_build.cache import cached, digest, scratch_folder
from baton_build.environment import download, install_wheels, pip, tool_environment
from baton_build.lockfile import Lock, Pin, read_lock
from baton_build.recipe import Flavour, Recipe
from baton_build.shell import BuildError, run, say

CONVERTER_HOME = "share/baton/llama.cpp"
# The script puts the gguf-py beside it ahead of an installed gguf, which may lag behind this llama.cpp.
CONVERTER_FILES = ("convert_hf_to_gguf.py", "conversion", "gguf-py/gguf", "LICENSE")

# Each of the wheel's library folders finds the others and the environment's own `lib`, wherever that is moved.
SEARCH_PATHS = {
    "llama_cpp/lib": "$ORIGIN:$ORIGIN/../../../..",
    "bin": "$ORIGIN/../llama_cpp/lib:$ORIGIN/../../..",
}
# CMake installs a second copy of the libraries here, with headers. The binding loads neither.
UNUSED_FOLDERS = ("lib", "lib64", "include")
# The binding forces this on, past any -D option, and never loads the result, which takes most of the compile time.
COMMON_LIBRARY_EDIT = ("set(LLAMA_BUILD_COMMON ON ", "set(LLAMA_BUILD_COMMON OFF ")


def llama_key(recipe: Recipe, flavour: Flavour, lock: Lock) -> str:
    toolchain = read_lock(recipe, "toolchain").conda
    layout = (CONVERTER_FILES, SEARCH_PATHS, UNUSED_FOLDERS, COMMON_LIBRARY_EDIT)
    return digest(lock.sources, toolchain, flavour.llama_options, layout)


def install_llama(recipe: Recipe, flavour: Flavour, lock: Lock, prefix: Path) -> None:
    """Add the lock's compiled library, and the converter that matches it, to an environment."""
    [source] = lock.sources
    built = cached("llama", llama_key(recipe, flavour, lock), lambda folder: _build(recipe, flavour, source, folder))
    install_wheels(list(built.glob("*.whl")), prefix)
    shutil.rmtree(prefix / CONVERTER_HOME, ignore_errors=True)
    shutil.copytree(built / "converter", prefix / CONVERTER_HOME)


def _build(recipe: Recipe, flavour: Flavour, pin: Pin, folder: Path) -> None:
    toolchain = tool_environment(recipe, "toolchain")
    python = toolchain / "bin/python"
    say(f"Compiling {pin.name} {pin.version}. This takes some minutes, once")
    [archive] = download([pin], toolchain, [f"--no-binary={pin.name}", "--no-build-isolation"])
    with scratch_folder() as work:
        extract(toolchain, archive, work / "source")
        [source] = (work / "source").iterdir()
        _copy_converter(source / "vendor/llama.cpp", folder / "converter")
        _leave_out_common_library(source / "CMakeLists.txt")
        options = ("--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--wheel-dir", work)
        pip(toolchain, "--isolated", "wheel", *options, source, env=_compiler_environment(flavour, source))
        run(python, "-I", "-m", "wheel", "unpack", "--dest", work / "wheel", *work.glob("*.whl"))
        [unpacked] = (work / "wheel").iterdir()
        _make_relocatable(unpacked, toolchain)
        run(python, "-I", "-m", "wheel", "pack", "--dest-dir", folder, unpacked)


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
        "CFLAGS": hide_build_folder,
        "CXXFLAGS": hide_build_folder,
        "CMAKE_ARGS": " ".join(f"-D{option}" for option in flavour.llama_options),
        "CMAKE_BUILD_PARALLEL_LEVEL": str(len(os.sched_getaffinity(0))),
    }


def _make_relocatable(wheel: Path, toolchain: Path) -> None:
    for name in UNUSED_FOLDERS:
        shutil.rmtree(wheel / name, ignore_errors=True)
    for name, search_path in SEARCH_PATHS.items():
        for library in (wheel / name).glob("*.so*"):
            run(toolchain / "bin/patchelf", "--force-rpath", "--set-rpath", search_path, library)
