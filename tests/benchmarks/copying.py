"""How fast a model is copied between two processes on loopback, from its first piece until it is safely on disk."""

import asyncio
import tempfile
import time
from pathlib import Path

from tests.agent.mesh.cluster import Cluster
from tests.agent.models.fakes import LAYERS, MB, store_model
from tests.agent.models.shelves import another_process, shelves
from tests.benchmarks.report import Figure

TARGET_MB_PER_S = 80


def measure(size_bytes=1200 * MB):
    with tempfile.TemporaryDirectory() as root:
        rate = asyncio.run(_bytes_per_second(Cluster(Path(root)), size_bytes)) / MB
    yield Figure(f"Copying on loopback, to {TARGET_MB_PER_S} MB/s", f"{rate:.0f} MB/s", rate / TARGET_MB_PER_S, floor=1)


async def _bytes_per_second(cluster, size_bytes):
    try:
        (source,) = await shelves(cluster, ["source"])
        model = store_model(source.state, "model", size_bytes // LAYERS)
        process = await another_process(cluster.root / "other", await source.mesh.invite(), model.digest, LAYERS)
        times_s = {line: time.monotonic() async for line in process.stdout}
        assert await process.wait() == 0
        return model.size_bytes / (times_s[b"done\n"] - min(times_s.values()))
    finally:
        await cluster.close()
