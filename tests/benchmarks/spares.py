"""What a spare copy costs the answers of the node that sends it."""

import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from tests.benchmarks.report import Figure
from tests.models import download
from tests.network.agents import NO_ROOM, Machine, joined

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
FLOOR = 0.9
TOKENS = 100


def measure(options, _):
    """The second member joins while answers run. It shares the cores, so its half of the work counts too."""
    with tempfile.TemporaryDirectory() as folder:
        a, b = (Machine(folder, name) for name in "ab")
        with joined([a]), a.client() as client, ThreadPoolExecutor(1) as pool:
            a.run("import", download(options.model(MODEL)), "--name", "model")
            a.run("deploy", "model", "--context", 512, "--no-speculation")

            def rate():
                began_s = time.perf_counter()
                reply = client.completions.create(
                    model="model", prompt="Once upon", max_tokens=options.count(TOKENS), extra_body={"ignore_eos": True}
                )
                return reply.usage.completion_tokens / (time.perf_counter() - began_s)

            def keep_busy():
                while not b.url and not (b.process and b.process.poll()):
                    rate()

            invite, alone = a.run("invite").stdout.strip(), [rate() for _ in options.each_round(4)]
            busy = pool.submit(keep_busy)
            with b.running("--name", "b", "--join", invite, *NO_ROOM):
                busy.result()
                beside = [rate() for _ in options.each_round(4)]
                assert {each["cause"] for each in a.deployment()["copies"]["short"]} == {"copying"}
    without, during = map(statistics.median, (alone, beside))
    name = "360M: an answer while its node sends a spare copy, against one without"
    yield Figure(
        name, f"{during:.3g} / {without:.3g} tokens/s", during / without, FLOOR, raw={"rates": [alone, beside]}
    )
