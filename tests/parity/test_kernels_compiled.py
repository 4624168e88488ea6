"""How kernels are chosen, compiled and kept."""

import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numba
import pytest
import torch

from baton_worker.reference import kernels
from baton_worker.reference.kernels import machine, tuning
from baton_worker.reference.kernels.tiles import floats

SERVE = """
import json
import torch
from numba.core import event
from baton_worker.reference.kernels import attention, linear, tuning

with event.install_recorder("numba:run_pass") as warming:
    tuning.warm_up([torch.bfloat16])
with event.install_recorder("numba:compiler_lock") as serving:
    for tokens in (1, 7, 100):
        x, weight = torch.ones(tokens, 64), torch.ones(64, 64, dtype=torch.bfloat16)
        assert (linear.linear(x, weight) == 64).all() and (linear.transposed_linear(x, weight) == 64).all()
        x, cache = x[None, None], attention.PagedCache(8, 1, 64, 64, x.device)
        layout = attention.StepLayout([attention.PagedRow(0, tokens, range(8))], x.device)
        assert (attention.attend(cache, layout, x, x, x, scale=1.0) - 1).abs().max() < 1e-6
print(json.dumps({"warming": bool(warming.buffer), "serving": bool(serving.buffer), "compute": tuning.describe()}))
"""


class Mark(NamedTuple):
    address: int


def serve(cache, **environment):
    done = subprocess.run(
        [sys.executable, "-c", SERVE],
        env={**os.environ, "NUMBA_CACHE_DIR": str(cache), **environment},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_only_the_first_process_compiles_and_no_request_does(tmp_path):
    expected = {"warming": machine.TARGET is not None, "serving": False, "compute": tuning.describe()}
    assert serve(tmp_path) == expected
    assert serve(tmp_path) == expected | {"warming": False}


def test_a_cpu_without_avx_computes_in_torch(tmp_path):
    report = serve(tmp_path, NUMBA_CPU_NAME="nehalem", NUMBA_CPU_FEATURES="+sse4.2")
    assert report == {"warming": False, "serving": False, "compute": "plain torch: this CPU has no AVX2"}


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """Builds and runs a small kernel as a new process would, from a copy of the sources. Says whether it compiled."""
    sources = shutil.copytree(Path(kernels.__file__).parent, tmp_path / "kernels", copy_function=shutil.copyfile)
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))

    def build():
        def mark(pointer):
            floats(pointer[0].address)[0] = 7

        kernel, number = runpy.run_path(str(sources / "compiling.py"))["Kernel"](mark, Mark), torch.zeros(1)
        kernel.run(Mark(number.data_ptr()), 1)
        assert number == 7
        return not kernel.compiled.cache_hits

    return build


@pytest.mark.parametrize("damage", [lambda _: b"", lambda data: data[:1000], lambda data: data.replace(b"ELF", b"FLE")])
def test_a_damaged_file_is_replaced(compiles, tmp_path, damage):
    assert compiles()
    [stored] = (tmp_path / "cache").iterdir()
    stored.write_bytes(damage(stored.read_bytes()))
    assert compiles()
    assert not compiles()


def test_a_cache_that_cannot_be_written_costs_only_a_compilation(compiles, tmp_path, caplog):
    (tmp_path / "cache").touch()
    assert compiles()
    assert "could not be saved" in caplog.text


def test_a_kernel_is_not_reused_on_another_cpu_or_after_any_source_changes(compiles, tmp_path, monkeypatch):
    assert compiles()
    assert not compiles()
    with (tmp_path / "kernels" / "tiles.py").open("a") as source:
        source.write("# A change to a module that the kernel only calls.\n")
    assert compiles()
    monkeypatch.setattr(machine, "PROCESSOR", (*machine.PROCESSOR[:2], "+another"))
    assert compiles()


@pytest.mark.parametrize(
    ("features", "target"),
    [
        ("+avx,+avx2,+fma,+f16c,+avx512f", machine.AVX512),
        ("+avx,+avx2,+fma,+f16c,-avx512f", machine.AVX2),
        ("+avx,+avx2,+fma,-f16c", None),
        ("+avx,-avx2,+fma,+f16c", None),
        ("", None),
    ],
)
def test_the_target_follows_the_features_of_the_cpu(features, target):
    assert machine.choose_target(features) == target
