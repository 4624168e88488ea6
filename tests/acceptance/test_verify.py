"""`baton verify NAME` on a trained model across two nodes: right, and then with real damage to one node's slice."""

import contextlib
import json
import os
import re

import gguf
import pytest

from baton_agent.node.folder import StateFolder
from tests.agent.verification.test_deployment import rewrite, with_layers_swapped
from tests.gguf_models import convert
from tests.harness import Node, wait_for
from tests.models import SMOL, download
from tests.network.agents import NO_ROOM, on_loopback

SHORT = ("--prompt-tokens", 300)


def verdict(machine):
    result = machine.run("verify", "smol", *SHORT, "--json", check=False)
    report = json.loads(result.stdout)
    print(report["tolerance"], [case["error"] for case in report["cases"]])
    assert result.returncode == (0 if report["passed"] else 1)
    return [case["passed"] for case in report["cases"]]


def tensor_bounds(path):
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    header.pop("__metadata__", None)
    return {name: [start + offset for offset in entry["data_offsets"]] for name, entry in header.items()}


@contextlib.contextmanager
def failing(path):
    """As on a failing disk, what is written leaves the file's time alone."""
    before = path.stat()
    with path.open("r+b") as file:
        yield file
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def swap_in_place(path, one, other):
    bounds = tensor_bounds(path)
    with failing(path) as file:
        for name in filter(lambda name: f".layers.{one}." in name, bounds):
            places = bounds[name], bounds[re.sub(r"\d+", str(other), name, count=1)]
            contents = [os.pread(file.fileno(), end - start, start) for start, end in places]
            for content, (start, _) in zip(reversed(contents), places, strict=True):
                os.pwrite(file.fileno(), content, start)


def test_safetensors_pass_until_the_file_that_another_node_has_mapped_is_damaged(tmp_path):
    with on_loopback(tmp_path, ["hub", "far"], founder=NO_ROOM) as machines:
        hub = machines["hub"]
        hub.run("import", download(SMOL), "--name", "smol")
        hub.run("deploy", "smol", "--slices", 2, "--context", 512)
        assert verdict(hub) == [True] * 4
        assert "Run `baton verify smol` on hub" in machines["far"].refusal("verify", "smol")

        # A node notices any write to a copy, and mends it. In a store, one that keeps the time is not seen at once.
        hub.run("undeploy", "smol")
        machines["far"].run("import", "smol", "--from-cluster")
        hub.run("deploy", "smol", "--slices", 2, "--context", 512)
        [mapped] = StateFolder(machines["far"].state).models.glob("smol/files/model.safetensors")
        swap_in_place(mapped, 20, 21)
        assert verdict(hub) == [False] * 4
        swap_in_place(mapped, 20, 21)

        # One page of 270 MB reads as zeros.
        with failing(mapped) as file:
            os.pwrite(file.fileno(), bytes(4096), tensor_bounds(mapped)["model.layers.20.mlp.down_proj.weight"][0])
        assert verdict(hub) == [False] * 4

        # The worker still has the damaged file mapped when the repair replaces it.
        machines["far"].run("import", download(SMOL), "--name", "smol")
        wait_for(lambda: any(part["last_exit"] for part in hub.deployment()["slices"]), every_s=0.5)
        wait_for(lambda: hub.deployment()["state"] == "ready", every_s=0.5)
        assert verdict(hub) == [True] * 4


def with_a_matrix_of_zeros(path):
    content = bytearray(path.read_bytes())
    [tensor] = (each for each in gguf.GGUFReader(path).tensors if each.name == "blk.20.ffn_down.weight")
    content[tensor.data_offset : tensor.data_offset + tensor.n_bytes] = bytes(tensor.n_bytes)
    return content


@pytest.mark.parametrize("quantisation", ["f16", "q8_0"])
def test_a_gguf_passes_until_its_workers_load_damaged_weights(tmp_path, quantisation):
    node = Node(tmp_path)
    node.run("import", convert(SMOL, quantisation), "--name", "smol")
    [stored] = StateFolder(tmp_path).models.glob("smol/files/*.gguf")
    intact = stored.read_bytes()
    faults = {"swapped": with_layers_swapped(stored, 20, 21), "zeros": with_a_matrix_of_zeros(stored)}
    for fault, content in {None: intact, **faults}.items():
        rewrite(stored, content)
        with node.running("smol", "--slices", 2, "--context", 512):
            rewrite(stored, intact)  # the workers have read it, and do not map it
            assert all(verdict(node)) == (fault is None)
