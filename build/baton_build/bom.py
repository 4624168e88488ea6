"""Stage: the bill of materials, in CycloneDX's JSON form. It has no date or address, so one commit gives one bill."""

import json
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from packaging.licenses import InvalidLicenseExpression, canonicalize_license_expression

from baton_build.cache import file_sha256
from baton_build.components import Component

SPECIFICATION = "1.6"


def write_bom(output: Path, baton: Component, artifact: Path, parts: Mapping[str, Sequence[Component]]) -> None:
    """`parts` gives the components in each folder of the release. One that is in several is listed once."""
    sha256 = file_sha256(artifact)
    components = {component.purl: component for part in parts.values() for component in part}
    contents = {name: sorted(component.purl for component in part) for name, part in parts.items()}
    bom = {
        "bomFormat": "CycloneDX",
        "specVersion": SPECIFICATION,
        "serialNumber": uuid.uuid5(uuid.NAMESPACE_OID, sha256).urn,
        "version": 1,
        "metadata": {"component": _entry(baton) | {"type": "application"} | _origin(artifact.name, sha256)},
        "components": [
            *({"type": "application", "bom-ref": name, "name": name, "version": baton.version} for name in parts),
            *(_entry(components[purl]) for purl in sorted(components)),
        ],
        "dependencies": [
            {"ref": name, "dependsOn": held} for name, held in {baton.purl: list(parts), **contents}.items()
        ],
    }
    output.write_text(json.dumps(bom, indent=2) + "\n")


def _entry(component: Component) -> dict[str, Any]:
    return {
        "type": "library",
        "bom-ref": component.purl,
        "name": component.name,
        "version": component.version,
        "purl": component.purl,
        "licenses": [_licence(component)],
        **(_origin(component.pin.file, component.pin.sha256) if component.pin else {}),
    }


def _origin(file: str, sha256: str) -> dict[str, Any]:
    return {"hashes": [{"alg": "SHA-256", "content": sha256}], "properties": [{"name": "baton:file", "value": file}]}


def _licence(component: Component) -> dict[str, Any]:
    try:
        return {"expression": canonicalize_license_expression(component.licence)}
    except InvalidLicenseExpression:
        return {"license": {"name": component.licence or f"See licences/{component.name}-{component.version}"}}
