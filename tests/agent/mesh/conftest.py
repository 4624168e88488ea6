import pytest

from baton_agent.mesh import transport, upkeep


@pytest.fixture(autouse=True)
def brisk_timers(monkeypatch):
    monkeypatch.setattr(upkeep, "EVERY_S", 0.2)
    monkeypatch.setattr(transport, "DIAL_S", 0.5)
