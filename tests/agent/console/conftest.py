from tests.agent.coordinator.conftest import anyio_backend, rig, rigs  # noqa: F401
