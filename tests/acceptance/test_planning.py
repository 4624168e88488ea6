"""`baton plan`, before any weights are fetched."""

import re
import shutil

import pytest

from baton_agent.sizes import parse_bytes
from tests.configs import LLAMA_70B, saved
from tests.harness import Node
from tests.killing import small_disk
from tests.models import SMOL, download

SHAPE = ("--slices", 3, "--context", 2048, "--parallel", 2)


@pytest.fixture
def node(baton, tmp_path):
    return Node(tmp_path / "state", baton=baton)


def without_overhead(plan):
    return [(part["layers"], part["weights_bytes"], part["cache_bytes"]) for part in plan["slices"]]


def test_the_plan_from_a_config_is_the_plan_from_the_weights_in_both_formats(node, tmp_path):
    config = shutil.copy(download(SMOL) / "config.json", tmp_path)
    with node.running(ready=False):
        plain, quantised = node.json("plan", config, *SHAPE), node.json("plan", config, *SHAPE, "-q", "Q4_K_M")
        node.run("import", download(SMOL), "--name", "smol")
        unconverted = node.json("plan", "smol", *SHAPE, "--quantize", "q4_k_m")
        node.run("convert", "smol", "--quantize", "q4_k_m")
        stored, converted = (node.json("plan", name, *SHAPE) for name in ("smol", "smol-q4_k_m"))
    assert (plain["slices"], len(plain["predictions"])) == (stored["slices"], 1)
    assert plain["disks"][0]["peak_bytes"] == pytest.approx(stored["disks"][0]["peak_bytes"], rel=0.02)
    assert unconverted["slices"] == converted["slices"]
    # Without the tokenizer, there is room for a large one.
    assert without_overhead(quantised) == without_overhead(converted)
    assert 0 <= quantised["estimated_bytes"] - converted["estimated_bytes"] < 40e6
    # It converts through a 16-bit file.
    sizes = [plan["disks"][0]["held_bytes"] for plan in (stored, stored, converted)]
    assert quantised["disks"][0]["peak_bytes"] == pytest.approx(sum(sizes), rel=0.02)


def test_a_70b_model_is_refused_with_its_true_sizes_and_nothing_is_written(node, tmp_path):
    config = saved(LLAMA_70B, tmp_path / "Llama-3.3-70B/config.json")
    with node.running("--memory", "16GB", ready=False):
        assert "(weights 141 GB," in node.refusal("plan", config.parent)
        refusal = node.refusal("plan", config, "--quantize", "q4_k_m")
    assert "141 GB of Llama-3.3-70B, 42.5 GB of its GGUF, and 141 GB more while it is converted" in refusal
    assert 42.5e9 <= parse_bytes(re.search(r"\(weights ([\d.]+ GB)", refusal)[1]) < 43e9
    assert sum(file.lstat().st_blocks * 512 for file in node.state.rglob("*")) < 10e6


def test_a_plan_that_the_store_has_no_room_for_is_shown_and_then_refused(baton, tmp_path):
    config = shutil.copy(download(SMOL) / "config.json", tmp_path)
    with small_disk(tmp_path / "disk", 100 * 10**6):
        result = Node(tmp_path / "disk/state", baton=baton).run("plan", config, check=False)
    assert result.returncode == 1 and "DISK ON" in result.stdout
    assert re.search(r"Not enough disk space in .*needs 27\d MB, and .* is free.*`baton store DIR`", result.stderr)
