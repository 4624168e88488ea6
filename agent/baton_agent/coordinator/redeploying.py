"""What becomes of a deployment's options when it is deployed again. Pure."""

from dataclasses import fields

from baton_agent.coordinator.plan import Wishes


def meant(given: Wishes, replicas: int | None, deployed: Wishes | None) -> Wishes:
    """`--replicas` by itself changes nothing else."""
    return deployed if deployed and replicas and given == Wishes() else given


def notes(wishes: Wishes, deployed: Wishes | None) -> list[str]:
    dropped = [words for name, words in _options(deployed or Wishes()).items() if name not in _options(wishes)]
    if not dropped:
        return []
    return [f"This drops `{' '.join(dropped)}`, which it was deployed with: an option left out takes its default."]


def command(name: str, wishes: Wishes) -> str:
    return " ".join(["baton deploy", name, *_options(wishes).values()])


def _options(wishes: Wishes) -> dict[str, str]:
    return {
        field.name: f"--no-{field.name}" if value is False else f"--{field.name} {value}"
        for field in fields(wishes)
        if (value := getattr(wishes, field.name)) != field.default
    }
