"""Reaches the running node through the control socket in its state folder."""

# ruff: noqa: E402

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

# httpx does without its own command line if that cannot be imported. It would take a third of `baton status`'s time.
sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]

import httpx

from baton_agent.errors import BatonError
from baton_agent.node.folder import StateFolder, socket_address
from baton_agent.service import layout

# A node answers these at once. Only a deploy or an answer may take as long as it likes.
QUICK_S = 30.0


class NoNode(BatonError):
    """No node is running in this state folder."""


@contextlib.contextmanager
def connect(state: StateFolder) -> Iterator[httpx.Client]:
    """A client for the control routes and the OpenAI routes. Its requests may raise `NoNode`."""
    with (
        socket_address(state.control_socket) as address,
        httpx.Client(
            transport=httpx.HTTPTransport(uds=address, verify=False),
            base_url="http://baton",
            timeout=None,
            trust_env=False,
        ) as client,
    ):
        try:
            yield client
        except httpx.ConnectError as error:
            raise NoNode(f"No node is running in {state.root}. {_how_to_start(state)}") from error
        except httpx.TimeoutException as error:
            raise BatonError(f"The node in {state.root} does not answer. Is its process suspended?") from error
        except httpx.TransportError as error:
            output = "`journalctl -u baton`" if layout.is_services(state.root) else "the output of `baton serve`"
            raise BatonError(f"The node stopped before it had answered. See {output}.") from error


def _how_to_start(state: StateFolder) -> str:
    if layout.is_services(state.root):
        return (
            "`journalctl -u baton` says why, and `systemctl start baton` starts it. "
            "Without systemd, run `baton serve` as root."
        )
    other = " To reach this host's service, use sudo and leave BATON_STATE unset." if layout.is_set_up() else ""
    return f"Start one with `baton serve`.{other}"


def checked(response: httpx.Response) -> httpx.Response:
    """Raises the node's own words if it refused. Every route's errors have OpenAI's shape."""
    if response.is_error:
        response.read()
        raise BatonError(response.json()["error"]["message"])
    return response


def status(state: StateFolder) -> dict[str, Any]:
    """What `baton status --json` prints. Raises `NoNode`."""
    return ask(state, "status")


def ask(state: StateFolder, route: str, timeout_s: float | None = QUICK_S) -> dict[str, Any]:
    """The node's report. Raises `NoNode`."""
    with connect(state) as client:
        return dict(checked(client.get(f"/control/{route}", timeout=timeout_s)).json())


def order(state: StateFolder, route: str, body: dict[str, Any]) -> Any:
    """The node's answer. Raises `NoNode`."""
    with connect(state) as client:
        return checked(client.post(f"/control/{route}", json=body)).json()
