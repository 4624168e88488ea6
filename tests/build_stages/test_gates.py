import json
import os
import subprocess
import sys
from importlib import metadata

import pytest

from baton_build.recipe import CHECKOUT

PASSING = "import pytest\ndef test_fine(): assert 1 + 1 == 2\n"


def gate(folder, *arguments):
    """In a process of its own, since importing the gates applies a worker's settings."""
    env = os.environ | {"PYTHONPATH": str(CHECKOUT / "runtime"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=env, capture_output=True, text=True, check=False
    )


def parity_gate(folder, files, *options):
    (folder / "suite").mkdir()
    for name, text in {"__init__.py": "", **files}.items():
        (folder / "suite" / name).write_text(text)
    return gate(folder, "-m", "baton_gates.parity", "suite", *options)


def test_a_suite_that_passes_passes_the_gate(tmp_path):
    cases = "class TestMany:\n  @pytest.mark.parametrize('n', [1, 2])\n  def test_each(self, n): assert n"
    result = parity_gate(tmp_path, {"test_a.py": PASSING + cases})
    assert result.returncode == 0
    assert "3 passed" in result.stdout


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"test_b.py": "def test_b(): assert False"}, "test_b did not pass"),
        ({"test_b.py": "import pytest\ndef test_b(): pytest.skip()"}, "test_b did not pass"),
        ({"test_b.py": "import pytest\n@pytest.mark.xfail\ndef test_b(): pass"}, "test_b did not pass"),
        ({"test_b.py": "import pytest\n@pytest.mark.parametrize('n', [])\ndef test_b(n): pass"}, "did not pass"),
        ({"test_b.py": "import pytest\npytest.importorskip('absent')"}, "test_b.py was skipped"),
        ({"test_b.py": "import absent\ndef test_b(): pass"}, "test_b was not collected"),
        ({"misnamed.py": "def test_b(): pass"}, "misnamed.py::test_b was not collected"),
        ({"conftest.py": "collect_ignore = ['test_b.py']", "test_b.py": "def test_b(): pass"}, "was not collected"),
        (
            {"conftest.py": "def pytest_collection_modifyitems(items): items.pop()", "test_b.py": PASSING},
            "did not pass",
        ),
    ],
)
def test_any_test_that_does_not_run_and_pass_fails_the_gate(tmp_path, files, words):
    result = parity_gate(tmp_path, {"test_a.py": PASSING, **files})
    assert result.returncode != 0
    assert words in result.stderr


def test_an_empty_suite_fails_the_gate(tmp_path):
    result = parity_gate(tmp_path, {})
    assert result.returncode != 0
    assert "has no test" in result.stderr


def measuring(*errors):
    row = "{'name': 'llama', 'check': 'slices', 'error': float(error), 'tolerance': 1e-4}"
    cases = f"@pytest.mark.parametrize('error', {errors})"
    return f"import pytest\n{cases}\ndef test_m(record_property, error): record_property('error', {row})\n"


def test_the_report_has_the_largest_error_of_all_processes_and_the_tree_is_left_as_it_was(tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --collect-only")
    files = {"test_a.py": measuring(1e-5, 3e-5), "test_b.py": measuring(2e-5, 0), "test_c.py": PASSING}
    assert parity_gate(tmp_path, files, "--report", "report.json", "--processes", "3").returncode == 0
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["errors"] == [{"name": "llama", "check": "slices", "device": "cpu", "error": 3e-5, "tolerance": 1e-4}]
    assert (report["passed"], report["tests"], report["tests_passed"], report["failures"]) == (True, 5, 5, [])
    assert report["libraries"]["transformers"] == metadata.version("transformers")
    assert sorted(path.name for path in (tmp_path / "suite").iterdir()) == ["__init__.py", *files]


def test_the_report_names_a_test_that_crashed_and_an_error_that_is_no_number(tmp_path):
    files = {"test_a.py": "import signal\ndef test_a(): signal.raise_signal(9)", "test_b.py": measuring("nan", 0)}
    assert parity_gate(tmp_path, files, "--report", "report.json", "--processes", "2").returncode != 0
    report = json.loads((tmp_path / "report.json").read_text())
    assert not report["passed"]
    assert report["failures"] == [
        "test_a.py::test_a did not pass: its process was killed by SIGKILL",
        "llama (slices, cpu) has the error None, and the tolerance 0.0001",
    ]


def test_the_import_gate_finds_a_module_that_cannot_load_and_a_requirement_that_is_absent(tmp_path):
    (tmp_path / "native.py").write_text("raise OSError('libgone.so: cannot open shared object file')")
    (tmp_path / "lazy-1.dist-info").mkdir()
    requires = ["gone", "Packaging", "optional; extra == 'more'", "colorama; os_name == 'nt'"]
    (tmp_path / "lazy-1.dist-info/METADATA").write_text("\nRequires-Dist: ".join(["Name: lazy\nVersion: 1", *requires]))
    program = (
        "from importlib.metadata import distribution; from baton_gates.imports import *\n"
        "print(*failed_imports(['json', 'native']), sep='\\n')\n"
        "print(*missing_requirements(map(distribution, ['lazy', 'packaging'])), sep='\\n')"
    )
    assert gate(tmp_path, "-c", program).stdout.splitlines() == [
        "native cannot be imported: OSError('libgone.so: cannot open shared object file')",
        "lazy needs gone, which is not in the runtime",
    ]
