"""`baton train`, up to where it has a job."""

import contextlib
import json
import os
from pathlib import Path

import httpx
import pytest

from baton_agent.cli import client
from baton_agent.cli import train as command
from baton_agent.errors import BatonError


@pytest.fixture
def bodies(tmp_path, monkeypatch):
    """What the node was sent. The operator presses Ctrl-C before it has answered."""
    bodies = []

    def take(request):
        bodies.append(request.read())
        raise KeyboardInterrupt

    node = httpx.Client(transport=httpx.MockTransport(take), base_url="http://baton")
    monkeypatch.setattr(client, "connect", lambda _: contextlib.nullcontext(node))
    monkeypatch.setenv("BATON_STATE", str(tmp_path / "state"))
    monkeypatch.chdir(tmp_path)
    return bodies


def test_a_pipe_and_a_relative_path_are_sent_whole_and_ctrl_c_says_that_there_may_be_a_job(bodies, capsys):
    Path("~no-such-user.csv").write_bytes(b"held out")
    reading, writing = os.pipe()
    os.write(writing, b"piped\n")
    os.close(writing)
    with open(reading), pytest.raises(KeyboardInterrupt):  # noqa: PTH123
        command.train("model", Path(f"/dev/fd/{reading}"), "name", validation="~no-such-user.csv")
    order, _, data = bodies[0].partition(b"\n")
    assert [source["size_bytes"] for source in json.loads(order)["sources"].values()] == [6, 8]
    assert data == b"piped\nheld out"
    assert "`baton jobs` shows" in capsys.readouterr().err


@pytest.mark.parametrize(
    "options",
    [
        *({"learning_rate": float(rate)} for rate in ("0", "-1", "nan", "inf")),
        *({"validation": share} for share in ("nan", "-0.1", "51%", "10")),
        {"rank": 8, "full": True},
    ],
)
def test_an_absurd_option_is_refused_by_name(bodies, options):
    with pytest.raises(BatonError, match=f"--{next(iter(options)).replace('_', '-')}"):
        command.train("model", Path(os.devnull), "name", **options)
