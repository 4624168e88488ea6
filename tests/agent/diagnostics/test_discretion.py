"""A worker's own service, given a fault that quotes the request."""

import contextlib
import os
import sys

import grpc
import pytest

from baton_agent.node.worker import Worker, failure_in_words
from baton_contract.worker_pb2 import GenerateRequest
from tests.agent.coordinator.conftest import anyio_backend  # noqa: F401

PROGRAM = """
from baton_worker import service

async def generate(self, request, context):
    await self._computer.run(int, request.text) if request.text.endswith("computing") else int(request.text)

service.Worker.Generate = generate
service.serve()
"""


@pytest.mark.anyio
async def test_neither_an_error_nor_a_crash_puts_the_prompt_in_a_workers_output_or_its_reason(tmp_path):
    command, log, reasons = [sys.executable, "-u", "-c", PROGRAM], tmp_path / "log", []
    async with Worker.running("It", command, tmp_path, os.environ, log) as worker:
        with contextlib.suppress(grpc.aio.AioRpcError):  # a request can only follow a link
            await worker.stub.Link(wait_for_ready=True).read()
        for text in ("CANARY", "CANARY computing"):
            with pytest.raises(grpc.aio.AioRpcError) as caught:
                await worker.stub.Generate(GenerateRequest(text=text)).read()
            reasons.append(failure_in_words(caught.value))
        end = await worker.ended
    assert "ValueError" in reasons[0] and end.last_lines[-1].startswith("ValueError") and end.returncode == 1
    assert "CANARY" not in f"{reasons} {end} {log.read_text()}"
