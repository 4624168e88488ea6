"""Makes .bootstrap, the build's own environment. It runs on the system's Python, with the standard library alone."""

import sys
from pathlib import Path

from baton_build.cache import cache_root
from baton_build.shell import BuildError, run

FOLDER = Path(".bootstrap")
# The first brings a pip that knows dependency groups.
STEPS = (("pip>=25.1",), ("--group", "bootstrap"))


def bootstrap() -> None:
    python, wheels = FOLDER / "bin/python", cache_root() / "bootstrap"
    if not (python.exists() and (FOLDER / "bin/pip").exists()):
        run(sys.executable, "-m", "venv", "--clear", FOLDER)
    for wanted in STEPS:
        # Through the cache, so that a fresh checkout needs no network when an earlier one has been built.
        offline = ("--no-index", f"--find-links={wheels}", f"--dest={wheels}")
        try:
            run(python, "-m", "pip", "--isolated", "download", *offline, *wanted)
        except BuildError:
            run(python, "-m", "pip", "download", f"--dest={wheels}", *wanted)
        run(python, "-m", "pip", "--isolated", "install", "--no-index", f"--find-links={wheels}", *wanted)


if __name__ == "__main__":
    try:
        bootstrap()
    except BuildError as error:
        sys.exit(f"Error: {error}")
