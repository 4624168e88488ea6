"""Which cards a backend can use, from inventories that are made up, since no test can count on a card."""

from dataclasses import replace

import pytest

from baton_agent.coordinator.census import Census
from baton_agent.coordinator.desire import Desire
from baton_agent.coordinator.plan import DoesNotFit, Wishes
from baton_agent.mesh.roster import Node, Role
from baton_agent.models.library import Holding
from baton_agent.node import cards, resources, runtime
from baton_agent.node.cards import find_obstacles, judge
from baton_agent.node.folder import StateFolder
from baton_agent.node.inventory import Model
from baton_agent.node.reports import Survey
from baton_agent.node.resources import Card, Resources
from baton_contract.cards import CUDA_TORCH_BYTES, CudaSupport
from baton_contract.worker_pb2 import CONTRACT_VERSION, FORMAT_GGUF, FORMAT_SAFETENSORS
from baton_worker.cards import llama_targets
from tests.agent.test_placement import GB, model

NO_CUDA = CudaSupport(is_built_in=False)
TORCH = CudaSupport(True, 12090, ["sm_75", "sm_80", "sm_90a", "sm_100", "compute_100"])
LLAMA = CudaSupport(True, 12090, llama_targets("CUDA : ARCHS = 610,800 | USE_GRAPHS = 1 | CPU : AVX2 = 1 | "))
STOPPED = replace(TORCH, start_failure="CUDA unknown error.")


def card(capability, driver=12090, uuid="GPU-0"):
    return Card(uuid, "Card", 80 * GB, capability=capability, driver_cuda_version=driver)


@pytest.mark.parametrize(
    ("support", "installed", "words"),
    [
        (TORCH, card(75), None),
        (TORCH, card(89, driver=12020), None),  # machine code of its family, under a driver of the same major version
        (TORCH, card(90), None),
        (TORCH, card(120), None),  # from PTX
        (LLAMA, card(75), None),
        (NO_CUDA, card(90), "built without CUDA"),
        (TORCH, card(70), "compute capability 7.0, and it was built for 7.5, 8.0, 9.0, 10.0"),
        (TORCH, card(91), "compute capability 9.1"),
        (LLAMA, card(60), "compute capability 6.0, and it was built for 6.1, 8.0"),
        (TORCH, card(120, driver=12080), "the driver supports CUDA 12.8, and it needs 12.9"),
        (STOPPED, card(80, driver=11040), "the driver supports CUDA 11.4, and it needs 12.9"),
        (STOPPED, card(80), "does not start (CUDA unknown error)"),
        (TORCH, Card("", "card 1 (unreadable)", 0), "the NVIDIA driver cannot read it"),
    ],
)
def test_a_card_is_usable_or_named_with_the_reason(support, installed, words):
    said = [obstacle.words for obstacle in judge([installed], {FORMAT_GGUF: support})]
    assert [installed.name in each and words in each for each in said] == ([True] if words else [])


