"""Shows long work on standard error: a bar on a terminal, and an occasional line anywhere else."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from baton_agent.cli.terminal import printable, say
from baton_agent.sizes import format_bytes

if TYPE_CHECKING:
    from baton_agent.models.files import Progress

LINE_INTERVAL_S = 10.0


@contextlib.contextmanager
def showing_progress(*, in_bytes: bool = True, words: Callable[[], str] | None = None) -> Iterator["Progress"]:
    """Gives `progress(label, done, total)`. A new label starts a new bar, and a total of zero means "not known".

    `words` is for work that knows more than its share, such as its time left. They stand in place of the bar's own.
    """

    def amount(done: int, total: int) -> str:
        if words and (said := words()):
            return said
        if not total:
            return ""
        return f"{100 * done // total}%" + (f" of {format_bytes(total)}" if in_bytes else "")

    if sys.stderr.isatty():
        with _bar(amount, is_timed=not words) as progress:
            yield progress
    else:
        yield _lines(amount)


def _lines(amount: Callable[[int, int], str]) -> "Progress":
    shown, shown_at = None, 0.0

    def progress(label: str, done: int, total: int) -> None:
        nonlocal shown, shown_at
        if label != shown or time.monotonic() - shown_at >= LINE_INTERVAL_S:
            shown, shown_at = label, time.monotonic()
            say(f"{label}: {amount(done, total)}" if total else label)

    return progress


@contextlib.contextmanager
def _bar(amount: Callable[[int, int], str], *, is_timed: bool) -> Iterator["Progress"]:
    import rich.console
    import rich.progress

    display = rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.TextColumn("{task.fields[amount]}"),
        *[rich.progress.TimeRemainingColumn()] * is_timed,
        console=rich.console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )

    def progress(label: str, done: int, total: int) -> None:
        label = printable(label)
        if [task.description for task in display.tasks] != [label]:
            for task_id in display.task_ids:
                display.remove_task(task_id)
            display.add_task(label, total=total or None, completed=done, amount=amount(done, total))
        display.update(display.task_ids[0], total=total or None, completed=done, amount=amount(done, total))

    with display:
        yield progress
