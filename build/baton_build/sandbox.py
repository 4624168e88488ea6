"""A bare host to try the package on: the oldest supported glibc and kernel calls, and no tools, network or root."""

import errno
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from baton_build.shell import BuildError, run

GLIBC_LIBRARIES = "x86_64-conda-linux-gnu/sysroot/lib64"
USER_ID = "1000"

# rseq, the last system call that Linux 4.18 added.
_LAST_SYSTEM_CALL = 334
# A seccomp filter, in classic BPF, under which any later call fails as it does on that kernel.
_OLD_KERNEL = (
    (0x20, 0, 0, 0),  # load the call's number
    (0x25, 0, 1, _LAST_SYSTEM_CALL),  # if it is greater,
    (0x06, 0, 0, 0x00050000 | errno.ENOSYS),  # fail the call,
    (0x06, 0, 0, 0x7FFF0000),  # and otherwise allow it
)


@dataclass(frozen=True)
class BareHost:
    toolchain: Path
    scratch: Path
    """Appears as /tmp, which is also the user's home."""

    def command(
        self, *, read_only: Mapping[str, Path], writable: Mapping[str, Path], share_network: bool = False
    ) -> list[str | Path]:
        """The words to put before a program. Each mapping gives, for a path inside, the folder that appears there."""
        old_kernel = self.scratch / ".old-kernel"
        old_kernel.write_bytes(b"".join(struct.pack("=HBBI", *instruction) for instruction in _OLD_KERNEL))
        # bubblewrap takes a filter only from an open file.
        words: list[str | Path] = ["/bin/sh", "-c", 'exec "$@" 9<"$0"', old_kernel, self.toolchain / "bin/bwrap"]
        words += ["--seccomp", "9", "--unshare-all", "--die-with-parent"]
        words += ["--share-net"] if share_network else []
        words += ["--unshare-user", "--disable-userns", "--uid", USER_ID, "--gid", USER_ID, "--cap-drop", "ALL"]
        words += ["--clearenv", "--setenv", "HOME", "/tmp", "--proc", "/proc", "--dev", "/dev"]
        for inside, outside in {"/lib64": self.toolchain / GLIBC_LIBRARIES, "/sys": Path("/sys"), **read_only}.items():
            words += ["--ro-bind", outside, inside]
        for inside, outside in {"/tmp": self.scratch, **writable}.items():
            words += ["--bind", outside, inside]
        return [*words, "--remount-ro", "/", "--chdir", "/tmp", "--"]

    def check(self) -> None:
        """Fail now, and not after minutes of packing, where the kernel allows no such sandbox."""
        try:
            run(*self.command(read_only={}, writable={}), "/lib64/libc.so.6")
        except BuildError as error:
            raise BuildError(
                f"{error}\nThe gates run in new user, mount and network namespaces, and this host refuses them. "
                "See 'What the build needs' in docs/building.md."
            ) from error
