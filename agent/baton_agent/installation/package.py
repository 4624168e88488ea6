"""An unpacked tar, and how it becomes a release's folder."""

import json
import shutil
import tarfile
from dataclasses import dataclass
from pathlib import Path

from backports import zstd

from baton_agent.errors import BatonError
from baton_agent.models.files import CHUNK_BYTES, Progress
from baton_agent.verification.files import MANIFEST, UNLISTED, Difference, check_release

PACKAGE_FORMAT = 1
COPY_AGAIN = "Copy the tar to this host again, unpack all of it, and run `baton-node-agent/baton install`."
_MOST_NAMED = 5


@dataclass(frozen=True)
class Package:
    folder: Path
    release: str
    layers: tuple[Path, ...]
    installed_bytes: int
    # Each path of the release, and whether it is a program.
    files: dict[str, bool]


def read_package(folder: Path) -> Package:
    description = folder / "package.json"
    if not description.exists() or (folder / "runtime").exists():
        raise BatonError(
            f"{folder} is not an unpacked package, so there is nothing to install. "
            "Unpack the tar, and run `baton-node-agent/baton install`."
        )
    try:
        fields = json.loads(description.read_bytes())
        if fields["format"] != PACKAGE_FORMAT:
            raise BatonError(f"{description} is from another release than this program. {COPY_AGAIN}")
        package = Package(
            folder=folder,
            release="{version}-{flavour}-{build}".format(**fields),
            layers=tuple(folder / layer for layer in fields["layers"]),
            installed_bytes=int(fields["installed_bytes"]),
            files=_listed_files(folder / MANIFEST),
        )
    except (ValueError, KeyError, TypeError) as error:
        raise BatonError(f"{description} is damaged. {COPY_AGAIN}") from error
    for layer in package.layers:
        if not layer.is_file():
            raise BatonError(f"{layer} is missing. {COPY_AGAIN}")
    return package


def unpack(package: Package, release: Path, progress: Progress) -> None:
    """Makes the folder, and returns only if it holds exactly what the manifest lists."""
    release.mkdir()
    _copy_uncompressed(package, release)
    for layer in package.layers:
        try:
            _unpack_layer(package, layer, release, progress)
        except (zstd.ZstdError, tarfile.TarError, EOFError) as error:
            raise BatonError(f"{layer} is damaged ({error}). {COPY_AGAIN}") from error
    if differences := check_release(release, progress).differences:
        raise BatonError(f"The package in {package.folder} is damaged: {in_words(differences)}. {COPY_AGAIN}")


def in_words(differences: tuple[Difference, ...]) -> str:
    more = f"; and {len(differences) - _MOST_NAMED:,} more" if len(differences) > _MOST_NAMED else ""
    return "; ".join(map(str, differences[:_MOST_NAMED])) + more


def _listed_files(manifest: Path) -> dict[str, bool]:
    try:
        listed = json.loads(manifest.read_bytes())["files"]
        return {name: bool(entry.get("executable")) for name, entry in listed.items()}
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise BatonError(f"{manifest} is missing or damaged. {COPY_AGAIN}") from error


def _copy_uncompressed(package: Package, release: Path) -> None:
    """The modes are the manifest's, since those in the unpacked folder went through the operator's umask."""
    for folder, _, names in package.folder.walk():
        for source in (folder / name for name in names):
            name = str(source.relative_to(package.folder))
            if name in package.files or name in UNLISTED:
                target = release / name
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, target, follow_symlinks=False)
                if not target.is_symlink():
                    target.chmod(0o755 if package.files.get(name) else 0o644)


def _unpack_layer(package: Package, layer: Path, release: Path, progress: Progress) -> None:
    folders = {str(Path(name).parent) for name in package.files}

    def only_listed(member: tarfile.TarInfo, destination: str) -> tarfile.TarInfo:
        # tarfile's own filter resolves every path several times, which takes longer than the decompression.
        if member.name not in package.files and member.name not in folders:
            member = tarfile.data_filter(member, destination)
        # Whoever installs is the owner.
        member.uid = member.gid = member.uname = member.gname = None  # type: ignore[assignment]
        return member

    packed_bytes = layer.stat().st_size
    with (
        layer.open("rb") as packed,
        zstd.open(packed) as stream,
        tarfile.TarFile(fileobj=stream, copybufsize=CHUNK_BYTES) as archive,
    ):
        for member in archive:
            archive.extract(member, release, filter=only_listed)
            progress(f"Unpacking {layer.name}", packed.tell(), packed_bytes)
        # zstd's checksum comes after the tar's last member, and is checked only when it is read.
        while stream.read(tarfile.RECORDSIZE):
            pass
