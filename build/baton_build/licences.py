"""Stage: gather the licence of everything in a package, as a layer of the release and as one text beside it."""

import re
from collections.abc import Iterable
from pathlib import Path

from baton_build.archive import Layer
from baton_build.components import Component
from baton_build.shell import BuildError

# For packages that name a licence and leave out its text. Each is named by an SPDX identifier, or by its package.
STANDARD_TEXTS = "runtime/licences"


def licences_layer(root: Path, components: Iterable[Component], toolchain: Path, folder: Path) -> Layer:
    tree = folder / "licences"
    for component in components:
        for name, text in _texts(root, component).items():
            path = tree / f"{component.name}-{component.version}" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text)
    layer = Layer(folder, "licences")
    layer.write(toolchain, tree)
    return layer


def write_licences(layer: Layer, output: Path) -> None:
    tree = layer.folder / layer.name
    with output.open("wb") as text:
        for path in sorted(path for path in tree.rglob("*") if path.is_file()):
            text.write(f"{'=' * 100}\n{path.relative_to(tree)}\n{'=' * 100}\n".encode() + path.read_bytes() + b"\n")


def _texts(root: Path, component: Component) -> dict[str, bytes]:
    texts = dict(component.texts)
    # GCC's libraries bring the text of their exception, and not of the licence that it is an exception to.
    if not texts or " WITH " in component.licence:
        named = {component.name, *re.findall(r"[\w.-]+", component.licence)}
        texts |= {path.name: path.read_bytes() for path in (root / STANDARD_TEXTS).iterdir() if path.stem in named}
    if not texts:
        raise BuildError(
            f"{component.name} {component.version} comes without the text of its licence ({component.licence!r}). "
            f"Put that text in {STANDARD_TEXTS}/{component.name}.txt."
        )
    return texts
