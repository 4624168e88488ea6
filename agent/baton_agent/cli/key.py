"""`baton key`."""

from baton_agent.node.folder import StateFolder


def key() -> None:
    """Print the API key, which every route but GET /health requires."""
    print(StateFolder.locate().key())
