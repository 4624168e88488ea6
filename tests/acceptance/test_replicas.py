"""`make acceptance`: two replicas of a real model, through the commands and the official SDK."""

import itertools
from concurrent.futures import ThreadPoolExecutor

from tests.harness import wait_for
from tests.models import SMOL, download
from tests.network import agents
from tests.network.agents import NO_ROOM, on_loopback

RULES = "Answer as a librarian would, briefly and kindly. " * 15
OPTIONS = ("--context", 512, "--parallel", 4, "--no-speculation")


def cached_tokens(machine, *texts):
    roles = itertools.chain(["system"], itertools.cycle(["user", "assistant"]))
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    with machine.client() as client:
        reply = client.chat.completions.create(model="smol", messages=messages, max_tokens=2)
    return reply.usage.prompt_tokens_details.cached_tokens


def story(machine):
    return machine.stream("smol", "Write a long story about a cat.", temperature=0, max_tokens=48)


def test_replicas_share_the_work_keep_their_prefixes_and_finish_each_others_answers(tmp_path, monkeypatch, baton):
    monkeypatch.setattr(agents, "BATON", baton)
    with on_loopback(tmp_path, "abc", founder=NO_ROOM) as cluster:
        a = cluster["a"]
        a.run("import", download(SMOL), "--name", "smol")
        assert "No two replicas share a node." in a.run("plan", "smol", "--replicas", 2, *OPTIONS).stdout
        a.run("deploy", "smol", "--replicas", 2, *OPTIONS)
        assert "smol is ready, on all 2 replicas." in a.run("status").stdout

        assert cached_tokens(a, RULES, "Hello") == 0
        for machine in cluster.values():
            assert cached_tokens(machine, RULES, "Hello", "Good day.", f"Who is {machine.name}?") > 100
        report = a.json("verify", "smol", "--prompt-tokens", 40)
        assert {case["replica"] for case in report["cases"]} == {1, 2}

        expected, streams = "".join(story(a)), [story(a) for _ in range(2)]
        beginnings = [next(stream) for stream in streams]
        assert [part["sequences"] for part in a.deployment()["slices"]] == [1, 1]
        cluster["b"].kill()
        with ThreadPoolExecutor() as threads:
            ends = list(threads.map("".join, streams))
        assert [beginning + end for beginning, end in zip(beginnings, ends, strict=True)] == [expected] * 2
        assert a.deployment()["state"] == "ready"
        wait_for(lambda: [part["node"] for part in a.deployment()["slices"]] == ["c", "c"])
        wait_for(lambda: a.deployment()["ready_replicas"] == 2)
