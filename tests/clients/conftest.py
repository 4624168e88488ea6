from pathlib import Path

import pytest

from tests.harness import BATON, serving
from tests.models import GRANITE_MOE, SMOL, download


def pytest_addoption(parser):
    parser.addoption("--baton", type=Path, help="an installed bin/baton to try in place of this checkout")


@pytest.fixture(scope="session")
def baton(request):
    installed = request.config.getoption("--baton")
    return installed.absolute() if installed else BATON


@pytest.fixture(autouse=True)
def only_our_server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")


def _sliced(baton, repository):
    with serving(baton=baton) as node:
        node.run("import", download(repository), "--name", "model")
        node.run("deploy", "model", "--slices", 2, "--context", 2048)
        assert len(node.pids()) == 2
        yield node


@pytest.fixture(scope="session")
def node(baton):
    """SmolLM2 135M, in two slices, as `model`."""
    yield from _sliced(baton, SMOL)


@pytest.fixture(scope="session")
def tool_node(baton):
    """The same with a model that was trained to call tools."""
    yield from _sliced(baton, GRANITE_MOE)
