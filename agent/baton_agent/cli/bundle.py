"""`baton bundle`."""

import contextlib
import re
import signal
import sys
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer

from baton_agent.cli.events import CollectorOption, RunOption
from baton_agent.cli.output import replacing
from baton_agent.cli.progress import showing_progress
from baton_agent.cli.terminal import printable, say
from baton_agent.diagnostics.report import archive, making, summary
from baton_agent.errors import BatonError
from baton_agent.node.folder import StateFolder
from baton_agent.paths import expanded

_AGO = re.compile(r"([0-9]{1,6}(?:\.[0-9]+)?) *([smhdw])", re.IGNORECASE)
_UNITS_S = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def bundle(
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE.tar.gz", help="Or - for standard output. Default: a new file here."
        ),
    ] = None,
    since: Annotated[
        str | None,
        typer.Option(
            metavar="WHEN",
            help="Only what followed, such as 30m, 2h, 7d or 2025-03-01T14:00 (UTC). "
            "Default: every event, and the latest trouble of the last day.",
        ),
    ] = None,
    run: RunOption = None,
    collector: CollectorOption = None,
) -> None:
    """Write every node's events, logs and snapshots to a file, and name the first cause of what went wrong."""
    since_s = None if since is None else parse_since(since, time.time())
    state, is_piped = StateFolder.locate(), output == Path("-")
    if is_piped and sys.stdout.isatty():
        raise BatonError("A bundle is not text. Redirect standard output, or give -o FILE.tar.gz.")
    output = output or Path(time.strftime("baton-bundle-%Y%m%dT%H%M%SZ.tar.gz", time.gmtime()))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it deletes its drafts
    target = contextlib.nullcontext(sys.stdout.buffer) if is_piped else replacing(_writable(output), "write the bundle")
    with target as file, showing_progress() as progress:
        report = making.make(
            state, file, lambda label: progress(label, 0, 0), collector=collector, run=run, since_s=since_s
        )
    lead = summary.for_terminal(report.evidence, report.diagnosis)
    if is_piped:
        say(lead)
    else:
        print(printable(f"{lead}\nThe rest is in summary.md, in {output}."))


def parse_since(text: str, now_s: float) -> float:
    """A time with no zone is UTC, as those in a summary are."""
    if ago := _AGO.fullmatch(text.strip()):
        return now_s - float(ago[1]) * _UNITS_S[ago[2].lower()]
    try:
        moment = datetime.fromisoformat(text.strip().upper().removesuffix(" UTC"))
    except ValueError:
        raise BatonError(f"--since {text} is not a time. Give one such as 30m, 2h, 7d or 2025-03-01T14:00.") from None
    since_s = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    if since_s > now_s:
        raise BatonError(f"--since {text} is in the future. A time with no zone is UTC: add yours, as in +02:00.")
    return since_s


def _writable(output: Path) -> Path:
    """Replaces only what looks like an earlier bundle, or is empty."""
    path = expanded(output).resolve()
    if path.is_dir():
        raise BatonError(f"{output} is a folder. Give -o a file's name, such as {output / 'bundle.tar.gz'}.")
    if path.exists() and not (path.is_file() and archive.may_replace(path)):
        raise BatonError(f"{output} exists, and is not a bundle. Give -o another name.")
    return path
