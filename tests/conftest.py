"""What makes the whole suite quick. None of it changes what a test proves."""

import gc
import os
import sys
from collections import Counter

import pytest

from baton_worker import tuning
from tests.kernels import KERNELS

# The tests start hundreds of programs. Many images forbid bytecode, and each would then compile all its libraries.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# A test that computes in this process is a worker: it shares their kernels, and its idle threads leave the cores.
os.environ.update(tuning.ENVIRONMENT)
os.environ.setdefault("NUMBA_CACHE_DIR", str(KERNELS))

# These take long for their few tests, so they start first. Those that mostly wait alternate with those that compute.
LONG_FILES = (
    "tests/end_to_end/test_cluster.py",
    "tests/agent/coordinator/test_cluster.py",
    "tests/end_to_end/test_real_models.py",
    "tests/network/test_mesh.py",
    "tests/agent/test_serve.py",
    "tests/agent/coordinator/test_training.py",
    "tests/end_to_end/test_memory.py",
    "tests/agent/coordinator/test_supervision.py",
    "tests/end_to_end/test_speculation.py",
    "tests/agent/state/test_restored_cluster.py",
    "tests/agent/test_cluster_commands.py",
    "tests/agent/coordinator/test_drafts.py",
    "tests/end_to_end/test_gguf_slices.py",
    "tests/agent/coordinator/test_upgrading.py",
    "tests/agent/training/test_fine_tuning.py",
    "tests/agent/coordinator/test_keeping.py",
    "tests/agent/models/test_commands.py",
    "tests/agent/keys/test_service.py",
    "tests/agent/console/test_page.py",
    "tests/agent/verification/test_deployment.py",
    "tests/agent/diagnostics/report/test_cluster.py",
)


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would start the files with the fewest tests last


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """The files with the most tests follow, so that short ones are left to keep every core busy until the end."""

    def file_of(item):
        return item.nodeid.partition("::")[0]

    if "PYTEST_XDIST_WORKER" in os.environ:
        ranks = {file: -count for file, count in Counter(map(file_of, items)).items()}
        ranks |= {file: place - len(items) - len(LONG_FILES) for place, file in enumerate(LONG_FILES)}
        items.sort(key=lambda item: (ranks[file_of(item)], file_of(item)))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting imports every library. None of that is garbage, so no later search need pass through it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
