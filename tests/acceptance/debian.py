"""A minimal Debian host with no network, Python or compiler, in namespaces of its own. It needs root and debootstrap.

    with debian_host(tmp_path, carried={"/media/baton.deb": deb}) as host:
        host.run("dpkg -i /media/baton.deb")

The root is made once and cached. A host's changes lie over it in its folder, so using that folder again is a reboot.
"""

import contextlib
import os
import shlex
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil

from baton_build.cache import cached
from tests.harness import wait_for

SUITE = "bookworm"
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# With these gone, and /sys and /proc/sys read-only, nothing that boots here sets anything of the real machine's.
_LIMITED = [
    "setpriv",
    "--bounding-set=-sys_time,-sys_module,-sys_rawio,-syslog,-mknod,-audit_control,-audit_read,-mac_admin,-wake_alarm",
]
_REAPER = ["/bin/bash", "-c", "while :; do sleep 3600 & wait; done"]

_MOUNT = """
set -e
cd "$FOLDER"
mount -t overlay overlay -o "lowerdir=$BASE,upperdir=changes,workdir=work" root
cd root
mount -t proc proc proc
mount --bind -o ro proc/sys proc/sys
mount -t sysfs -o ro sysfs sys
mount -t cgroup2 -o "$CGROUP_MODE" cgroup2 sys/fs/cgroup
mount -t tmpfs -o mode=755 tmpfs run
mount -t tmpfs -o mode=755 tmpfs dev
for device in null zero full random urandom tty; do touch dev/$device; mount --bind /dev/$device dev/$device; done
mkdir dev/shm dev/pts
mount -t tmpfs tmpfs dev/shm
mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts
ln -s pts/ptmx dev/ptmx
ln -s /proc/self/fd dev/fd
ip link set lo up
"""


def minimal_root(*, systemd, suite=SUITE):
    """debootstrap's smallest variant, from the mirror that this machine's apt uses."""

    def make(folder):
        listing = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian"]
        mirrors = subprocess.check_output(listing, text=True).split()
        assert mirrors, "apt knows of no Debian mirror. Run `apt-get update` on a Debian machine."
        extras = ["--include=systemd,systemd-sysv,sudo"] * systemd
        subprocess.run(["debootstrap", "--variant=minbase", *extras, suite, folder, mirrors[0]], check=True)

    return cached("debian", suite + "-systemd-sudo" * systemd, make)


@dataclass(frozen=True)
class DebianHost:
    pid: int
    """Of its first process, as we see it."""

    def path(self, inside):
        """Where we can read or write a file of the host's. An absolute link on the way would lead out of it."""
        return Path(f"/proc/{self.pid}/root{inside}")

    def command(self, line, user="root"):
        """The words that run a shell line there, as a login would."""
        home = "/root" if user == "root" else f"/home/{user}"
        become = [] if user == "root" else [f"--reuid={user}", f"--regid={user}", "--init-groups"]
        enter = ["nsenter", f"--target={self.pid}", "--mount", "--pid", "--net", "--uts", "--ipc"]
        return [*enter, *_LIMITED, *become, "env", "-i", f"PATH={PATH}", f"HOME={home}", "bash", "-c", f"cd; {line}"]

    def run(self, line, *, user="root", check=True, input=""):
        """A finished shell line, which must have succeeded if `check`."""
        result = subprocess.run(self.command(line, user), input=input, capture_output=True, text=True, check=False)
        print(f"{user}$ {line}\n{result.stdout}{result.stderr}", end="")  # pytest shows it if the test failed
        assert "Traceback" not in result.stderr
        assert result.returncode == 0 or not check, result.stderr
        return result

    def start(self, line, *, user="root", **options):
        """A line that runs in the background, until the host ends at the latest."""
        return subprocess.Popen(self.command(line, user), stdin=subprocess.DEVNULL, **options)


@contextlib.contextmanager
def debian_host(folder, *, systemd=False, carried=None, suite=SUITE, network=None):
    """`carried` gives, for a path inside, the file or folder that appears there read-only. `systemd` really boots.

    `network` is a host of tests.network.harness, whose name and links this one then has.
    """
    for part in ("changes", "work", "root"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    script = [_MOUNT]
    for inside, outside in (carried or {}).items():
        point = shlex.quote(f".{inside}")
        make = f"mkdir -p {point}" if Path(outside).is_dir() else f'mkdir -p "$(dirname {point})"; touch {point}'
        script += [make, f"mount --bind -o ro {shlex.quote(str(Path(outside).resolve()))} {point}"]
    first = ["/usr/bin/env", "-i", "container=test", *(["/lib/systemd/systemd"] if systemd else _REAPER)]
    script += ["pivot_root . mnt", "umount -l /mnt", "touch /run/entered", f"exec {shlex.join([*_LIMITED, *first])}"]
    environment = {
        "PATH": PATH,
        "FOLDER": str(folder),
        "BASE": str(minimal_root(systemd=systemd, suite=suite)),
        "CGROUP_MODE": "rw" if systemd else "ro",
    }
    unshare = ["unshare", "--mount", "--pid", "--ipc", "--cgroup", "--fork", "--kill-child"]
    unshare = network.command(unshare) if network else [*unshare, "--net", "--uts"]
    with _own_cgroup() as group:
        joined = ["sh", "-c", 'echo 0 >"$0/cgroup.procs" && exec "$@"', group] if systemd else []
        command = [*joined, "setpriv", "--pdeathsig=KILL", *unshare, "bash", "-c", "\n".join(script)]
        with subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, start_new_session=True) as holder:
            try:
                host = wait_for(lambda: _entered(holder))
                if systemd:
                    wait_for(lambda: _has_booted(host))
                yield host
            finally:
                # The kernel ends every process of the namespace with its first, and `unshare` waits for that.
                for process in psutil.Process(holder.pid).children() if holder.poll() is None else ():
                    process.kill()


def _entered(holder):
    assert holder.poll() is None, "The host could not be entered. The reason is in the standard error."
    hosts = (DebianHost(child.pid) for child in psutil.Process(holder.pid).children())
    return next((host for host in hosts if host.path("/run/entered").exists()), None)


def _has_booted(host):
    state = subprocess.run(host.command("systemctl is-system-running --wait"), capture_output=True, check=False)
    return state.stdout.strip() in (b"running", b"degraded")


@contextlib.contextmanager
def _own_cgroup():
    """A booted systemd takes over the cgroup that it finds itself in."""
    mounted = next(each.mountpoint for each in psutil.disk_partitions(all=True) if each.fstype == "cgroup2")
    ours = Path("/proc/self/cgroup").read_text().rpartition("0::")[2].strip()
    group = tempfile.mkdtemp(prefix="baton-test-", dir=mounted + ours)
    try:
        yield group
    finally:
        for folder, _, _ in os.walk(group, topdown=False):
            Path(folder).rmdir()
