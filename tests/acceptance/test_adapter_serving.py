"""Several real adapters on one pipeline of two nodes. No answer is ever another's, whatever the caches hold."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.network import agents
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


def test_each_adapter_and_the_base_give_their_own_cold_answers(baton, tmp_path, monkeypatch):
    monkeypatch.setattr(agents, "BATON", baton)
    plain = Oracle(save_model("llama", tmp_path / "tiny"))
    first, second, retrained = (PeftOracle(plain, tmp_path / str(seed), seed) for seed in range(3))
    with agents.on_loopback(tmp_path, ["home", "away"]) as machines:
        home, away = machines["home"], machines["away"]
        home.run("import", tmp_path / "tiny")
        home.run("import", first.folder, "--name", "A")
        home.run("import", second.folder, "--name", "B")

        assert "not running, and so is deployed with it" in away.run("deploy", "A", "--slices", 2).stderr
        pids = home.pids("tiny")
        assert away.run("deploy", "B").stdout == "B is ready.\n"
        assert sorted(model.id for model in away.client().models.list()) == ["A", "B", "tiny"]
        assert "It is an adapter of tiny" in away.run("status").stdout

        oracles = {"A": first, "B": second, "tiny": plain}
        assert [cached_tokens(away, *each) for each in oracles.items()] == [0, 0, 0]
        with ThreadPoolExecutor() as threads:
            assert all(threads.map(lambda name: cached_tokens(home, name, oracles[name]), oracles))

        assert "A agrees with transformers" in home.run("verify", "a", "--prompt-tokens", 60).stdout
        assert "Run `baton verify A` on home" in away.refusal("verify", "A")

        home.run("undeploy", "A")
        home.run("remove", "A")
        home.run("import", retrained.folder, "--name", "A")
        home.run("deploy", "A")
        assert cached_tokens(away, "A", retrained) == 0
        assert home.pids("tiny") == pids

        os.kill(pids[1], signal.SIGKILL)
        assert [cached_tokens(away, *each) for each in (oracles | {"A": retrained}).items()] == [0, 0, 0]

        assert "Run `baton undeploy A` and `baton undeploy B` first" in away.refusal("undeploy", "tiny")
        assert "Its base, tiny, is still deployed" in away.run("undeploy", "B").stderr
        away.run("remove", "B")
        assert cached_tokens(away, "A", retrained)
