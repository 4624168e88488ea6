"""A worker that speaks the contract, starts in a moment, and misbehaves on request.

Its first argument is a JSON file, read at each start, that maps a moment to an act: "start", "hello", "load", "link",
"adapt" or "step", or one of them for a single slice, as in "load 2". A frame gathers the first layer of each slice it
passes, and what that slice's copy of the request's adapter says. A training step goes to the last slice and back.
"""

import asyncio
import ctypes
import json
import os
import resource
import signal
import sys
import time
from pathlib import Path

import grpc

from baton_contract import SOCKET_NAME, worker_pb2_grpc
from baton_contract import worker_pb2 as pb

SCRIPT = json.loads(Path(sys.argv[1]).read_text())
LONG_S = 2.5


class Worker(worker_pb2_grpc.WorkerServicer):
    def __init__(self):
        self.pulse = pb.PulseReply()
        self.layer = None
        self.returned = asyncio.Queue()
        self.turn = asyncio.Lock()
        self.adapters = {}
        self.trained = 0

    async def act(self, moment, context):
        await self.do(SCRIPT.get(f"{moment} {self.layer}", SCRIPT.get(moment)), context)

    async def do(self, act, context):
        self.pulse.busy = True
        deadline = time.monotonic() + LONG_S
        match act:
            case "refuse":
                await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "The tensor lm_head.weight is missing.")
            case "error":
                await context.abort(grpc.StatusCode.INTERNAL, "something odd")
            case "crash":
                print("RuntimeError: \x1b[2J[bold]it broke", file=sys.stderr)
                os._exit(1)
            case "illegal instruction":
                signal.raise_signal(signal.SIGILL)
            case "eat memory":
                hoard = [b"x" * 2**24 for _ in range(64)]
                sys.exit(f"{len(hoard)} blocks fitted")
            case "compute in silence":  # as a library does that holds the interpreter's lock
                while time.monotonic() < deadline:
                    pass
            case "advance slowly":  # as a card does, with the processor idle
                while time.monotonic() < deadline:
                    await asyncio.sleep(0.1)
                    self.pulse.progress += 1
                    self.pulse.loaded_fraction = 0.5
            case "keep a sequence":  # as a cache does when its ring breaks in mid-answer
                self.pulse.sequences += 1
            case "deadlock":
                await asyncio.Event().wait()
            case "spin":
                while True:
                    pass
        self.pulse.busy = False

    async def Hello(self, request, context):
        return pb.HelloReply(contract_version=SCRIPT.get("hello", pb.CONTRACT_VERSION))

    async def Pulse(self, request, context):
        return self.pulse

    async def Load(self, request, context):
        self.layer, self.whole = request.first_layer, request.end_layer - request.first_layer == request.layer_count
        self.folder = request.path
        self.trains, self.is_last = request.HasField("training"), request.end_layer == request.layer_count
        print(f"loading with context {request.context_tokens}")
        await self.act("load", context)
        await self.act(f"load context {request.context_tokens}", context)
        return pb.LoadReply(compute="script")

    async def Adapt(self, request, context):
        texts = {key: await asyncio.to_thread(Path(path, "weights").read_text) for key, path in request.paths.items()}
        for key in texts.keys() - self.adapters.keys():
            await self.act(f"adapt {texts[key]}", context)
        self.adapters = {key: self.adapters.get(key, text) for key, text in texts.items()}
        return pb.AdaptReply()

    def mark(self, adapter):
        return f"{self.layer}{self.adapters.get(adapter, '?') if adapter else ''}"

    async def Link(self, frames, context):
        self.epoch, self.link = (await anext(frames)).epoch, context
        await self.act("link", context)
        self.returned = asyncio.Queue()
        await context.write(pb.Frame(epoch=self.epoch))
        async for frame in frames:
            if self.layer == 0:
                self.returned.put_nowait(frame.payload)
                continue
            # A prompt such as "2:crash" gives one slice an act.
            prompt, adapter, _ = frame.payload.decode().split("|")
            layer, _, act = prompt.partition(":")
            await (self.do(act, context) if layer == str(self.layer) else self.act("step", context))
            if act == "hang up":
                return
            await context.write(pb.Frame(epoch=self.epoch - 1, payload=b"|stale"))
            payload, backward = frame.payload + f" {self.mark(adapter)}".encode(), frame.backward
            backward |= self.trains and self.is_last
            await context.write(pb.Frame(epoch=self.epoch, payload=payload, backward=backward))

    async def circulate(self, prompt, adapter=""):
        payload = f"{prompt}|{adapter}|{self.mark(adapter)}".encode()
        async with self.turn:
            if not self.whole:
                await self.link.write(pb.Frame(epoch=self.epoch, payload=payload))
                payload = await self.returned.get()
        self.pulse.steps += 1
        return payload.decode().rpartition("|")[2]

    async def train(self, train, context):
        """The first example's mask is the prompt. The loss spells the frame's way, and the count is of the steps."""
        way = await self.circulate(train.examples[0].counted.decode() if train.examples else "")
        self.trained += not train.evaluate
        trained = pb.Trained(loss=int(way.replace(" ", "")), counted_tokens=self.trained)
        await context.write(pb.GenerateEvent(response=pb.Response(trained=trained)))

    async def Generate(self, request, context):
        self.pulse.sequences += 1
        try:
            if request.text.startswith("tokenizer:"):
                await self.do(request.text.removeprefix("tokenizer:"), context)
            await context.write(pb.GenerateEvent(accepted=pb.Accepted(prompt=[1])))
            if self.trains:
                assert request.question.HasField("train")
                return await self.train(request.question.train, context)
            # "once 2:crash" is an ordinary prompt when it is replayed, and "count 5" is answered slowly, in 5 tokens.
            is_spent = request.text.startswith("once ") and request.HasField("replay")
            prompt = "" if is_spent else request.text.removeprefix("once ")
            counts = prompt.startswith("count ")
            await self.do(prompt.removeprefix("0:"), context)
            for token in range(len(request.replay.answer), int(prompt.removeprefix("count ")) if counts else 1):
                await asyncio.sleep(0.05 * counts)
                ring = self.folder if prompt == "folder" else await self.circulate(prompt, request.adapter)
                await context.write(pb.GenerateEvent(delta=pb.Delta(token=token, text=f"{token}," if counts else ring)))
            if request.text == "for ever":
                await asyncio.Event().wait()
            await context.write(pb.GenerateEvent(finished=pb.Finished(reason=pb.Finished.REASON_STOP)))
        finally:
            self.pulse.sequences -= 1


async def main():
    set_parent_death_signal = 1
    ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    worker = Worker()
    await worker.act("start", None)
    server = grpc.aio.server()
    worker_pb2_grpc.add_WorkerServicer_to_server(worker, server)
    server.add_insecure_port(f"unix:{SOCKET_NAME}")
    await server.start()
    await server.wait_for_termination()


asyncio.run(main())
