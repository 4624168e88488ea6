"""A real coordinator and store, whose workers are real processes that follow a script."""

import asyncio
import json
import os
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from baton_agent.api.serving import Unavailable
from baton_agent.coordinator import reports
from baton_agent.coordinator.coordinator import Coordinator
from baton_agent.coordinator.placement import Wishes
from baton_agent.models.files import quietly
from baton_agent.node.folder import StateFolder
from baton_agent.node.hangs import HangLimits
from baton_agent.node.supervisor import Policy
from baton_contract.worker_pb2 import GenerateRequest
from tests.agent.models.fakes import store_model

MB = 10**6
WORKER = Path(__file__).parent.parent / "node/scripted_worker.py"
QUICK_HANGS = HangLimits(pulse_s=0.15, lifeless_s=1.0)


def live_workers():
    processes = psutil.process_iter(["ppid", "cmdline"])
    return {p.pid for p in processes if p.info["ppid"] == os.getpid() and str(WORKER) in (p.info["cmdline"] or ())}


class Rig:
    def __init__(self, folder):
        self.state = StateFolder(folder)
        self.coordinator = None
        self.script()
        for name in ("alpha", "beta"):
            store_model(self.state, name)

    def script(self, acts=None):
        """What workers that start from now on will do."""
        (self.state.root / "script.json").write_text(json.dumps(acts or {}))

    async def boot(self, cap_bytes=None, **policy):
        if self.coordinator:
            await self.coordinator.close()
        program = [sys.executable, "-u", str(WORKER), str(self.state.root / "script.json")]
        self.coordinator = Coordinator(self.state, replace(Policy(program, first_delay_s=0.05), **policy), cap_bytes)
        self.coordinator.restore(quietly)
        self.coordinator.start()

    def begin(self, name="alpha", slices=None, context=160):
        return self.coordinator.deploy(name, Wishes(slices, context, parallel=1))

    async def outcome(self, rollout):
        """None, or why the deploy failed."""
        return [event async for event in reports.progress(rollout)][-1].get("error")

    async def try_deploy(self, *arguments, **wishes):
        return await self.outcome(self.begin(*arguments, **wishes))

    async def deploy(self, *arguments, **wishes):
        assert await self.try_deploy(*arguments, **wishes) is None

    async def statuses(self):
        return {each["name"]: each for each in (await reports.status(self.coordinator, "here", ""))["deployments"]}

    async def status(self, name="alpha"):
        return (await self.statuses())[name]

    async def column(self, field, name="alpha"):
        return [part[field] for part in (await self.status(name))["slices"]]

    async def until(self, state, name="alpha"):
        async with asyncio.timeout(60):
            while (status := await self.status(name))["state"] != state:  # noqa: ASYNC110
                await asyncio.sleep(0.02)
        return status

    def generate(self, prompt, name="alpha"):
        (model,) = (each for each in self.coordinator.deployed() if each.name == name)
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
