"""Takes back one release, or all of them."""

from pathlib import Path

from baton_agent.errors import BatonError
from baton_agent.installation.package import in_words
from baton_agent.installation.prefix import Prefix, is_in_use, processes_of, release_name
from baton_agent.models.files import Progress
from baton_agent.verification.files import check_release


def way_back(prefix: Prefix, progress: Progress) -> tuple[Path, int]:
    """The previous release, once it has proved whole, and the format of state that it reads."""
    previous = prefix.previous()
    note = prefix.note(previous) if previous else None
    if previous is None or note is None:
        raise BatonError(
            f"{prefix.root} holds no earlier version to return to. To run another version, install its package."
        )
    if damage := tuple(each for each in check_release(previous, progress).differences if each.kind != "added"):
        raise BatonError(
            f"The previous version, {release_name(previous)}, is damaged: {in_words(damage)}. Nothing was changed. "
            "Install its package instead."
        )
    return previous, note.state_format


def users(prefix: Prefix, *, but: Path | None = None) -> list[str]:
    """A clause for each release that something is running."""
    return [
        f"{release_name(release)} is in use by {', '.join(processes_of(release)) or 'another user or container'}"
        for release in prefix.all()
        if release != but and is_in_use(release)
    ]


def require_unused(prefix: Prefix) -> None:
    if busy := users(prefix):
        raise BatonError(f"Baton {'; '.join(busy)}. Stop that, and run `baton uninstall` again.")


def remove_releases(prefix: Prefix) -> None:
    """The current one goes last, so that an uninstall that was cut short can still be run again."""
    current = prefix.current()
    for release in sorted(prefix.all(), key=lambda release: release == current):
        prefix.delete(release)
    require_unused(prefix)
    prefix.dissolve()
