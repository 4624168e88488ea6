"""Reaches the running node through the control socket in its state folder."""

import contextlib
from collections.abc import Iterator
from typing import Any

import httpx

from baton_agent.errors import BatonError
from baton_agent.node.folder import StateFolder, socket_address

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
            raise NoNode(f"No node is running in {state.root}. Start one with `baton serve`.") from error
        except httpx.TimeoutException as error:
            raise BatonError(f"The node in {state.root} does not answer. Is its process suspended?") from error
        except httpx.TransportError as error:
            raise BatonError("The node stopped before it had answered. See the output of `baton serve`.") from error


def checked(response: httpx.Response) -> httpx.Response:
    """Raises the node's own words if it refused. Every route's errors have OpenAI's shape."""
    if response.is_error:
        response.read()
        raise BatonError(response.json()["error"]["message"])
    return response


def status(state: StateFolder) -> dict[str, Any]:
    """What `baton status --json` prints. Raises `NoNode`."""
    with connect(state) as client:
        return dict(checked(client.get("/control/status", timeout=QUICK_S)).json())


def order(state: StateFolder, route: str, body: dict[str, Any]) -> Any:
    """The node's answer. Raises `NoNode`."""
    with connect(state) as client:
        return checked(client.post(f"/control/{route}", json=body)).json()
