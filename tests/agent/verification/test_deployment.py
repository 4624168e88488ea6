"""`baton verify NAME` on real nodes, with a tiny GGUF. tests/acceptance has a trained model in both formats."""

import json
import math
import os

import gguf
import pytest

from baton_agent.cli import client
from baton_agent.errors import BatonError
from baton_agent.models.files import quietly
from baton_agent.node import resources
from baton_agent.node.folder import StateFolder
from baton_agent.verification import verdict
from baton_agent.verification.deployment import check_deployment
from baton_agent.verification.trial import Case, Reply
from baton_contract.comparison import Arithmetic, Scores
from tests.network.agents import Machine, on_loopback
from tests.parity.fast_models import write_model


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verify")
    with on_loopback(folder, ["home", "away"]) as machines:
        machines["home"].run("import", write_model(folder / "tiny.gguf"))
        deploy(machines["home"], slices=2)
        yield machines


@pytest.fixture
def lone(tmp_path):
    """Any other node would be sent only the right bytes, and might be given the slice."""
    with (machine := Machine(tmp_path, "lone")).running():
        machine.run("import", write_model(tmp_path / "tiny.gguf"))
        yield machine


def deploy(machine, **wishes):
    with client.connect(StateFolder(machine.state)) as node:
        node.post("/control/undeploy", json={"name": "tiny"})
        assert '"ready"' in node.post("/control/deploy", json={"name": "tiny", "wishes": wishes}).text


def check(machine, name="tiny"):
    state = StateFolder(machine.state)
    with client.connect(state) as node:
        return check_deployment(state, node, name, 100, quietly)


def rewrite(path, content):
    """As a failing disk would change it: the file keeps its time."""
    before = path.stat()
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def with_layers_swapped(path, one, other):
    content, tensors = bytearray(path.read_bytes()), {each.name: each for each in gguf.GGUFReader(path).tensors}
    for source, target in ((one, other), (other, one)):
        for name in (name for name in tensors if name.startswith(f"blk.{source}.")):
            place = tensors[name.replace(f"blk.{source}.", f"blk.{target}.")]
            content[place.data_offset : place.data_offset + place.n_bytes] = tensors[name].data.tobytes()
    return content


def test_a_right_deployment_passes_with_a_long_prompt_a_batch_and_a_cached_prefix(cluster):
    report = cluster["home"].json("verify", "TINY")
    long, several, prefix, _ = report["cases"]
    assert (report["passed"], len(report["slices"])) == (True, 2)
    assert (long["prompt_tokens"], several["compared_tokens"]) == (1100, 72)
    assert prefix["cached_tokens"] >= 64


def test_another_cache_restarts_the_workers_and_is_compared_with_an_oracle_that_has_it(cluster):
    home = cluster["home"]
    [before] = home.json("status")["deployments"]
    assert "a q8_0 cache of" in home.run("deploy", "tiny", "--slices", 2, "--cache", "Q8_0").stderr
    [after] = home.json("status")["deployments"]
    assert (before["cache_type"], after["cache_type"]) == ("f16", "q8_0")
    assert not {part["pid"] for part in before["slices"]} & {part["pid"] for part in after["slices"]}
    report = check(home)
    assert report["passed"] and report["oracle"].endswith("with a q8_0 cache")


def test_what_cannot_be_checked_is_refused_with_the_cause(cluster, monkeypatch):
    with pytest.raises(BatonError, match=r"other is not deployed.* These are: tiny"):
        check(cluster["home"], "other")
    with pytest.raises(BatonError, match="Run `baton verify tiny` on home"):
        check(cluster["away"])
    monkeypatch.setattr(resources, "free_memory_bytes", lambda root: 100_000_000)
    with pytest.raises(BatonError, match="this host can spare 90 MB"):
        check(cluster["home"])


def test_a_model_whose_own_rounding_would_excuse_anything_is_not_passed(cluster, monkeypatch):
    monkeypatch.setattr(verdict, "tolerance", lambda scores: verdict.Errors(median=1.5, largest=9.0))
    with pytest.raises(BatonError, match="would pass a broken model too"):
        check(cluster["home"])


def test_swapped_layers_are_found_in_the_store_and_then_in_the_worker_that_loaded_them(lone):
    [stored] = StateFolder(lone.state).models.glob("tiny/files/*.gguf")
    intact = stored.read_bytes()
    rewrite(stored, with_layers_swapped(stored, 2, 3))
    deploy(lone, slices=1)
    with pytest.raises(BatonError, match=r"tiny\.gguf has changed since it was stored"):
        check(lone)

    rewrite(stored, intact)
    result = lone.run("verify", "tiny", "--prompt-tokens", 100, check=False)
    assert (result.returncode, result.stdout.count("FAILED")) == (1, 4)
    assert "agrees" not in result.stdout
    assert "tiny does not agree with unsliced llama.cpp" in result.stderr


def errors(served, right, *, is_greedy=False):
    reply = Reply([1], [2] * len(served), served, is_greedy, 0, 0)
    scores = Scores("", Arithmetic.FLOAT32, False, None, json.loads(json.dumps([right])))
    [measured] = verdict.measure([Case("", [reply])], scores)
    return measured, verdict.is_within(measured, verdict.tolerance(scores))


def test_one_wrong_token_among_right_ones_fails_and_so_does_one_that_is_no_number():
    right = [[-1.0, -1.0, -2.0]] * 9
    assert errors(right, right) == (verdict.Errors(0, 0), True)
    assert errors([*right[1:], [-1.0, -1.0, -3.5]], right) == (verdict.Errors(0, 0.5), False)
    assert errors(right, [*right[1:], [-1.0, -1.0, math.nan]]) == (verdict.Errors(0, math.inf), False)


def test_a_greedy_answer_fails_if_its_token_was_not_the_likeliest():
    second_best = [[-2.0, -1.0, -2.0]]
    assert [errors(second_best, second_best, is_greedy=greedy)[1] for greedy in (False, True)] == [True, False]


def test_a_quantised_model_is_allowed_a_multiple_of_its_own_rounding():
    def allowed(rounding):
        scores = Scores(
            "", Arithmetic.QUANTISED, False, None, [[[0.0]] * 3], [[[rounding], [rounding], [2 * rounding]]]
        )
        return verdict.tolerance(scores)

    assert allowed(0.25) == verdict.Errors(median=0.75, largest=2.0)
    assert allowed(0.001) == allowed(math.nan) == verdict.Errors(median=0.12, largest=1.0)
