"""Runs a rental's start script as its host would: as root, in namespaces, beside a real sshd.

The container sees this machine's programs, read-only, and its own /root, /usr/local, /tmp and /run. Its network is its
own too, and there the provider answers on loopback. The provider's ssh proxy is a port on our side.
"""

import contextlib
import os
import shutil
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from tests.harness import wait_for
from tests.network.harness import Namespace

# All that the start script may count on.
PROGRAMS = ("base64", "cat", "curl", "date", "head", "mkdir", "mv", "rm", "sha256sum", "sleep", "tar", "tee", "touch")

_ENTER = """
set -e
cd "$0"
mount --bind root /root
mount --bind local /usr/local
mount --bind tmp /tmp
mount -t tmpfs -o mode=755 tmpfs /run
mkdir /run/sshd
cd /
mount -o remount,bind,ro /
touch /run/entered
PATH=/usr/local/image exec "$1" /root/onstart.sh
"""
_SSHD = ["/usr/sbin/sshd", "-i", "-f", os.devnull, "-h", "/root/host-key", "-oUsePAM=no", "-oAcceptEnv=*"]
_SSHD += ["-oKexAlgorithms=curve25519-sha256"]  # the cheapest


class Hosts(contextlib.ExitStack):
    """Gives the provider's rentals containers. `place(name)` gives each its network, which by default is empty."""

    def __init__(self, provider, network, folder, place=None):
        super().__init__()
        self.provider, self.folder = provider, folder
        self.place = place or (lambda name: Namespace(network, name))
        self.shell = "/bin/sh"
        self.withheld = ()  # variables
        # A process of the network's dies with the thread that started it, so all start from one that lasts.
        self.starter = self.enter_context(ThreadPoolExecutor(1))
        provider.boot = lambda rental: self.starter.submit(Container, self, rental).result()


class Container:
    def __init__(self, hosts, rental):
        self._hosts, self._rental = hosts, rental
        self.folder = hosts.folder / f"container-{rental.id}"
        self.log = self.folder / "log"
        for name in ("root", "local/image", "tmp"):
            (self.folder / name).mkdir(parents=True)
        for program in PROGRAMS:
            (self.folder / "local/image" / program).symlink_to(shutil.which(program, path=os.defpath))
        (self.folder / "root/onstart.sh").write_text(rental.order["onstart"])
        (self.folder / "root/.bashrc").write_text("echo Welcome. Have fun!\n")
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.folder / "root/host-key"], check=True)
        self._place = hosts.place(f"host-{rental.id}")
        with ThreadPoolExecutor(1) as visitor:
            visitor.submit(self._bring_provider).result()
        self._start()
        hosts.callback(self.stop)
        (shut := hosts.enter_context(socket.socket())).bind(("127.0.0.1", 0))
        proxy = hosts.enter_context(socket.create_server(("127.0.0.1", 0)))
        hosts.callback(proxy.shutdown, socket.SHUT_RDWR)
        self.shut_port, self.ssh_port = shut.getsockname()[1], proxy.getsockname()[1]
        threading.Thread(target=self._serve_ssh, args=[proxy], daemon=True).start()

    def restart(self):
        with self._hosts.provider.lock:  # or it might be destroyed while half started
            self.stop()
            self._hosts.starter.submit(self._start).result()

    def stop(self):
        """The kernel ends every process of the container with its first."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self._first.kill()
        self._holder.wait()

    def command_lines(self):
        lines = []
        for process in self._first.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                lines.append(" ".join(process.cmdline()))
        return lines

    def _bring_provider(self):
        with Path(f"/proc/{self._place.pid}/ns/net").open() as network:
            os.setns(network, os.CLONE_NEWNET)
        self._hosts.provider.listen(self._hosts.provider.port)

    def _start(self):
        rental, hosts = self._rental, self._hosts
        variables = rental.order["env"] | {"CONTAINER_ID": rental.id, "CONTAINER_API_KEY": rental.key}
        environment = {name: str(value) for name, value in variables.items() if name not in hosts.withheld}
        unshare = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        enter = self._place.command([*unshare, "sh", "-c", _ENTER, self.folder, hosts.shell])
        with self.log.open("a") as log:
            self._holder = subprocess.Popen(
                ["setpriv", "--pdeathsig=KILL", *enter],
                env=environment | {"PATH": os.defpath},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._first = wait_for(self._entered)

    def _entered(self):
        assert self._holder.poll() is None, self.log.read_text()
        children = psutil.Process(self._holder.pid).children()
        return next((each for each in children if Path(f"/proc/{each.pid}/root/run/entered").exists()), None)

    def _serve_ssh(self, proxy):
        with contextlib.suppress(OSError):
            while connection := proxy.accept()[0]:
                with connection:
                    if self._holder.poll() is None:
                        enter = ["nsenter", f"--target={self._first.pid}", "--mount", "--pid", "--net", "--uts"]
                        sshd = subprocess.Popen([*enter, *_SSHD], stdin=connection, stdout=connection, env={})
                        threading.Thread(target=sshd.wait, daemon=True).start()
