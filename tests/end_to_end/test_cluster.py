"""Real agents and workers on several machines, one of which is lost in mid-answer."""

import contextlib
import itertools
import json
import re

import psutil
import pytest

from baton_agent.node.folder import StateFolder
from tests.end_to_end.conversations import all_at_once, assert_same_answers
from tests.harness import Node, wait_for
from tests.models import SMOL, download
from tests.network.agents import NO_ROOM, behind_nat, on_loopback
from tests.oracle import Oracle
from tests.parity.tiny import save_model
from tests.storing import store

STORY = "Write a long story about a cat."
GREEDY = {"temperature": 0, "max_tokens": 48}


def pids_by_place(machine):
    return {(part["node"], *part["layers"]): part["pid"] for part in machine.deployment()["slices"]}


def answer_through(fault, machine, prompt, **options):
    """The answer when `fault`, a context, begins after its third piece. A rebuilt pipeline must have finished it."""
    before = machine.deployment()
    pieces = machine.stream(before["name"], prompt, **options)
    start = "".join(itertools.islice(pieces, 3))
    with fault:
        answer = start + "".join(pieces)
        after = machine.deployment()
    assert after["rebuilt"] != before["rebuilt"]
    # A new worker's first step is the pipeline's own trial, and its second is the replay.
    steps = [part["steps"] for part in after["slices"] if part["pid"] not in {old["pid"] for old in before["slices"]}]
    assert min(steps) > 2
    return answer


@contextlib.contextmanager
def dead(machine):
    machine.kill()
    yield


def tensors(path):
    content = path.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:start])
    header.pop("__metadata__", None)
    return {name: content[start:][slice(*entry["data_offsets"])] for name, entry in header.items()}


def share_of(model, first, end, layer_count):
    """The tensors that layers [first, end) need."""

    def is_needed(name):
        if layer := re.search(r"layers\.(\d+)", name):
            return first <= int(layer[1]) < end
        return first == 0 if "embed" in name else end == layer_count

    return {name: content for name, content in tensors(model / "model.safetensors").items() if is_needed(name)}


def test_three_hosts_behind_nat_serve_what_fits_none_alone_and_finish_an_answer_when_one_dies(tmp_path):
    # Few weights cross the slow lines quickly. It is the cache that makes this model too large.
    model = save_model("llama", tmp_path / "tiny", num_hidden_layers=6, max_position_embeddings=2**15)
    size = ("--context", 2**15, "--parallel", 8)
    offline = Node(tmp_path / "home")
    store(offline, model)
    (whole,) = offline.json("plan", "tiny", *size)["slices"]
    memory = f"{whole['estimated_bytes'] - whole['cache_bytes'] // 4}B"
    seeded = {"seed": 7, "temperature": 1, "max_tokens": 10}

    with behind_nat(tmp_path, ["home", "office", "shed"], "--memory", memory) as cluster:
        home = cluster["home"]
        assert "--memory limits shed" in home.refusal("plan", "tiny", *size, "--slices", 1)
        cluster["shed"].run("deploy", "tiny", *size, "--slices", 3)
        slices = [part for part in home.deployment()["slices"] if part["node"] != "home"]
        asker, victim = (cluster[part["node"]] for part in slices)
        # Only the importer's own slice has no second copy without a spare.
        (spared,) = (part["layers"] for part in home.deployment()["slices"] if part["node"] == "home")
        spares = share_of(model, *spared, 6)
        for part in slices:
            (copy,) = StateFolder(cluster[part["node"]].state).copies.glob("*/files/model.safetensors")
            held = {name: content for name, content in tensors(copy).items() if any(content)}
            own = share_of(model, *part["layers"], 6)
            assert own.items() <= held.items() and held.keys() <= own.keys() | spares.keys()

        shown = asker.run("status").stdout
        for name in ("home", victim.name):
            round_trip_ms = re.search(rf"^{name} +alive +\w+ +\S+ +relayed +([0-9.]+) ms", shown, re.MULTILINE)[1]
            assert float(round_trip_ms) >= 4 * 70  # it crosses two lines twice
        assert re.search("Relay relay at .* is connected", shown)

        undisturbed = "".join(asker.stream("tiny", "Go on.", **seeded))
        assert answer_through(dead(victim), asker, "Go on.", **seeded) == undisturbed
        assert {part["node"] for part in asker.deployment()["slices"]} == {"home", asker.name}
        assert wait_for(lambda: asker.states()[victim.name] == "dead")
        assert all(victim.name in line for machine in cluster.values() for line in machine.verdicts("dead"))


@pytest.fixture(scope="module")
def oracle():
    return Oracle(download(SMOL))


@pytest.fixture(scope="module")
def story(oracle):
    return oracle.reply([{"role": "user", "content": STORY}], GREEDY["max_tokens"])


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The coordinator runs no slice, so any slice's node can be lost. The tests leave each other enough nodes."""
    with on_loopback(tmp_path_factory.mktemp("cluster"), ["hub", "a", "b", "c"], founder=NO_ROOM) as machines:
        store(machines["hub"], download(SMOL), "smol")
        machines["hub"].run("deploy", "smol", "--slices", 3, "--context", 512)
        yield machines


def test_concurrent_streams_from_three_nodes_are_the_greedy_text_of_transformers(cluster, oracle):
    assert len(set(cluster["hub"].pids())) == 3
    assert_same_answers(all_at_once(cluster["hub"], 32), oracle, 32)


def test_an_answer_outlives_a_frozen_node_whose_worker_is_ended_when_it_thaws(cluster, story):
    hub = cluster["hub"]
    before, last = pids_by_place(hub), hub.deployment()["slices"][-1]
    assert answer_through(cluster[last["node"]].frozen(), hub, STORY, **GREEDY) == story
    after = pids_by_place(hub)
    assert {place: pid for place, pid in before.items() if place[0] != last["node"]}.items() < after.items()

    assert "".join(hub.stream("smol", STORY, **GREEDY)) == story
    wait_for(lambda: hub.states()[last["node"]] == "alive" and not psutil.pid_exists(last["pid"]))
    assert pids_by_place(hub) == after


def test_an_answer_outlives_the_node_of_its_entry(cluster, story):
    hub = cluster["hub"]
    before, entry = pids_by_place(hub), cluster[hub.deployment()["slices"][0]["node"]]
    assert answer_through(dead(entry), hub, STORY, **GREEDY) == story
    assert {place: pid for place, pid in before.items() if place[0] != entry.name}.items() < pids_by_place(hub).items()
