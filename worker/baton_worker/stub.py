"""A worker with no model, for `baton doctor`. To each frame it adds the SHA-256 of what it got, and passes that on.

It has neither Load nor Generate, and imports no engine, so it cannot be a deployment's slice or answer a client.
"""

import asyncio
import hashlib
from collections.abc import AsyncIterator
from typing import Any

import grpc

from baton_contract import CHANNEL_OPTIONS, SOCKET_NAME
from baton_contract import worker_pb2 as pb

type Context = grpc.aio.ServicerContext[Any, Any]


async def _hello(request: pb.HelloRequest, context: Context) -> pb.HelloReply:
    return pb.HelloReply(contract_version=pb.CONTRACT_VERSION)


async def _link(frames: AsyncIterator[pb.Frame], context: Context) -> None:
    opening = await anext(frames)
    await context.write(pb.Frame(epoch=opening.epoch))
    async for frame in frames:
        await context.write(pb.Frame(epoch=frame.epoch, payload=stamped(frame.payload)))


def stamped(payload: bytes) -> bytes:
    return payload + hashlib.sha256(payload).digest()


def serve() -> None:
    calls: dict[str, Any] = {
        "Hello": grpc.unary_unary_rpc_method_handler(
            _hello, pb.HelloRequest.FromString, pb.HelloReply.SerializeToString
        ),
        "Link": grpc.stream_stream_rpc_method_handler(_link, pb.Frame.FromString, pb.Frame.SerializeToString),
    }
    service = grpc.method_handlers_generic_handler(pb.DESCRIPTOR.services_by_name["Worker"].full_name, calls)

    async def listen() -> None:
        server = grpc.aio.server(handlers=[service], options=CHANNEL_OPTIONS)
        server.add_insecure_port(f"unix:{SOCKET_NAME}")
        await server.start()
        await server.wait_for_termination()

    asyncio.run(listen())
