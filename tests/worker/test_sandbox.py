import os
import subprocess
import sys

# Sockets are only created, never connected.
PROBE = """
import ctypes, os, socket, subprocess, sys, threading
from baton_worker import sandbox

def allowed(family, kind=socket.SOCK_STREAM):
    try:
        socket.socket(family, kind).close()
    except PermissionError:
        return False
    return True

if os.getuid() == 0:
    os.setuid(65534)
assert allowed(socket.AF_INET)
confined, seen = threading.Event(), []
older = threading.Thread(target=lambda: (confined.wait(), seen.append(allowed(socket.AF_INET))))
older.start()
sandbox.deny_network()
confined.set()
older.join()

assert seen == [False], "a thread that already existed escaped"
assert allowed(socket.AF_UNIX)
for family in (socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK, socket.AF_VSOCK):
    assert not allowed(family) and not allowed(family, socket.SOCK_DGRAM), family
if os.fork() == 0:
    os._exit(allowed(socket.AF_INET))
assert os.wait()[1] == 0, "a child escaped"
libc = ctypes.CDLL(None, use_errno=True)
assert libc.syscall(425, 1, ctypes.create_string_buffer(120)) == -1 and ctypes.get_errno() == 13, "io_uring"
print("confined as", os.getuid())
"""


def test_an_unprivileged_process_and_its_threads_and_children_get_only_unix_sockets():
    probe = subprocess.run([sys.executable, "-c", PROBE], capture_output=True, text=True, check=False)
    assert probe.stdout == f"confined as {os.getuid() or 65534}\n", probe.stderr


def test_a_worker_whose_agent_died_before_it_started_exits(tmp_path):
    command = [sys.executable, "-m", "baton_worker", "serve", "--parent", str(os.getppid())]
    worker = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert worker.returncode == 1
    assert "is gone" in worker.stderr
