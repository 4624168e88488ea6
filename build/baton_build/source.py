"""Stage: take Baton's own code as its wheel holds it. Later stages read this copy, so both sides get one version."""

import zipfile
from pathlib import Path

from baton_build.recipe import Recipe
from baton_build.shell import run


def unpack_source(recipe: Recipe, agent_environment: Path, folder: Path) -> Path:
    """Return a folder of the packages and their metadata."""
    python = agent_environment / "bin/python"
    run(python, "-I", "-m", "hatchling", "build", "--target=wheel", f"--directory={folder}", cwd=recipe.root)
    [wheel] = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "packages")
    # It lists every file of the wheel, and neither the agent nor the runtime gets them all.
    (folder / "packages" / metadata_name(recipe) / "RECORD").unlink()
    return folder / "packages"


def metadata_name(recipe: Recipe) -> str:
    return f"baton-{recipe.version}.dist-info"
