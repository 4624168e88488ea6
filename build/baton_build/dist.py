"""Stage: put a package that passed its gates in dist/, with its papers, and list them all in SHA256SUMS."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from baton_build.cache import file_sha256
from baton_build.shell import BuildError, run

# In the order of their arrival, so that no artifact is ever there without its papers.
KINDS = ("manifest.json", "cdx.json", "licences.txt", "gates.json", "deb", "tar")
SUMS, SIGNATURE = "SHA256SUMS", "SHA256SUMS.sig"


def withdraw(files: Sequence[Path]) -> None:
    """Take these files out of dist/, and out of its sums. Other flavours and versions stay."""
    dist = files[0].parent
    for file in reversed(files):
        file.unlink(missing_ok=True)
    listed = _read_sums(dist)
    kept = {name: sha256 for name, sha256 in listed.items() if (dist / name).exists()}
    if kept != listed:
        (dist / SIGNATURE).unlink(missing_ok=True)
        (dist / SUMS).unlink()
        if kept:
            _write_sums(dist, kept)


def check_key(signing_key: str, scratch: Path) -> None:
    """Fail now, and not after the gates."""
    (scratch / SUMS).touch()
    _sign(scratch, signing_key)


def publish(stage: Path, files: Sequence[Path], signing_key: str) -> None:
    """Move the files of these names from `stage`: all of them, or none."""
    dist = files[0].parent
    dist.mkdir(exist_ok=True)
    # Other builds' lines are carried over, not computed again: a file that has changed since must not be vouched for.
    _write_sums(stage, _read_sums(dist) | {file.name: file_sha256(stage / file.name) for file in files})
    if signing_key:
        _sign(stage, signing_key)
    try:
        (dist / SIGNATURE).unlink(missing_ok=True)
        for name in (SUMS, *([SIGNATURE] if signing_key else []), *(file.name for file in files)):
            _move(stage / name, dist / name)
    except BaseException:
        withdraw(files)
        raise


def _read_sums(folder: Path) -> dict[str, str]:
    lines = (folder / SUMS).read_text().splitlines() if (folder / SUMS).exists() else []
    return {name: sha256 for sha256, _, name in (line.partition("  ") for line in lines) if name}


def _write_sums(folder: Path, sums: dict[str, str]) -> None:
    (folder / SUMS).write_text("".join(f"{sums[name]}  {name}\n" for name in sorted(sums)))


def _sign(folder: Path, key: str) -> None:
    """OpenPGP, because apt needs gpgv, so even the smallest Debian can check it."""
    try:
        run("gpg", "--yes", f"--local-user={key}", f"--output={folder / SIGNATURE}", "--detach-sign", folder / SUMS)
    except (BuildError, FileNotFoundError) as error:
        raise BuildError(
            f"{error}\nCould not sign as {key!r}. SIGNING_KEY must name a key that `gpg --list-secret-keys` shows."
        ) from error


def _move(source: Path, destination: Path) -> None:
    """The source may be on another file system, so the file takes its name only when it has all arrived."""
    partial = destination.with_name(f".{destination.name}.partial")
    try:
        shutil.move(source, partial)
        partial.replace(destination)
    finally:
        partial.unlink(missing_ok=True)
