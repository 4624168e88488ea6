"""Stage: put the parts in one tar and, once it has passed the gates, put that in dist/."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

from baton_build.archive import Layer, tree_bytes, write_tar
from baton_build.cache import digest, file_sha256, tree_digest
from baton_build.recipe import Flavour, Recipe, read_pyproject

TOP_FOLDER = "baton-node-agent"
# The version of package.json and of the tar's layout, which baton_agent.install reads.
PACKAGE_FORMAT = 1


def artifact_path(root: Path, flavour: str) -> Path:
    version = read_pyproject(root)["project"]["version"]
    return root / "dist" / f"{TOP_FOLDER}-{version}-linux-x86_64-{flavour}.tar"


def assemble(recipe: Recipe, flavour: Flavour, agent: Path, layers: Sequence[Layer], folder: Path) -> Path:
    """The tar itself is not compressed, so that the agent in it can run, and unpack the rest."""
    payload = {f"payload/{layer.archive.name}": layer.archive for layer in layers}
    description = {
        "format": PACKAGE_FORMAT,
        "version": recipe.version,
        "flavour": flavour.name,
        "build": digest(tree_digest(agent), [file_sha256(archive) for archive in payload.values()])[:8],
        "layers": list(payload),
        "installed_bytes": tree_bytes(agent) + sum(layer.unpacked_bytes for layer in layers),
    }
    (folder / "package.json").write_text(json.dumps(description, indent=2) + "\n")
    (folder / "baton").symlink_to("agent/baton")
    members = {name: folder / name for name in ("package.json", "baton")}
    members |= {"LICENSE": recipe.root / "LICENSE", "agent": agent, **payload}
    candidate = folder / "candidate.tar"
    with candidate.open("wb") as output:
        write_tar({f"{TOP_FOLDER}/{name}": path for name, path in members.items()}, output)
    return candidate


def publish(candidate: Path, artifact: Path) -> None:
    """The candidate may be on another file system, so it takes the artifact's name only when it has all arrived."""
    artifact.parent.mkdir(exist_ok=True)
    partial = artifact.with_name(f".{artifact.name}.partial")
    try:
        shutil.move(candidate, partial)
        partial.replace(artifact)
    finally:
        partial.unlink(missing_ok=True)
