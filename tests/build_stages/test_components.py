import json
import zipfile

import pytest

from baton_build.bom import write_bom
from baton_build.components import Component, packages_with_files, stated_licence, wheel_component
from baton_build.environment import forget_builder
from baton_build.licences import licences_layer, write_licences
from baton_build.lockfile import Pin
from baton_build.recipe import CHECKOUT
from baton_build.shell import BuildError
from tests.build_stages.papers import schema_error
from tests.build_stages.test_package import TOOLS, tree

SITE = "lib/python3.12/site-packages"
PIN = Pin("thing", "1.0+local", "py3-none-any", "thing-1.0-py3-none-any.whl", "ab" * 32)


def component(name, licence, texts=None):
    return Component(name, "1", f"pkg:pypi/{name}@1", licence, texts or {}, PIN)


def test_only_packages_with_a_shipped_file_are_components(tmp_path):
    tree(
        tmp_path,
        {
            f"{SITE}/Kept_Wheel-1.dist-info/RECORD": '"kept/a,b.py",sha256=x,1\n',
            f"{SITE}/pruned-1.dist-info/RECORD": "pruned/a.py,,\npruned-1.dist-info/RECORD,,\n",
            f"{SITE}/torch-1.dist-info/RECORD": "torch/a.py,,\n",
            "conda-meta/pytorch.json": json.dumps({"name": "pytorch", "files": [f"{SITE}/torch/a.py"]}),
            "conda-meta/tk.json": json.dumps({"name": "tk", "files": ["lib/libtk.so"]}),
        },
    )
    shipped = (tmp_path / SITE / name for name in ("kept/a,b.py", "pruned-1.dist-info/RECORD", "torch/a.py"))
    assert packages_with_files(tmp_path, shipped) == ["kept-wheel", "pytorch"]


def test_what_pip_notes_of_the_builder_is_dropped_without_touching_the_package_cache(tmp_path):
    record = "a/b.py,sha256=1,1\n../../../bin/a,sha256=2,2\na-1.dist-info/direct_url.json,sha256=3,3\n"
    tree(tmp_path, {"cached": record, "a-1.dist-info/direct_url.json": "{}"})
    (tmp_path / "a-1.dist-info/RECORD").hardlink_to(tmp_path / "cached")
    forget_builder(tmp_path)
    assert [path.read_text() for path in (tmp_path / "a-1.dist-info").iterdir()] == ["a/b.py,sha256=1,1\n"]
    assert (tmp_path / "cached").read_text() == record


@pytest.mark.parametrize(
    ("fields", "licence"),
    [
        ("License-Expression: MIT\nLicense: other", "MIT"),
        ("License: Apache 2.0", "Apache 2.0"),
        ("License: Copyright\n  and all the text\nClassifier: License :: OSI Approved :: BSD License", "BSD License"),
        ("Classifier: Topic :: Software", ""),
    ],
)
def test_a_wheels_licence_is_read_however_it_is_stated(fields, licence):
    assert stated_licence(f"Name: thing\n{fields}\n\nLicense: in the description") == licence


def test_a_wheel_gives_its_own_licences_and_those_of_what_it_vendors(tmp_path):
    texts = {"thing-1.dist-info/licenses/AUTHORS": "a", "thing/_vendor/other/COPYING.txt": "b"}
    with zipfile.ZipFile(tmp_path / PIN.file, "w") as wheel:
        for name, text in {**texts, "thing/licenses/spdx.py": "", "thing-1.dist-info/METADATA": "License: MIT"}.items():
            wheel.writestr(name, text)
    found = wheel_component(PIN, tmp_path / PIN.file)
    assert found.texts == {"AUTHORS": b"a", "thing/_vendor/other/COPYING.txt": b"b"}
    assert found.purl == "pkg:pypi/thing@1.0%2Blocal"


def test_a_licence_that_is_only_named_gets_its_standard_text_or_stops_the_build(tmp_path):
    gcc = component("gcc", "GPL-3.0-only WITH GCC-exception-3.1", {"EXCEPTION": b"an exception"})
    layer = licences_layer(CHECKOUT, [component("bare", "Apache-2.0"), gcc], TOOLS, tmp_path / "good")
    assert list(layer.files) == [
        "licences/bare-1/Apache-2.0.txt",
        "licences/gcc-1/EXCEPTION",
        "licences/gcc-1/GPL-3.0-only.txt",
    ]
    write_licences(layer, tmp_path / "all.txt")
    assert all(words in (tmp_path / "all.txt").read_text() for words in ("Apache License", "an exception", "GNU GEN"))
    with pytest.raises(BuildError, match="odd 1 comes without the text"):
        licences_layer(CHECKOUT, [component("odd", "Beerware")], TOOLS, tmp_path / "bad")


def test_the_bill_is_valid_whatever_licences_are_called_and_lists_a_shared_component_once(tmp_path):
    shared, loose, silent = component("shared", "mit or apache-2.0"), component("loose", "BSD"), component("silent", "")
    artifact = tree(tmp_path, {"a.tar": "tar"}) / "a.tar"
    parts = {"agent": [shared, loose], "runtime": [shared, silent]}
    write_bom(tmp_path / "bom", Component("baton", "1", "pkg:generic/baton@1", "Apache-2.0", {}), artifact, parts)
    text = (tmp_path / "bom").read_text()
    assert schema_error(text) is None
    assert schema_error(text.replace("SHA-256", "SHA-257")) is not None
    bom = json.loads(text)
    assert [each["name"] for each in bom["components"]] == ["agent", "runtime", "loose", "shared", "silent"]
    assert bom["components"][3]["licenses"] == [{"expression": "MIT OR Apache-2.0"}]
    assert {"ref": "agent", "dependsOn": [loose.purl, shared.purl]} in bom["dependencies"]
