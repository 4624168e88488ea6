import os
import subprocess
import sys

import pytest

from baton_build.recipe import CHECKOUT

PASSING = "import pytest\ndef test_fine(): assert 1 + 1 == 2\n"


def gate(folder, *arguments):
    """In a process of its own, since importing the gates applies a worker's settings."""
    env = os.environ | {"PYTHONPATH": str(CHECKOUT / "runtime"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=env, capture_output=True, text=True, check=False
    )


def parity_gate(folder, files):
    (folder / "suite").mkdir()
    for name, text in {"__init__.py": "", **files}.items():
        (folder / "suite" / name).write_text(text)
    return gate(folder, "-m", "baton_gates.parity", "suite")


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
    assert parity_gate(tmp_path, {}).returncode == pytest.ExitCode.NO_TESTS_COLLECTED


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
