"""What the guard adds to a request, with as many keys as a cluster may have."""

import asyncio
import statistics
import tempfile
import time
from pathlib import Path

from baton_agent.api.guard import RequireKey
from baton_agent.keys.keyring import Knowledge
from baton_agent.keys.ledger import Key, Ledger, digest_of
from baton_agent.keys.limits import MAX_KEYS
from tests.agent.coordinator.rig import Rig
from tests.benchmarks.report import Figure

REQUESTS, LIMIT_US = 5000, 50


async def _times_us(folder, secret, count):
    statuses = set()

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})

    async def send(message):
        statuses.add(message.get("status"))

    await (rig := Rig(folder, models=())).boot()
    try:
        keys = {
            digest_of(b"baton-%d" % n): Key(id=str(n), name=f"k{n}", created_ns=n, max_in_flight=1)
            for n in range(MAX_KEYS)
        }
        rig.agent.keys.keyring.learn(Knowledge(ledger=Ledger(keys=keys)))
        guard, times_us = RequireKey(app, rig.agent.keys), []
        for _ in range(count):
            headers = [(b"authorization", b"Bearer " + secret)]
            scope = {"type": "http", "method": "GET", "path": "/v1/models", "headers": headers}
            began_s = time.perf_counter()
            await guard(scope, None, send)
            times_us.append(1e6 * (time.perf_counter() - began_s))
    finally:
        await rig.stop()
    return times_us, statuses - {None}


def measure(options, _):
    for what, secret, status in (("admitting a key", b"baton-500", 200), ("refusing a wrong key", b"baton-x", 401)):
        with tempfile.TemporaryDirectory() as folder:
            times_us, statuses = asyncio.run(_times_us(Path(folder) / "node", secret, options.count(REQUESTS)))
        assert statuses == {status}
        yield Figure.at_most(f"{what}, among {MAX_KEYS:,}", statistics.median(times_us), LIMIT_US, "µs")
