"""Several real adapters on one pipeline of two nodes. No answer is ever another's, whatever the caches hold."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from baton_agent.models.importing import store_trained
from baton_agent.models.store import Store
from tests.network.agents import on_loopback
from tests.parity.proof import Oracle, random_tokens
from tests.parity.tiny import save_model
from tests.parity.tiny_adapters import PeftOracle

PROMPT, TOKENS = random_tokens(50, seed=1), 6


def cold_logprobs(oracle):
    tokens, logprobs = PROMPT, []
    for _ in range(TOKENS):
        scores = torch.tensor(oracle.logits(tokens)[-1]).log_softmax(0)
        tokens, logprobs = (*tokens, int(scores.argmax())), [*logprobs, float(scores.max())]
    return pytest.approx(logprobs, abs=1e-3)


def cached_tokens(machine, name, oracle):
    """Of an answer, which must be the oracle's."""
    options = {"temperature": 0, "max_tokens": TOKENS, "logprobs": 1, "extra_body": {"ignore_eos": True}}
    reply = machine.client().completions.create(model=name, prompt=list(PROMPT), **options)
    assert (reply.model, reply.choices[0].logprobs.token_logprobs) == (name, cold_logprobs(oracle))
    return reply.usage.prompt_tokens_details.cached_tokens


def test_each_adapter_and_the_base_give_their_own_cold_answers(tmp_path):
    plain = Oracle(save_model("llama", tmp_path / "tiny"))
    first, second, retrained = (PeftOracle(plain, tmp_path / str(seed), seed) for seed in range(3))
    with on_loopback(tmp_path, ["home", "away"]) as machines:
        home, away = machines["home"], machines["away"]
        home.run("import", tmp_path / "tiny")
        store = Store(home.state / "models")
        home.run("import", first.folder, "--name", "A")
        base = store.get("A").base
        store_trained(store, second.folder, "B", base=base)

        assert "not running, and so is deployed with it" in away.run("deploy", "A", "--slices", 2).stderr
        pids = home.pids("tiny")
        assert away.run("deploy", "B").stdout == "B is ready.\n"
        assert sorted(model.id for model in away.client().models.list()) == ["A", "B", "tiny"]
        assert "It is an adapter of tiny" in away.run("status").stdout
        assert "is an adapter, for which there is no oracle" in home.refusal("verify", "A")

        oracles = {"A": first, "B": second, "tiny": plain}
        assert [cached_tokens(away, *each) for each in oracles.items()] == [0, 0, 0]
        with ThreadPoolExecutor() as threads:
            assert all(threads.map(lambda name: cached_tokens(home, name, oracles[name]), oracles))

        store_trained(store, retrained.folder, "A", base=base, replace=True)
        assert cached_tokens(away, "A", first)
        home.run("deploy", "A")
        assert cached_tokens(away, "A", retrained) == 0
        assert home.pids("tiny") == pids

        os.kill(pids[1], signal.SIGKILL)
        assert [cached_tokens(away, *each) for each in (oracles | {"A": retrained}).items()] == [0, 0, 0]

        assert "Run `baton undeploy A` and `baton undeploy B` first" in away.refusal("undeploy", "tiny")
        assert "Its base, tiny, is still deployed" in away.run("undeploy", "B").stderr
        away.run("remove", "B")
        assert cached_tokens(away, "A", retrained)
