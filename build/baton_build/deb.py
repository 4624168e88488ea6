"""Stage: wrap the tar's contents as a .deb, whose scripts run `baton install --service` and `baton uninstall`.

So the atomic upgrade and `baton rollback` are the tar's own. dpkg could give neither, since it replaces files one at a
time and keeps no old ones. The format is deb(5), written here so that the builder needs no dpkg.
"""

import contextlib
import hashlib
import io
import json
import re
import tarfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from baton_build.archive import MODIFIED_AT_S
from baton_build.emit import TOP_FOLDER

PAYLOAD = PurePosixPath("usr/lib/baton/package")
LINK, COMMAND = PurePosixPath("usr/bin/baton"), "/opt/baton/bin/baton"
COPYRIGHT = PurePosixPath("usr/share/doc/baton/copyright")
SCRIPTS = ("postinst", "prerm", "postrm")

_TEMPLATES = Path(__file__).with_name("debian")
_AR_HEADER_BYTES = 60


def build_deb(tar: Path, deb: Path) -> Path:
    """Write `deb`, whose bytes depend on nothing but the tar's and this stage's."""
    with tarfile.open(tar) as source, deb.open("wb") as output:
        output.write(b"!<arch>\n")
        with _ar_member(output, "debian-binary"):
            output.write(b"2.0\n")
        with _tar_member(output, "control.tar") as control:
            _add_bytes(control, "control", _control(source))
            _add_bytes(control, "md5sums", _checksums(source))
            for script in SCRIPTS:
                _add_bytes(control, script, (_TEMPLATES / script).read_bytes(), 0o755)
        with _tar_member(output, "data.tar") as data:
            _add_payload(source, data)
    return deb


def debian_version(version: str) -> str:
    """A tilde makes 1.0rc1 sort before 1.0, as it does for Python."""
    return re.sub(r"(?<=\d)(a|b|rc)(?=\d)", r"~\1", version.replace(".dev", "~~dev"))


def _control(source: tarfile.TarFile) -> bytes:
    package = json.load(_open(source, f"{TOP_FOLDER}/package.json"))
    # apt checks this against the free space, so it counts the release that postinst unpacks.
    installed_bytes = package["installed_bytes"] + sum(member.size for member in source)
    fields = package | {"version": debian_version(package["version"]), "installed_kib": installed_bytes // 1024}
    return (_TEMPLATES / "control").read_text().format_map(fields).encode()


def _checksums(source: tarfile.TarFile) -> bytes:
    """For `dpkg --verify`."""
    lines = []
    for member in source:
        if member.isfile() or member.islnk():
            digest, file = hashlib.md5(usedforsecurity=False), _open(source, member.name)
            while block := file.read(1 << 20):
                digest.update(block)
            lines.append(f"{digest.hexdigest()}  {_placed(member.name)}\n")
    return "".join(lines).encode()


def _add_payload(source: tarfile.TarFile, data: tarfile.TarFile) -> None:
    folders = {*PAYLOAD.parents, *LINK.parents, *COPYRIGHT.parents, PAYLOAD}
    for member in source:
        folders.update(_placed(member.name).parents)
        folders.update([_placed(member.name)] if member.isdir() else [])
    for folder in sorted(folders):
        data.addfile(_entry(folder, 0o755, tarfile.DIRTYPE))
    # dpkg wants symbolic links last.
    for member in sorted(source, key=tarfile.TarInfo.issym):
        if not member.isdir():
            target = f"./{_placed(member.linkname)}" if member.islnk() else member.linkname
            entry = _entry(_placed(member.name), member.mode, member.type, target)
            entry.size = member.size
            data.addfile(entry, _open(source, member.name) if member.isfile() else None)
    data.addfile(_entry(COPYRIGHT, 0o777, tarfile.SYMTYPE, f"/{PAYLOAD}/LICENSE"))
    data.addfile(_entry(LINK, 0o777, tarfile.SYMTYPE, COMMAND))


def _placed(name: str) -> PurePosixPath:
    return PAYLOAD / PurePosixPath(name).relative_to(TOP_FOLDER)


def _open(source: tarfile.TarFile, name: str) -> IO[bytes]:
    file = source.extractfile(name)
    assert file is not None
    return file


def _entry(path: PurePosixPath, mode: int, kind: bytes = tarfile.REGTYPE, target: str = "") -> tarfile.TarInfo:
    entry = tarfile.TarInfo(f"./{path}" if path.parts else ".")
    entry.mode, entry.type, entry.linkname, entry.mtime = mode, kind, target, MODIFIED_AT_S
    entry.uname = entry.gname = "root"
    return entry


def _add_bytes(archive: tarfile.TarFile, name: str, content: bytes, mode: int = 0o644) -> None:
    entry = _entry(PurePosixPath(name), mode)
    entry.size = len(content)
    archive.addfile(entry, io.BytesIO(content))


@contextlib.contextmanager
def _tar_member(output: IO[bytes], name: str) -> Iterator[tarfile.TarFile]:
    """Not compressed, since the layers already are. dpkg reads GNU's long names, and not POSIX's."""
    with _ar_member(output, name), tarfile.open(fileobj=output, mode="w|", format=tarfile.GNU_FORMAT) as archive:
        yield archive


@contextlib.contextmanager
def _ar_member(output: IO[bytes], name: str) -> Iterator[None]:
    """The header holds the size, so it is written afterwards. Every member here has an even size, and needs no pad."""
    start = output.tell()
    output.write(bytes(_AR_HEADER_BYTES))
    yield
    size_bytes = output.tell() - start - _AR_HEADER_BYTES
    output.seek(start)
    output.write(f"{name:<16}{MODIFIED_AT_S:<12}{0:<6}{0:<6}{100644:<8}{size_bytes:<10}`\n".encode())
    output.seek(0, io.SEEK_END)
