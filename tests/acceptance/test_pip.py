"""`make wheel`: Baton as pip installs it, away from the checkout. The git URL gives the last commit."""

import subprocess

import pytest

from baton_build.cache import scratch_folder
from baton_build.environment import install_conda
from baton_build.llama import compiled_llama
from baton_build.lockfile import read_lock
from baton_build.recipe import CHECKOUT, read_recipe
from tests.gguf_models import smol_gguf
from tests.harness import Node
from tests.models import SMOL, download
from tests.oracle import Oracle

pytestmark = pytest.mark.timeout(1800)

MESSAGES = [{"role": "user", "content": "What is the capital of France?"}]
MAX_TOKENS = 12
RECIPE = read_recipe()
LOCK = read_lock(RECIPE, "cpu")


@pytest.fixture(scope="module")
def python():
    """It has torch and numba already, since PyPI's torch is several GB. pip must find all else by itself."""
    with scratch_folder() as folder:
        install_conda(LOCK.conda, folder)
        yield folder / "bin/python"


@pytest.fixture
def venv(python, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    subprocess.run([python, "-m", "venv", "--system-site-packages", "venv"], check=True)
    return tmp_path / "venv"


def pip(venv, *arguments):
    subprocess.run([venv / "bin/pip", *arguments], check=True)


def answer_from_two_slices(node, model):
    with node.running(model, "--slices", 2):
        assert len(set(node.pids())) == 2
        request = {"messages": MESSAGES, "temperature": 0, "max_tokens": MAX_TOKENS}
        return (
            node.client().chat.completions.create(model=node.deployment()["name"], **request).choices[0].message.content
        )


@pytest.fixture(scope="module")
def expected():
    return Oracle(download(SMOL)).reply(MESSAGES, MAX_TOKENS)


def test_an_install_from_git_serves_safetensors_and_says_what_a_gguf_needs(venv, tmp_path, expected):
    pip(venv, "install", "--no-compile", f"git+{CHECKOUT.as_uri()}")
    node = Node(tmp_path / "state", baton=venv / "bin/baton")

    assert answer_from_two_slices(node, download(SMOL)) == expected
    assert "[fast]" in node.refusal("import", smol_gguf(), "--name", "quantised")


def test_a_wheel_with_the_fast_extra_serves_both_formats_and_says_where_the_converter_is(venv, tmp_path, expected):
    pip(venv, "wheel", "--no-deps", CHECKOUT)
    [wheel] = tmp_path.glob("baton-*-py3-none-any.whl")
    # pip would otherwise compile llama.cpp itself.
    compiled = compiled_llama(RECIPE, RECIPE.flavour("cpu"), LOCK)
    pip(venv, "install", "--no-compile", f"--find-links={compiled}", "--only-binary=llama-cpp-python", f"{wheel}[fast]")
    node = Node(tmp_path / "state", baton=venv / "bin/baton")

    node.run("import", download(SMOL), "--name", "smol")
    assert answer_from_two_slices(node, "smol") == expected
    assert "not with `pip install`" in node.refusal("convert", "smol", "--quantize", "q8_0")
    assert "Paris" in answer_from_two_slices(Node(tmp_path / "other", baton=venv / "bin/baton"), smol_gguf())
