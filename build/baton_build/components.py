"""What a package is made of: which locked packages have a file in it, and under what licences."""

import csv
import email.parser
import email.policy
import json
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from packaging.utils import canonicalize_name

from baton_build.environment import conda_package_folder, downloaded_path
from baton_build.lockfile import Lock, Pin

_LICENCE_FILE = re.compile(r"(?i)(^|/)(licen[cs]es/.*[^/]|[^/]*(licen[cs]e|copying|notice)[^/]*)(?<!\.py)(?<!\.pyc)$")


@dataclass(frozen=True)
class Component:
    name: str
    version: str
    purl: str
    licence: str
    """As its maker states it: usually an SPDX expression."""
    texts: Mapping[str, bytes]
    pin: Pin | None = None
    """The upstream file that it came from."""


def packages_with_files(environment: Path, files: Iterable[Path]) -> list[str]:
    """The names of the environment's packages that own any of these paths in it. Metadata alone does not count."""
    owners = dict(_owned_files(environment))
    return sorted({owners[file] for file in files if file in owners and ".dist-info/" not in str(file)})


def _owned_files(environment: Path) -> Iterator[tuple[Path, str]]:
    for record in environment.glob("lib/python*/site-packages/*.dist-info/RECORD"):
        name, site_packages = canonicalize_name(record.parent.name.split("-")[0]), record.parent.parent
        yield from ((site_packages / row[0], name) for row in csv.reader(record.read_text("utf-8").splitlines()))
    # Last, so that they win: a conda package has a RECORD too, at times under another name.
    for record in environment.glob("conda-meta/*.json"):
        package = json.loads(record.read_bytes())
        yield from ((environment / file, package["name"]) for file in package["files"])


def locked_components(lock: Lock, names: Iterable[str]) -> list[Component]:
    wanted = set(names)
    return [
        *(_conda_component(pin) for pin in lock.conda if pin.name in wanted),
        *(wheel_component(pin, downloaded_path(pin)) for pin in lock.wheels if pin.name in wanted),
    ]


def _conda_component(pin: Pin) -> Component:
    folder = conda_package_folder(pin)
    texts = {
        str(path.relative_to(home)): path.read_bytes()
        for home in (folder / "info/licenses", folder / "share/licenses")
        for path in sorted(home.rglob("*"))
        if path.is_file()
    }
    qualifiers = f"build={quote(pin.build)}&channel=conda-forge&subdir={pin.file.split('/')[0]}"
    licence = json.loads((folder / "info/index.json").read_bytes()).get("license", "")
    return Component(pin.name, pin.version, f"{_purl('conda', pin)}?{qualifiers}", licence, texts, pin)


def wheel_component(pin: Pin, wheel: Path) -> Component:
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        [metadata] = (name for name in names if re.fullmatch(r"[^/]+\.dist-info/METADATA", name))
        licence = stated_licence(archive.read(metadata).decode())
        texts = {
            re.sub(r"^[^/]+\.dist-info/(licenses/)?", "", name): archive.read(name)
            for name in sorted(filter(_LICENCE_FILE.search, names))
        }
    return Component(pin.name, pin.version, _purl("pypi", pin), licence, texts, pin)


def stated_licence(metadata: str) -> str:
    """Wheels state it in three ways, and some put the licence's whole text where its name belongs."""
    fields = email.parser.HeaderParser(policy=email.policy.compat32).parsestr(metadata)
    named = fields.get("License-Expression") or fields.get("License", "")
    if named and "\n" not in named and named != "UNKNOWN":
        return named
    classifiers = fields.get_all("Classifier", [])
    return "; ".join(line.split(" :: ")[-1] for line in classifiers if line.startswith("License ::"))


def _purl(kind: str, pin: Pin) -> str:
    return f"pkg:{kind}/{pin.name}@{quote(pin.version)}"
