"""`make acceptance`: the package under qemu-user, as processors older than the builder's.

qemu-user runs one program, and whatever that starts runs natively. So each worker is started under it by itself, and
the tests check that it really is. The serving agent is native: qemu-user lacks an ioctl with which it lists interfaces.
"""

import re
import shlex
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

from baton_build.emit import TOP_FOLDER
from tests.acceptance import emulated_worker
from tests.acceptance.packages import artifact
from tests.harness import Node
from tests.oracle import Oracle
from tests.parity.fast_models import write_model
from tests.parity.tiny import save_model

pytestmark = pytest.mark.timeout(3600)

QEMU = shutil.which("qemu-x86_64")
MESSAGES = [{"role": "user", "content": "Pass the baton on."}]
ANSWER_TOKENS = 8
# qemu's name for each, and the variant that llama.cpp must pick on it.
PROCESSORS = {"Haswell": "haswell", "Nehalem": "sse42"}


def emulated(agent, cpu):
    """PyInstaller's launcher sets these and then starts itself again, which would leave the emulator."""
    settings = {
        "LD_LIBRARY_PATH": agent.parent / "_internal",
        "_PYI_ARCHIVE_FILE": agent,
        "_PYI_PARENT_PROCESS_LEVEL": -1,
    }
    return [QEMU, "-cpu", cpu, *(word for name, value in settings.items() for word in ("-E", f"{name}={value}")), agent]


@pytest.fixture(scope="module")
def installer(tmp_path_factory):
    assert QEMU, "Install qemu-user, 7.2 or later."
    folder = tmp_path_factory.mktemp("unpacked")
    with tarfile.open(artifact()) as package:
        package.extractall(folder, filter="data")
    yield folder / TOP_FOLDER / "agent/baton"
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def release(installer, tmp_path_factory):
    prefix = tmp_path_factory.mktemp("prefix")
    subprocess.run([installer, "install", "--prefix", prefix], check=True)
    yield (prefix / "bin/baton").resolve().parent.parent
    shutil.rmtree(prefix)


def ask(node):
    [choice] = (
        node.client(timeout=1800)
        .chat.completions.create(
            model="tiny", messages=MESSAGES, temperature=0, max_tokens=ANSWER_TOKENS, logprobs=True
        )
        .choices
    )
    return choice.message.content, [token.logprob for token in choice.logprobs.content]


@pytest.fixture
def answer_on(release, tmp_path):
    """Gives the text, the logprobs and the worker's memory map."""
    python, agent = release / "runtime/bin/python", release / "agent/baton"
    target = python.readlink()

    def answer_on(cpu, model):
        Node(tmp_path / "state", baton=emulated(agent, cpu)).run("import", model, "--name", "tiny")
        python.unlink()
        words = [python.parent / target, "-I", emulated_worker.__file__, QEMU, cpu]
        python.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, words))} "$@"\n')
        python.chmod(0o755)
        with Node(tmp_path / "state", baton=agent).running("tiny") as node:
            [worker] = node.pids()
            assert Path(f"/proc/{worker}/exe").samefile(QEMU)
            return *ask(node), Path(f"/proc/{worker}/maps").read_text()

    yield answer_on
    python.unlink()
    python.symlink_to(target)


@pytest.mark.parametrize("cpu", PROCESSORS)
def test_the_fast_backend_answers_as_it_does_natively(release, answer_on, tmp_path, cpu):
    model = write_model(tmp_path / "tiny.gguf", quantised=True)
    with Node(tmp_path / "native", baton=release / "agent/baton").running(model) as node:
        expected_text, expected_logprobs = ask(node)

    text, logprobs, mapped = answer_on(cpu, model)

    assert set(re.findall(r"libggml-cpu-(\w+)\.so", mapped)) == {PROCESSORS[cpu]}
    assert text == expected_text
    # Each variant rounds activations to 8 bits in its own order.
    assert logprobs == pytest.approx(expected_logprobs, abs=0.05)


@pytest.mark.parametrize("cpu", PROCESSORS)
def test_the_reference_backend_answers_as_transformers_does(answer_on, tmp_path, cpu):
    oracle = Oracle(save_model("llama", tmp_path / "tiny"))
    prompt = oracle.prompt(MESSAGES)
    expected = oracle.greedy(prompt, ANSWER_TOKENS)

    text, logprobs, _ = answer_on(cpu, tmp_path / "tiny")

    assert text == oracle.text(expected)
    assert logprobs == pytest.approx(oracle.logprobs(prompt, expected).max(-1).values.tolist(), abs=2e-4)


def test_a_processor_below_the_minimum_is_refused_in_words(installer, tmp_path):
    # This one is the launcher's first start, which `emulated` passes over.
    subprocess.run([QEMU, "-cpu", "Penryn", installer, "--help"], check=True)
    command = [*emulated(installer, "Penryn"), "install", "--prefix", tmp_path / "prefix"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert "x86-64-v2" in result.stderr
    assert "SSE4.2" in result.stderr
    assert "Traceback" not in result.stderr
    assert not (tmp_path / "prefix/bin").exists()
