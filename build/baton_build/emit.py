"""Stage: put the parts in one tar, the candidate for the gates."""

import json
from collections.abc import Sequence
from pathlib import Path

from baton_build.archive import Layer, tree_bytes, write_tar
from baton_build.cache import file_sha256
from baton_build.manifest import describe_tree, write_manifest
from baton_build.recipe import Flavour, Recipe, read_pyproject

TOP_FOLDER = "baton-node-agent"
# The version of package.json and of the tar's layout, which `baton install` reads.
PACKAGE_FORMAT = 1


def artifact_path(root: Path, flavour: str, kind: str = "tar") -> Path:
    version = read_pyproject(root)["project"]["version"]
    return root / "dist" / f"{TOP_FOLDER}-{version}-linux-x86_64-{flavour}.{kind}"


def assemble(recipe: Recipe, flavour: Flavour, agent: Path, layers: Sequence[Layer], candidate: Path) -> Path:
    """Write the tar, and return its manifest. It is not compressed, so that the agent in it can run."""
    folder = candidate.parent
    files = describe_tree(agent, "agent")
    for layer in layers:
        files |= layer.files
    write_manifest(folder / "manifest.json", files)
    payload = {f"payload/{layer.archive.name}": layer.archive for layer in layers}
    description = {
        "format": PACKAGE_FORMAT,
        "version": recipe.version,
        "flavour": flavour.name,
        "build": file_sha256(folder / "manifest.json")[:8],
        "layers": list(payload),
        "installed_bytes": tree_bytes(agent) + sum(layer.unpacked_bytes for layer in layers),
    }
    (folder / "package.json").write_text(json.dumps(description, indent=2) + "\n")
    (folder / "baton").symlink_to("agent/baton")
    members = {name: folder / name for name in ("package.json", "manifest.json", "baton")}
    members |= {"LICENSE": recipe.root / "LICENSE", "agent": agent, **payload}
    with candidate.open("wb") as output:
        write_tar({f"{TOP_FOLDER}/{name}": path for name, path in members.items()}, output)
    return folder / "manifest.json"
