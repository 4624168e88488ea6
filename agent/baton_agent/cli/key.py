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
    if held and held.authority is None and not state.key_file.exists():
        raise BatonError(
            "The cluster's API key has not reached this node. It comes when this node and the coordinator are both "
            "running. `baton key` on the coordinator prints it too."
        )
    print(state.key())
