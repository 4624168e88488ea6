"""`baton key`."""

from baton_agent.errors import COMPUTE_ONLY, BatonError
from baton_agent.mesh import credentials
from baton_agent.mesh.roster import Role
from baton_agent.node.folder import StateFolder


def key() -> None:
    """Print the cluster's API key, which every route but GET /health requires."""
    state = StateFolder.locate()
    if (held := credentials.load(state.mesh)) and held.node.role is not Role.MEMBER:
        raise BatonError(COMPUTE_ONLY)
    print(state.key())
