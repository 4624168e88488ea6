import sys

import psutil
import pytest

from baton_agent.errors import BatonError
from baton_agent.models.inspection import inspect_model
from baton_agent.node import runtime
from baton_agent.node.folder import StateFolder
from baton_contract.worker_pb2 import Footprint, Inspection, Manifest

ESCAPING = Inspection(manifest=Manifest(files=["../x"], cpu=Footprint(layer_bytes=[1]))).SerializeToString()


@pytest.mark.parametrize(
    ("program", "limits", "words"),
    [
        ("os.write(2, b'last words'); os.kill(os.getpid(), 4)", {}, r"(?s)SIGILL \(an illegal .*last words"),
        ("raise SystemExit(3)", {}, "exited with status 3"),
        ("print('not a message')", {}, "gave no manifest"),
        (f"os.write(1, {ESCAPING!r})", {}, "outside its folder"),
        ("time.sleep(600)", {"time_limit_s": 0.2}, "limit of 0.2 seconds"),
        ("held = b'x' * 10**8; time.sleep(600)", {"memory_limit_bytes": 5 * 10**7}, "limit of 50 MB of memory"),
    ],
)
def test_a_job_that_goes_wrong_is_ended_and_described(monkeypatch, tmp_path, program, limits, words):
    monkeypatch.setattr(runtime, "command", lambda *_: [sys.executable, "-c", f"import os, time; {program}"])
    children = psutil.Process().children()
    with pytest.raises(BatonError, match=words):
        inspect_model(StateFolder(tmp_path), tmp_path, **limits)
    assert psutil.Process().children() == children
