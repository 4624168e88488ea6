"""Identity, invites, the roster and the links between nodes. `mesh.Mesh` is the way in."""
