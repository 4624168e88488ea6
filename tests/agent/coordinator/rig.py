"""A real agent in this process, whose workers are real processes that follow a script."""

import asyncio
import contextlib
import json
import os
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from baton_agent.api.serving import Unavailable
from baton_agent.coordinator import orders
from baton_agent.coordinator.orders import Invitation, Order
from baton_agent.coordinator.plan import Wishes
from baton_agent.diagnostics.recorder import Recorder
from baton_agent.errors import BatonError
from baton_agent.mesh.addresses import Address
from baton_agent.mesh.roster import Role
from baton_agent.mesh.settings import Settings
from baton_agent.node import status
from baton_agent.node.agent import Agent
from baton_agent.node.folder import StateFolder
from baton_agent.node.hangs import HangLimits
from baton_agent.node.supervisor import Policy
from baton_contract.worker_pb2 import GenerateRequest
from tests.agent.models.fakes import store_model

MB = 10**6
# The model needs 69.6 MB, or 11.6 MB for each of its six layers.
NOTHING, HALF, ALL = MB, 40 * MB, 100 * MB
WORKER = Path(__file__).parent.parent / "node/scripted_worker.py"
QUICK_HANGS = HangLimits(pulse_s=0.15, lifeless_s=1.0)


def live_workers():
    processes = psutil.process_iter(["ppid", "cmdline"])
    return {p.pid for p in processes if p.info["ppid"] == os.getpid() and str(WORKER) in (p.info["cmdline"] or ())}


def counted(tokens):
    """The whole answer to the prompt "count N"."""
    return "".join(f"{token}," for token in range(tokens))


async def eventually(condition):
    """The first true value of `await condition()`. The limit only turns a hang into a failure."""
    async with asyncio.timeout(90):
        while not (value := await condition()):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
    return value


class Rig:
    def __init__(self, folder, models=("alpha", "beta")):
        folder.mkdir(exist_ok=True)
        self.state = StateFolder(folder)
        self.name = folder.name[:60]
        self.agent = None
        self._running = contextlib.AsyncExitStack()
        self.script()
        for name in models:
            store_model(self.state, name)

    def script(self, acts=None):
        """What workers that start from now on will do."""
        (self.state.root / "script.json").write_text(json.dumps(acts or {}))

    async def boot(self, cap_bytes=None, *, invite=None, listens=False, **policy):
        await self.stop()
        program = [sys.executable, "-u", str(WORKER), str(self.state.root / "script.json")]
        settings = Settings(self.name, Address("127.0.0.1", 0) if listens else None, invite=invite)
        policy = replace(Policy(program, first_delay_s=0.05), **policy)
        recorder = self._running.enter_context(Recorder.running(self.state, settings))
        self.agent, self.life = await self._running.enter_async_context(
            Agent.running(self.state, settings, policy, cap_bytes, recorder)
        )

    async def stop(self):
        await self._running.aclose()

    async def crash(self):
        """As far as the others can tell, it loses power."""
        await self.agent.cluster.mesh._board.transport.close()
        await self.stop()

    async def order(self, call, question):
        return await orders.send(self.agent.cluster, call, question)

    async def invite(self, role=Role.MEMBER):
        return await self.order(orders.INVITE, Invitation(role))

    async def undeploy(self, name="alpha"):
        await self.order(orders.UNDEPLOY, Order(name))

    def events(self, name="alpha", slices=None, context=160, replicas=None):
        order = Order(name, Wishes(slices, context, parallel=1), replicas)
        return orders.follow(self.agent.cluster, orders.DEPLOY, order)

    def begin(self, *arguments, **wishes):
        return asyncio.create_task(self.try_deploy(*arguments, **wishes))

    async def try_deploy(self, *arguments, **wishes):
        """None, or why the deploy failed."""
        try:
            return [event async for event in self.events(*arguments, **wishes)][-1].get("error")
        except BatonError as error:
            return str(error)

    async def deploy(self, *arguments, **wishes):
        assert await self.try_deploy(*arguments, **wishes) is None

    async def statuses(self):
        return {each["name"]: each for each in (await status.status(self.agent.cluster))["deployments"]}

    async def status(self, name="alpha"):
        return (await self.statuses())[name]

    async def column(self, field, name="alpha"):
        return [part[field] for part in (await self.status(name))["slices"]]

    async def nodes(self):
        return {each["name"]: each for each in (await status.status(self.agent.cluster))["nodes"]}

    async def until(self, state, name="alpha"):
        async def reached():
            found = (await self.statuses()).get(name)
            return found and found["state"] == state and found

        return await eventually(reached)

    async def until_sees(self, node, state):
        async def reached():
            return (await self.nodes()).get(node.name, {}).get("state") == state

        await eventually(reached)

    def generate(self, prompt, name="alpha"):
        (model,) = (each for each in self.agent.router.deployed() if each.name == name)
        return model.generate(GenerateRequest(text=prompt))

    async def answer(self, prompt="", name="alpha"):
        return "".join([event.delta.text async for event in self.generate(prompt, name)])

    async def failure(self, prompt="", name="alpha"):
        return await failure_of(self.generate(prompt, name))

    async def open_stream(self, name="alpha"):
        """An answer that has begun and never ends."""
        events = self.generate("for ever", name)
        await anext(events)
        await anext(events)
        return events


async def failure_of(events):
    with pytest.raises(Unavailable) as caught:
        async with asyncio.timeout(60):
            async for _ in events:
                pass
    return caught.value


async def midway(rig, tokens=40):
    """An answer of which some tokens have come. Awaiting it gives the whole text."""
    events = rig.generate(f"count {tokens}")
    start = [await anext(events) for _ in range(4)]

    async def finish():
        return "".join(event.delta.text for event in start + [event async for event in events])

    return asyncio.create_task(finish())
