"""Runs this folder's tests in an environment that adds the `clients` group to .venv. Arguments go to pytest.

No lock can hold these programs, since some of what they need is published only as source.
"""

import os
import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

from baton_build.cache import cached, digest

ROOT = Path(__file__).parents[2]
# What the clients are compared with, or built on. pip must use .venv's, and not fetch others.
REUSED = ("openai", "torch", "transformers")


def environment() -> Path:
    group = tomllib.loads((ROOT / "pyproject.toml").read_text())["dependency-groups"]["clients"]
    wanted = [*group, *(f"{name}=={version(name)}" for name in REUSED)]

    def install(folder: Path) -> None:
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", "--system-site-packages", folder], check=True)
        pip = [ROOT / ".bootstrap/bin/python", "-m", "pip", "--python", folder / "bin/python"]
        subprocess.run([*pip, "install", "--no-compile", *wanted], check=True)

    return cached("clients", digest(wanted, sys.prefix), install)


if __name__ == "__main__":
    python = environment() / "bin/python"
    os.execv(python, [python, "-m", "pytest", "-v", *sys.argv[1:], Path(__file__).parent])
