"""An epoch's requests, against a real gRPC server."""

import asyncio
import os
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest

from baton_agent.node.pipeline import Epoch
from baton_agent.waiting import cancel_all
from baton_contract import worker_pb2 as pb
from baton_contract import worker_pb2_grpc
from tests.memory import resident_bytes

pytestmark = pytest.mark.anyio

MB = 10**6


class Prompted(worker_pb2_grpc.WorkerServicer):
    """Sends a token of 2 MB when it is told to. It has threads of its own, and so goes on while the loop is held."""

    def __init__(self):
        self.may_send, self.has_sent = threading.Semaphore(0), threading.Semaphore(0)

    def Generate(self, request, context):
        yield pb.GenerateEvent(accepted=pb.Accepted())
        assert self.may_send.acquire(timeout=60)
        yield pb.GenerateEvent(delta=pb.Delta(text="x" * (2 * MB)))
        self.has_sent.release()


async def leave_as_a_token_arrives(epoch, worker):
    events = epoch.generate(pb.GenerateRequest())
    await anext(events)
    reading = asyncio.ensure_future(anext(events))
    await asyncio.sleep(0.002)
    worker.may_send.release()
    assert worker.has_sent.acquire(timeout=60)
    time.sleep(0.005)  # noqa: ASYNC251
    await cancel_all([reading])
    assert reading.cancelled()
    assert epoch.requests == 0


async def test_clients_that_leave_in_mid_answer_leave_no_memory_behind():
    address, worker, server = f"unix-abstract:{uuid.uuid4()}", Prompted(), grpc.server(ThreadPoolExecutor(1))
    worker_pb2_grpc.add_WorkerServicer_to_server(worker, server)
    server.add_insecure_port(address)
    server.start()
    try:
        async with grpc.aio.insecure_channel(address) as channel:
            epoch, sizes = Epoch(1, SimpleNamespace(stub=worker_pb2_grpc.WorkerStub(channel))), []
            for _ in range(120):
                await leave_as_a_token_arrives(epoch, worker)
                sizes.append(resident_bytes(os.getpid(), "VmRSS"))
    finally:
        server.stop(None).wait()
    # The last 100 tokens were 200 MB.
    assert sizes[-1] - sizes[19] < 80 * MB
