"""Collects the effects of one call into the protocol."""

from baton_agent.membership import wire
from baton_agent.membership.effects import Counters, Effect, Send


class Outbox:
    def __init__(self) -> None:
        self.effects: list[Effect] = []
        self.counters = Counters()

    def send(self, node: str, message: wire.Message, bulk: bool = False) -> None:
        payload = wire.encode(message)
        if not bulk and len(payload) > self.counters.largest_probe_bytes:
            self.counters.largest_probe_bytes = len(payload)
        self.effects.append(Send(node, payload, bulk))

    def take(self) -> list[Effect]:
        effects, self.effects = self.effects, []
        return effects
