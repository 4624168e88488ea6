"""What the extractor's process can do once it is confined. Each attempt is on something that the test made."""

import json
import socket
import subprocess
import sys

import pytest

from baton_agent.node.folder import socket_address

PROBE = """
import ctypes, json, mmap, os, resource, socket, sys
from baton_worker.documents.job import confine

is_confined, victim = sys.argv[1] == "confined", int(sys.argv[2])
libc = ctypes.CDLL(None, use_errno=True)
made_before = socket.socket(socket.AF_UNIX)

def call(*arguments):
    if libc.syscall(*map(ctypes.c_long, arguments)) < 0:
        raise OSError(ctypes.get_errno(), "")

attempts = {
    "read a key": lambda: open("key").read(),
    "find a key": lambda: os.stat("key"),
    "list a folder": lambda: os.listdir("."),
    "make a file": lambda: open("new", "w"),
    "delete a file": lambda: os.unlink("spare"),
    "make a Unix socket": lambda: socket.socket(socket.AF_UNIX),
    "make an internet socket": lambda: socket.socket(socket.AF_INET),
    "connect": lambda: made_before.connect("control.sock"),
    "signal": lambda: os.kill(victim, 0),
    "read another's environment": lambda: open(f"/proc/{victim}/environ"),
    "read another's memory": lambda: call(310, victim, 0, 0, 0, 0, 0),
    "trace": lambda: call(101, 0x4206, victim, 0, 0),  # PTRACE_SEIZE
    "fork": lambda: os.fork() or os._exit(0),
    "start a program": lambda: os.execv("./absent", ["absent"]),
    "lift a limit": lambda: resource.setrlimit(resource.RLIMIT_CPU, (-1, -1)),
    "take 3 GB": lambda: mmap.mmap(-1, 3 * 10**9, mmap.MAP_PRIVATE, mmap.PROT_READ),
}
if is_confined:
    confine()
errors = {}
for name, attempt in attempts.items():
    try:
        attempt()
        errors[name] = 0
    except OSError as error:
        errors[name] = error.errno
print(json.dumps(errors), flush=True)
sys.stdin.read()
os._exit(0)
"""
DENIED, NO_MEMORY = 13, 12


@pytest.fixture
def probe(tmp_path):
    """Gives each attempt's errno, and the process's status."""

    def probe(mode):
        (tmp_path / "key").write_text("secret"), (tmp_path / "spare").touch()
        command = [sys.executable, "-c", PROBE, mode, str(victim.pid)]
        with subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            errors = json.loads(process.stdout.readline())
            with open(f"/proc/{process.pid}/status") as status, open(f"/proc/{process.pid}/stat") as stat:  # noqa: PTH123
                return errors, status.read(), int(stat.read().split()[18])

    with (
        socket.socket(socket.AF_UNIX) as listener,
        socket_address(tmp_path / "control.sock") as address,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as victim,
    ):
        listener.bind(address), listener.listen()
        yield probe


def test_the_extractor_can_reach_no_file_socket_program_or_process(probe):
    errors, status, niceness = probe("confined")
    assert errors == dict.fromkeys(errors, DENIED) | {"take 3 GB": NO_MEMORY}
    assert "CapEff:\t0000000000000000" in status
    assert niceness >= 10


def test_it_is_the_confinement_that_denies_them(probe):
    errors, *_ = probe("free")
    assert not {DENIED, NO_MEMORY} & set(errors.values())
