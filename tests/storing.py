"""Stores models for tests that are not about importing. That spares each a job that takes seconds to import torch."""

import contextlib
import fcntl
import functools
import tempfile
from pathlib import Path

from baton_agent.models.importing import import_model
from baton_agent.node.folder import StateFolder
from baton_contract.worker_pb2 import FORMAT_SAFETENSORS
from baton_worker.backends import inspect
from tests.agent.models.fakes import Told
from tests.harness import Node
from tests.kernels import KERNELS


def store(node, path, name=None):
    """As `baton import` would, but the model is inspected in this process. Gives its name."""
    inspection = inspect(Path(path))
    assert not inspection.refusal
    if inspection.manifest.format == FORMAT_SAFETENSORS:
        _compile_kernels()
    return import_model(Told(StateFolder(node.state).models, inspection.manifest), Path(path), name).name


@contextlib.contextmanager
def serving_stored(path, *arguments):
    with tempfile.TemporaryDirectory(prefix="baton-") as state:
        node = Node(state)
        with node.running(store(node, path), *arguments):
            yield node


@functools.cache
def _compile_kernels():
    """Once for all tests. Workers that start together would each compile the same ones."""
    from tests.parity.test_fused import fused_pipeline, save_wide

    with (KERNELS / "lock").open("w") as lock, tempfile.TemporaryDirectory() as folder:
        fcntl.flock(lock, fcntl.LOCK_EX)
        fused_pipeline(save_wide("granitemoe", folder))
