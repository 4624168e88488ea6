"""`make run`: set up, serve a model, and show one answer. It uses only Baton's public commands."""

import json
import re
import subprocess
import time
from pathlib import Path
from typing import Any

from baton_build.develop import develop
from baton_build.recipe import Recipe
from baton_build.shell import BuildError, run, say

PROMPT = "In one sentence, what is a relay race?"
REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
POLL_S = 0.5


def demonstrate(recipe: Recipe, model: str, listen: str | None) -> int:
    """Serve until Ctrl-C, and return the node's exit status."""
    baton = develop(recipe, fast_backend=looks_like_gguf(model)) / "bin/baton"
    if _status(baton) is not None:
        raise BuildError("A node is running already. Stop it, or set BATON_STATE to another folder.")
    stored = _store(baton, model)
    if stored["format"] == "gguf":
        develop(recipe, fast_backend=True)
    options = [
        f"--slices={2 if _can_be_cut(baton, stored['name']) else 1}",
        *([f"--listen={listen}"] if listen else []),
    ]
    with subprocess.Popen([baton, "serve", stored["name"], *options]) as node:
        try:
            if url := _wait_until_ready(baton, node, stored["name"]):
                _introduce(baton, stored, url)
            return node.wait()
        except KeyboardInterrupt:
            return 0
        finally:
            # A terminal's Ctrl-C reaches the node too, but a signal sent to this process alone does not.
            node.terminate()


def looks_like_gguf(model: str) -> bool:
    """Decided from names alone: reading a GGUF takes the backend that this decides whether to compile."""
    path = Path(model).expanduser()
    if path.is_dir():
        return {file.suffix.lower() for file in path.iterdir()} & {".gguf", ".safetensors"} == {".gguf"}
    return (
        path.suffix.lower() == ".gguf"
        if path.exists()
        else bool(REPOSITORY.fullmatch(model)) and "gguf" in model.lower()
    )


def _store(baton: Path, model: str) -> Any:
    """Bring a path or a repository into the store, and return the model's entry there."""
    path = Path(model).expanduser()
    name = model
    if path.exists():
        name = _shown(baton, "import", "--", path)
    elif REPOSITORY.fullmatch(model):
        name = _shown(baton, "pull", model)
    for entry in json.loads(run(baton, "models", "--json"))["models"]:
        if entry["name"].lower() == name.lower():
            if entry["problem"]:
                raise BuildError(entry["problem"])
            return entry
    raise BuildError(f"MODEL={model!r} is not a path, a name in `{baton} models`, or a repository such as OWNER/NAME.")


def _can_be_cut(baton: Path, name: str) -> bool:
    """Some GGUF architectures run only whole. Any other obstacle is met again, and named, by `baton serve`."""
    return subprocess.run([baton, "plan", name, "--slices=2"], capture_output=True, check=False).returncode == 0


def _shown(baton: Path, command: str, *arguments: str | Path) -> str:
    """Run a command with its progress and errors in view, and return its result."""
    result = subprocess.run([baton, command, *arguments], stdout=subprocess.PIPE, text=True, check=False)
    if result.returncode != 0:
        raise BuildError(f"`baton {command}` failed, for the reason above.")
    return result.stdout.strip()


def _status(baton: Path) -> Any:
    """None while no node is running."""
    result = subprocess.run([baton, "status", "--json"], capture_output=True, check=False)
    return json.loads(result.stdout) if result.returncode == 0 else None


def _wait_until_ready(baton: Path, node: "subprocess.Popen[bytes]", name: str) -> str | None:
    """Return the API's URL, or None if the node ended first, in which case it has said why."""
    while node.poll() is None:
        status = _status(baton)
        states = {deployment["name"]: deployment["state"] for deployment in status["deployments"]} if status else {}
        if states.get(name) == "ready":
            return str(status["url"])
        if states.get(name) == "failed":
            raise BuildError(f"{name} could not be loaded.\n{run(baton, 'status')}")
        time.sleep(POLL_S)
    return None


def _introduce(baton: Path, stored: Any, url: str) -> None:
    if stored["has_chat_template"]:
        print(f"\n> {PROMPT}", flush=True)
        print(_shown(baton, "chat", stored["name"], PROMPT, "--temperature=0", "--max-tokens=128"))
    print(f"\nModel: {stored['name']}\nURL:   {url}/v1\nKey:   {_shown(baton, 'key')}\n", flush=True)
    say("Serving until Ctrl-C")
