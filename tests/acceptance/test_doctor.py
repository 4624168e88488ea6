"""`make acceptance`: `baton doctor`, `baton shell` and `/metrics`, from the installed package."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx

from tests.agent.diagnostics.test_metrics import Scrape
from tests.harness import Node, serving, wait_for
from tests.models import SMOL, download
from tests.network import agents
from tests.network.harness import WAN


def scrape(node):
    return Scrape(
        httpx.get(f"{node.url}/metrics", headers={"Authorization": f"Bearer {node.key}"}, trust_env=False).text
    )


def test_the_doctor_passes_a_slow_relayed_cluster_and_names_a_frozen_node(baton, tmp_path, monkeypatch):
    monkeypatch.setattr(agents, "BATON", baton)
    with agents.behind_nat(tmp_path, ["home", "far"]) as machines:
        checks = machines["home"].json("doctor")["checks"]
        with machines["far"].frozen():
            words = machines["home"].refusal("doctor")
    print(*checks, words, sep="\n")
    links = [check["figures"] for check in checks if check["check"] == "link"]
    assert [link["path"] for link in links] == ["relayed", "relayed"]
    assert all(link["round_trip_s"] > 2 * (WAN.delay_ms - WAN.jitter_ms) / 1000 for link in links)
    assert all(abs(link["clock_ahead_s"]) <= link["round_trip_s"] / 2 for link in links)
    assert [check["level"] for check in checks if check["check"] in ("relay", "pipeline")] == ["ok", "ok"]
    assert words.startswith("Error: One fault. far ")


def test_a_real_models_figures_are_its_usage_and_its_stages_can_be_followed_and_reached(baton, tmp_path):
    (ssh := tmp_path / "ssh").write_text("#!/bin/sh\nenv\n")
    ssh.chmod(0o755)
    with serving(download(SMOL), "--slices", 2, "--context", 256, "--parallel", 1, baton=baton) as node:
        name, messages = node.deployment()["name"], [{"role": "user", "content": "Name three colours."}]
        ask = node.client().chat.completions.create
        usages = [ask(model=name, messages=messages, max_tokens=8).usage for _ in range(2)]
        seen = scrape(node)
        os.kill(last := node.pids()[1], signal.SIGSTOP)  # so that no answer can end
        with ThreadPoolExecutor() as clients:
            try:
                answers = [clients.submit(ask, model=name, messages=messages, max_tokens=2) for _ in range(3)]
                wait_for(lambda: [scrape(node)(f"requests_{state}") for state in ("running", "waiting")] == [[1], [2]])
            finally:
                os.kill(last, signal.SIGCONT)
        assert all(answer.result().choices for answer in answers)
        with node.start("shell", name, 1, "--logs") as following:
            line = following.stdout.readline()
            following.terminate()
        first, end = node.deployment()["slices"][1]["layers"]
        environment = {"PATH": f"{tmp_path}:{os.defpath}", "LD_LIBRARY_PATH": "/operators"}
        variables = Node(node.state, baton=baton, environment=environment).run("shell", name, 0).stdout.splitlines()
    assert seen("prompt_tokens_total") == [sum(usage.prompt_tokens for usage in usages)]
    assert seen("generated_tokens_total") == [sum(usage.completion_tokens for usage in usages)]
    assert (
        seen("cached_prompt_tokens_total")
        == [sum(usage.prompt_tokens_details.cached_tokens for usage in usages)]
        != [0]
    )
    assert seen("time_to_first_token_seconds_count") == [2]
    assert [total_s > 0 for total_s in seen("slice_step_seconds_sum")] == [True, True]
    assert f"{first}-{end - 1}" in line
    assert [each for each in variables if each.startswith(("LD_", "_PYI"))] == ["LD_LIBRARY_PATH=/operators"]
