"""llama.cpp's own programs, compiled for this CPU from the source archive that the package pins."""

import functools
import os
import shutil
from pathlib import Path

from baton_build.archive import extract
from baton_build.cache import cached, digest, scratch_folder
from baton_build.environment import download, tool_environment
from baton_build.lockfile import read_lock
from baton_build.recipe import read_recipe
from baton_build.shell import run, say

PROGRAMS = ("llama-server", "ggml-rpc-server", "llama-bench")
OPTIONS = (
    "CMAKE_BUILD_TYPE=Release",
    "GGML_NATIVE=ON",
    "GGML_RPC=ON",
    "BUILD_SHARED_LIBS=OFF",
    "LLAMA_BUILD_TESTS=OFF",
    "LLAMA_BUILD_EXAMPLES=OFF",
    "LLAMA_OPENSSL=OFF",
    "LLAMA_USE_PREBUILT_UI=OFF",
)


def program(name):
    return _programs() / name


def cpu_field(name):
    fields = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    return next(value.strip() for key, _, value in fields if key.strip() == name)


@functools.cache
def _programs():
    recipe = read_recipe()
    [source] = read_lock(recipe, "cpu").sources
    toolchain = tool_environment(recipe, "toolchain")
    # The programs load the toolchain's C++ and OpenMP libraries, so its path is an input.
    key = digest(source.sha256, str(toolchain), PROGRAMS, OPTIONS, cpu_field("flags"))
    return cached("peer", key, lambda folder: _build(source, toolchain, folder))


def _build(pin, toolchain, folder):
    say(f"Compiling {', '.join(PROGRAMS)} for this CPU. This takes some minutes, once")
    [archive] = download([pin], toolchain, [f"--no-binary={pin.name}", "--no-build-isolation"])
    environment = {
        "PATH": f"{toolchain / 'bin'}:{os.defpath}",
        "CC": "x86_64-conda-linux-gnu-gcc",
        "CXX": "x86_64-conda-linux-gnu-g++",
        "LDFLAGS": f"-Wl,-rpath,{toolchain / 'lib'}",
    }
    cmake = functools.partial(run, toolchain / "bin/cmake", env=environment)
    with scratch_folder() as work:
        extract(toolchain, archive, work / "source")
        [source] = (work / "source").glob("*/vendor/llama.cpp")
        cmake("-S", source, "-B", work / "build", "-G", "Ninja", *(f"-D{option}" for option in OPTIONS))
        cmake("--build", work / "build", "--parallel", str(len(os.sched_getaffinity(0))), "--target", *PROGRAMS)
        for name in PROGRAMS:
            shutil.copy(work / "build/bin" / name, folder)


if __name__ == "__main__":
    print(program("llama-server"))
