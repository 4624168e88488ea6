from tests.agent.coordinator.conftest import anyio_backend, cluster, rig, rigs  # noqa: F401
