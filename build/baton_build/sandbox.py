"""A bare host to try the package on: the oldest supported glibc and nothing else, with no network and no root."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from baton_build.shell import BuildError, run

GLIBC_LIBRARIES = "x86_64-conda-linux-gnu/sysroot/lib64"
USER_ID = "1000"


@dataclass(frozen=True)
class BareHost:
    toolchain: Path
    scratch: Path
    """Appears as /tmp, which is also the user's home."""

    def command(
        self, *, read_only: Mapping[str, Path], writable: Mapping[str, Path], share_network: bool = False
    ) -> list[str | Path]:
        """The words to put before a program. Each mapping gives, for a path inside, the folder that appears there."""
        words: list[str | Path] = [self.toolchain / "bin/bwrap", "--unshare-all", "--die-with-parent"]
        words += ["--share-net"] if share_network else []
        words += ["--unshare-user", "--uid", USER_ID, "--gid", USER_ID, "--cap-drop", "ALL"]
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
