"""`baton verify` with the real gate, on a made-up release and a parity suite of two tests."""

import json

import pytest

from baton_agent.cli.verify import verify
from baton_agent.errors import BatonError
from baton_agent.verification import host, parity
from baton_build.recipe import CHECKOUT
from tests.agent.verification.releases import write_release

SUITE = """
def test_scratch(tmp_path):
    assert "state/scratch" in str(tmp_path)

def test_llama(record_property):
    record_property("error", {"name": "llama", "check": "slices", "error": ERROR, "tolerance": 1e-4})
    assert ERROR < 1e-4
"""


@pytest.fixture
def suite(tmp_path, monkeypatch):
    """Gives the suite's one measurement a value."""
    folder = tmp_path / "checkout/tests/parity"
    folder.mkdir(parents=True)
    for package in (folder, folder.parent):
        (package / "__init__.py").touch()
    monkeypatch.setenv("BATON_STATE", str(tmp_path / "state"))
    monkeypatch.setattr(parity, "_checkout_path", lambda: f"{tmp_path / 'checkout'}:{CHECKOUT / 'runtime'}")
    return lambda error: (folder / "test_a.py").write_text(SUITE.replace("ERROR", str(error)))


@pytest.fixture
def release(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "release_folder", lambda: tmp_path / "release")
    return write_release(tmp_path / "release")


def test_an_intact_release_whose_tests_pass_is_verified_and_nothing_is_left_behind(suite, release, tmp_path, capsys):
    suite(2e-5)
    verify()
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[0].startswith("Files: passed.")
    assert {"slices llama cpu 2.0e-05 1.0e-04", "Parity: passed. 2 of 2 tests passed."} <= set(lines)
    assert not [*tmp_path.glob("checkout/**/*.pyc"), *tmp_path.glob("state/scratch/*")]


def test_an_error_above_its_tolerance_fails_and_is_shown(suite, release, tmp_path, capsys):
    suite(0.5)
    with pytest.raises(BatonError, match="do not trust this host"):
        verify(as_json=True)
    report = json.loads(capsys.readouterr().out)
    assert (report["passed"], report["parity"]["outcome"], report["parity"]["errors"][0]["error"]) == (
        False,
        "failed",
        0.5,
    )
    assert "assert 0.5 < 0.0001" in (tmp_path / "state/logs/parity.txt").read_text()


def test_a_release_that_differs_is_named_and_not_run(suite, release, capsys):
    (release / "runtime/lib/\x1b[2J.py").touch()
    with pytest.raises(BatonError, match="not those of the package"):
        verify()
    output = capsys.readouterr().out
    assert "added: runtime/lib/\\x1b[2J.py" in output
    assert "Parity: not checked." in output


def test_a_checkout_runs_the_tests_and_is_not_called_verified(suite, capsys):
    suite(0)
    with pytest.raises(BatonError, match="Nothing failed, but the files could not be checked"):
        verify(as_json=True)
    report = json.loads(capsys.readouterr().out)
    assert (report["passed"], report["files"]["outcome"], report["parity"]["outcome"]) == (
        False,
        "not checked",
        "passed",
    )


def test_a_pip_install_says_that_it_checked_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("BATON_STATE", str(tmp_path / "state"))
    monkeypatch.setattr(parity, "__file__", str(tmp_path / "site-packages/baton_agent/verification/parity.py"))
    with pytest.raises(BatonError, match="the files and the arithmetic could not be checked"):
        verify()
