"""Removing a model harms nothing that goes on, and leaves nothing behind."""

import os
import shutil
import signal
from pathlib import Path

import pytest

from baton_agent.coordinator import offline, orders
from baton_agent.coordinator.orders import Order
from baton_agent.errors import BatonError
from baton_agent.models.store import FILES
from tests.agent.coordinator.rig import live_workers
from tests.agent.models.fakes import store_model
from tests.agent.training.test_queue import act, quick, stock, submit  # noqa: F401

pytestmark = pytest.mark.anyio


async def test_the_model_of_a_job_that_has_no_workers_stays_until_the_job_ends(rig):
    stock(rig)
    await submit(rig, "result")
    with pytest.raises(BatonError, match="which is validating files, makes result from pupil"):
        await rig.order(orders.REMOVE, Order("PUPIL"))
    await act(rig, "result", "pause")
    with pytest.raises(BatonError, match=r"which is paused.*`baton jobs cancel result`"):
        offline.refuse_if_in_use(rig.state, "pupil")
    await rig.order(orders.REMOVE, Order("beta"))
    await act(rig, "result", "cancel")
    await rig.order(orders.REMOVE, Order("pupil"))


async def test_a_worker_that_restarts_never_loads_what_has_taken_the_place_of_its_files(rig):
    twin = shutil.copytree(rig.state.models / "alpha", rig.state.models / "twin")
    await rig.deploy("twin")
    await rig.order(orders.REMOVE, Order("alpha"))
    store_model(rig.state, "alpha", stored_layer_bytes=7)
    os.kill(*live_workers(), signal.SIGKILL)
    assert await rig.answer(name="twin") == "0"
    assert Path(await rig.answer("folder", "twin")) == twin / FILES
