"""`make acceptance`: what lies beside the artifacts in dist/ is true of them."""

import json
import subprocess
import tarfile

import pytest

from baton_build.dist import KINDS, SUMS
from baton_build.emit import TOP_FOLDER
from baton_worker.reference.architectures import ARCHITECTURES
from tests.acceptance.packages import DIST, artifact
from tests.build_stages.papers import schema_error


def read(kind):
    return json.loads(artifact(kind).read_bytes())


@pytest.fixture(scope="module")
def components():
    return [each for each in read("cdx.json")["components"] if each["type"] == "library"]


def test_sha256sum_checks_both_artifacts_and_every_paper():
    checked = subprocess.check_output(["sha256sum", "--check", "--strict", SUMS], cwd=DIST, text=True)
    assert {f"{artifact(kind).name}: OK" for kind in KINDS} <= set(checked.splitlines())


def test_the_manifest_is_the_one_in_the_tar_and_the_tar_is_at_most_480_mb():
    with tarfile.open(artifact("tar")) as package:
        assert package.extractfile(f"{TOP_FOLDER}/manifest.json").read() == artifact("manifest.json").read_bytes()
    assert artifact("tar").stat().st_size <= 480e6


def test_the_bill_is_valid_and_has_what_is_shipped_and_no_build_tool(components):
    text = artifact("cdx.json").read_text()
    assert schema_error(text) is None
    assert "://" not in text
    assert all(each["hashes"] and each["licenses"] for each in components)
    names = {each["purl"]: each["name"] for each in components}
    held = {each["ref"]: {names.get(purl) for purl in each["dependsOn"]} for each in read("cdx.json")["dependencies"]}
    assert {"python", "openssl", "eclipse-zenoh", "fastapi", "pyinstaller"} <= held["agent"]
    assert {"python", "pytorch", "mkl", "transformers", "llama-cpp-python", "llama.cpp"} <= held["runtime"]
    assert not {"hatchling", "conda-pack", "pytorch"} & held["agent"]


def test_every_component_has_its_licence_in_the_release_and_beside_it(components):
    installed = {name.split("/")[1] for name in read("manifest.json")["files"] if name.startswith("licences/")}
    text = artifact("licences.txt").read_text(errors="replace")
    for folder in (f"{each['name']}-{each['version']}" for each in components):
        assert folder in installed
        assert f"\n{folder}/" in text


def test_the_report_has_the_libraries_and_an_error_for_every_architecture():
    gates = read("gates.json")["gates"]
    assert list(gates) == ["install", "manifest", "elf", "imports", "parity", "request"]
    assert {"torch", "transformers", "llama-cpp-python"} <= gates["parity"]["libraries"].keys()
    assert ARCHITECTURES.keys() <= {row["name"] for row in gates["parity"]["errors"]}
