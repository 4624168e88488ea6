"""Measures what workers really hold, beside what the plan said."""

import random
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil

from baton_agent.node.folder import StateFolder
from tests.harness import Node
from tests.storing import store


def resident_bytes(pid, field="VmHWM"):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def _peak_with_children(pid):
    return sum(resident_bytes(each.pid) for each in (psutil.Process(pid), *psutil.Process(pid).children()))


def peaks_with_the_cache_full(model, *, slices, context, parallel):
    """(peak, estimate) for each slice, on a budget just above the estimate and with no kernel compiled yet."""
    shape = ("--slices", slices, "--context", context, "--parallel", parallel)
    with tempfile.TemporaryDirectory(prefix="baton-") as state:
        node = Node(state)
        StateFolder(node.state).kernels.unlink()
        store(node, model, "measured")
        budget = sum(part["estimated_bytes"] for part in node.json("plan", "measured", *shape)["slices"]) + 2**20
        with node.running("measured", *shape, "--memory", f"{budget}B"), ThreadPoolExecutor(parallel) as clients:
            # Answers this long are still running when the last prompt is in, so every slot fills at once.
            answer = 4 + parallel * context // 32

            def complete(**body):
                headers, body = {"Authorization": f"Bearer {node.key}"}, {"model": "measured", **body}
                reply = httpx.post(f"{node.url}/v1/completions", json=body, headers=headers, timeout=None)
                return reply.raise_for_status().json()

            def fill(seed):
                prompt = random.Random(seed).choices(range(100, 260), k=context - min(answer, context // 2))
                return complete(prompt=prompt, max_tokens=context, ignore_eos=True, logprobs=20)["usage"]

            # A grammar starts the first slice's child, and has the last slice index the vocabulary.
            complete(prompt=[100], max_tokens=1, response_format={"type": "json_object"})
            assert [usage["total_tokens"] for usage in clients.map(fill, range(parallel))] == [context] * parallel
            return [(_peak_with_children(part["pid"]), part["estimated_bytes"]) for part in node.deployment()["slices"]]