def test_a_host_without_cards_starts_no_job_and_a_broken_driver_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(cards, "run_job", lambda *_: pytest.fail("a job was started"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(resources, "installed_cards", lambda: ((), None))
    assert find_obstacles(StateFolder(tmp_path)) == ()
    monkeypatch.setattr(resources, "installed_cards", lambda: ((), "version mismatch"))
    assert ["version mismatch" in each.words for each in find_obstacles(StateFolder(tmp_path))] == [True, True]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert find_obstacles(StateFolder(tmp_path)) == ()


def test_the_real_backends_refuse_cards_that_are_not_there_and_are_asked_once(tmp_path, monkeypatch):
    pair = (card(90), card(90, uuid="GPU-1"))
    monkeypatch.setattr(resources, "own_cards", lambda: (pair, None))
    obstacles = find_obstacles(StateFolder(tmp_path))
    assert [(each.format, each.uuids) for each in obstacles] == [(each, ("GPU-0", "GPU-1")) for each in cards.BACKENDS]
    assert not any("The job" in each.words for each in obstacles)

    monkeypatch.setattr(cards, "run_job", lambda *_: pytest.fail("a job was started"))
    pair = tuple(replace(each, free_bytes=1) for each in pair)
    assert find_obstacles(StateFolder(tmp_path)) == obstacles


def plan_on(hosts, model_format, memory_gb=64):
    """`hosts` has, by name, a node's card and what its torch and its llama.cpp support."""
    nodes = [Node(key=name.encode(), name=name, role=Role.MEMBER, endpoints=()) for name in hosts]
    surveys = {}
    for node, (installed, torch, llama) in zip(nodes, hosts.values(), strict=True):
        obstacles = judge([installed], {FORMAT_SAFETENSORS: torch, FORMAT_GGUF: llama})
        room = Resources(memory_gb * GB, 8, (installed,))
        surveys[node.id] = Survey(CONTRACT_VERSION, room, None, {}, Holding(whole=True), 0, obstacles)
    manifest = model(cuda=True)
    manifest.format = model_format
    stored = Model(name="m", digest="d", content="c", created=0, serialised_manifest=manifest.SerializeToString())
    return Census(nodes, surveys, ()).place(Desire(wishes=Wishes(), model=stored), [])[0]


def test_each_backend_is_placed_only_on_the_cards_that_it_can_use():
    hosts = {"new": (card(90, uuid="GPU-new"), NO_CUDA, NO_CUDA), "old": (card(70, uuid="GPU-old"), TORCH, LLAMA)}
    gguf, safetensors = plan_on(hosts, FORMAT_GGUF), plan_on(hosts, FORMAT_SAFETENSORS)
    assert [part.cards for part in gguf.slices] == [("GPU-old",)]
    assert [part.cards for part in safetensors.slices] == [()]
    assert gguf.notes[-1].startswith("On new, llama.cpp (GGUF) cannot use Card (GPU-new): it was built without CUDA.")
    assert safetensors.notes[-1].startswith("On old, torch (safetensors) cannot use Card (GPU-old): the card has")


@pytest.mark.parametrize(
    ("model_format", "counted", "added_bytes"),
    [(FORMAT_SAFETENSORS, False, CUDA_TORCH_BYTES), (FORMAT_SAFETENSORS, True, 0), (FORMAT_GGUF, False, 0)],
)
def test_a_cuda_torch_is_counted_once_in_a_slice_on_the_cpu_whoever_made_the_manifest(
    model_format, counted, added_bytes
):
    node, manifest = Node(key=b"n", name="n", role=Role.MEMBER, endpoints=()), model()
    manifest.format = model_format
    stored = Model(name="m", digest="d", content="c", created=0, serialised_manifest=manifest.SerializeToString())
    desire = Desire(wishes=Wishes(1, 512, 1), model=stored.but(counts_cuda_torch=counted))

    def estimated_bytes(has_cuda_torch):
        survey = Survey(
            CONTRACT_VERSION, Resources(640 * GB, 8, ()), None, {}, Holding(whole=True), 0, (), has_cuda_torch
        )
        return Census([node], {node.id: survey}, ()).place(desire, [])[0].total.estimated_bytes

    assert estimated_bytes(True) - estimated_bytes(False) == added_bytes


def test_the_agent_tells_a_cuda_torch_from_its_files(tmp_path, monkeypatch):
    monkeypatch.setattr(runtime, "release_folder", lambda: tmp_path)
    (libraries := tmp_path / "runtime/lib/python3.12/site-packages/torch/lib").mkdir(parents=True)
    assert not runtime.has_cuda_torch.__wrapped__()
    (libraries / "libtorch_cuda.so").touch()
    assert runtime.has_cuda_torch.__wrapped__()


def test_a_model_that_would_have_fitted_an_unusable_card_is_refused_with_that_cause():
    with pytest.raises(DoesNotFit, match="built without CUDA"):
        plan_on({"only": (card(90), NO_CUDA, NO_CUDA)}, FORMAT_GGUF, memory_gb=4)
