"""Makes .venv: the runtime's pins, the agent's libraries and the development tools, with the source editable."""

import shutil
from collections.abc import Callable
from pathlib import Path

from baton_build.cache import digest, file_sha256
from baton_build.environment import create_environment, pip
from baton_build.llama import compiled_llama, install_llama, llama_key
from baton_build.lockfile import read_lock
from baton_build.recipe import Recipe


def develop(recipe: Recipe, *, fast_backend: bool) -> Path:
    """Bring .venv up to date, and return it. Only the fast backend is compiled."""
    prefix = recipe.root / ".venv"
    lock = read_lock(recipe, "development")

    def create() -> None:
        shutil.rmtree(prefix, ignore_errors=True)
        create_environment(lock, prefix)

    def link_source() -> None:
        pip(prefix, "--isolated", "install", "--no-index", "--no-deps", "--no-build-isolation", "-e", recipe.root)

    # The path is an input, since an environment stops working when its checkout is moved.
    _once(prefix / ".libraries", digest(lock.conda, lock.wheels, prefix), create)
    _once(prefix / ".source", file_sha256(recipe.root / "pyproject.toml"), link_source)
    if fast_backend:
        flavour = recipe.flavour("cpu")
        key = llama_key(recipe, flavour, lock)
        _once(prefix / ".llama", key, lambda: install_llama(compiled_llama(recipe, flavour, lock), prefix))
    return prefix


def _once(stamp: Path, key: str, step: Callable[[], None]) -> None:
    if not stamp.exists() or stamp.read_text() != key:
        stamp.unlink(missing_ok=True)
        step()
        stamp.write_text(key)
