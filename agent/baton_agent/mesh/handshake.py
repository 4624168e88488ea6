"""Decides which run of a peer is the live one. Pure: time and randomness are passed in.

A run proves that it is alive by echoing our challenge, which changes whenever the decision does. A new run from the
same folder replaces the old at once. One from elsewhere may be a reboot or a copy, so both get a fresh challenge: if
both answer, the younger is the copy.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from baton_agent.mesh.notices import Hello

CONTEST_S = 4.0


@dataclass(frozen=True)
class Answer:
    echo: bytes
    asks: bool


@dataclass(frozen=True)
class Adopt:
    """From now on, the peer is the run that sent this."""

    hello: Hello


@dataclass(frozen=True)
class Expel:
    boot: bytes


type Effect = Answer | Adopt | Expel


@dataclass
class _Contest:
    ends_s: float
    answers: dict[bytes, tuple[float, Hello]] = field(default_factory=dict)
    """By boot key: when that run started, by our clock, and what it said."""


class Handshake:
    def __init__(self, random: Callable[[], bytes]) -> None:
        self._random = random
        self._contest: _Contest | None = None
        self.challenge = random()
        self.current: Hello | None = None

    @property
    def is_settled(self) -> bool:
        return self.current is not None and self._contest is None

    def is_current(self, boot: bytes) -> bool:
        return self.current is not None and self.current.boot == boot

    def hear(self, hello: Hello, now_s: float) -> list[Effect]:
        proven = hello.echo == self.challenge
        effects = self._weigh(hello, now_s) if proven else []
        if hello.asks:
            # The answer goes first, so that it arrives before whatever the adoption lets loose.
            effects.insert(0, Answer(hello.challenge, asks=not proven and not self.is_current(hello.boot)))
        return effects

    def tick(self, now_s: float) -> list[Effect]:
        return self._decide(self._contest) if self._contest and now_s >= self._contest.ends_s else []

    def _weigh(self, hello: Hello, now_s: float) -> list[Effect]:
        if self._contest:
            self._contest.answers[hello.boot] = (now_s - hello.uptime_s, hello)
            places = {answer.place for _, answer in self._contest.answers.values()}
            return self._decide(self._contest) if len(places) > 1 else []
        if self.is_current(hello.boot):
            return []
        self.challenge = self._random()
        if self.current is None or self.current.place == hello.place:
            self.current = hello
            return [Adopt(hello)]
        self._contest = _Contest(now_s + CONTEST_S)
        return [Answer(b"", asks=True)]

    def _decide(self, contest: _Contest) -> list[Effect]:
        self._contest, self.challenge = None, self._random()
        by_age = [hello for _, hello in sorted(contest.answers.values(), key=lambda answer: answer[0])]
        # Of several runs in one place, only the last can be alive.
        alive = list({hello.place: hello for hello in by_age}.values())
        effects: list[Effect] = [Expel(hello.boot) for hello in alive[1:]]
        if alive and not self.is_current(alive[0].boot):
            self.current = alive[0]
            effects.append(Adopt(alive[0]))
        return effects
