"""`make acceptance`: what an operator does with the tar in dist/, on a host that has nothing but glibc."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from baton_build.archive import extract
from baton_build.emit import TOP_FOLDER
from baton_build.environment import tool_environment
from baton_build.recipe import CHECKOUT, read_recipe
from baton_build.sandbox import BareHost
from tests.acceptance.packages import artifact
from tests.models import SMOL, download
from tests.oracle import Oracle

MESSAGES = [{"role": "user", "content": "Explain how a relay race works."}]
MAX_TOKENS = 48

LOOK_AROUND = """
import ctypes, json, os, socket, sys
print(json.dumps({
    "root": sorted(os.listdir("/")),
    "glibc": os.confstr("CS_GNU_LIBC_VERSION"),
    "has Linux 5.3's pidfd_open": ctypes.CDLL(None).syscall(434, os.getpid(), 0) >= 0,
    "user": os.geteuid(),
    "capabilities": [line.split()[1] for line in open("/proc/self/status") if line.startswith("CapEff")],
    "interfaces": [name for _, name in socket.if_nameindex()],
    "reaches the builder": socket.socket().connect_ex(("127.0.0.1", int(sys.argv[1]))) == 0,
    "has user namespaces": ctypes.CDLL(None).unshare(os.CLONE_NEWUSER) == 0,
}))
"""


@pytest.fixture
def host(tmp_path):
    (tmp_path / "home").mkdir()
    return BareHost(tool_environment(read_recipe(), "toolchain"), tmp_path / "home")


def test_the_bare_host_has_an_old_glibc_and_kernel_and_no_tools_network_or_privilege(host):
    python = [*host.command(read_only={"/probe": Path(sys.prefix)}, writable={}), "/probe/bin/python", "-IS"]
    with socket.create_server(("127.0.0.1", 0)) as ours:
        seen = subprocess.check_output([*python, "-c", LOOK_AROUND, str(ours.getsockname()[1])])
    assert json.loads(seen) == {
        "root": ["dev", "lib64", "probe", "proc", "sys", "tmp"],
        "glibc": "glibc 2.28",
        "has Linux 5.3's pidfd_open": False,
        "user": 1000,
        "capabilities": ["0" * 16],
        "interfaces": ["lo"],
        "reaches the builder": False,
        "has user namespaces": False,
    }


def test_the_package_installs_and_streams_transformers_answer_from_three_slices(host, tmp_path):
    extract(host.toolchain, artifact(), tmp_path / "unpacked")
    installer = host.command(read_only={"/media": tmp_path / "unpacked"}, writable={})
    too_soon = subprocess.run([*installer, f"/media/{TOP_FOLDER}/baton", "serve"], capture_output=True, check=False)
    assert b"Run `baton install`" in too_soon.stderr
    subprocess.run([*installer, f"/media/{TOP_FOLDER}/baton", "install", "--prefix", "/tmp/my baton"], check=True)

    # The cache's files are links to elsewhere, so each is carried across by itself.
    carried = {f"/media/smol/{file.name}": file.resolve() for file in download(SMOL).iterdir() if file.is_file()}
    baton = [*host.command(read_only=carried, writable={}, share_network=True), "/tmp/my baton/bin/baton"]
    # The client needs Python, which the host must not have. So the two share a network of their own, and no files.
    client = [
        host.toolchain / "bin/bwrap",
        "--dev-bind",
        "/",
        "/",
        "--unshare-net",
        "--die-with-parent",
        sys.executable,
    ]
    request = json.dumps({"model": "smol", "messages": MESSAGES, "max_tokens": MAX_TOKENS, "temperature": 0})
    seen = json.loads(
        subprocess.check_output([*client, "-m", "tests.acceptance.client", request, *baton], cwd=CHECKOUT)
    )

    assert len({part["pid"] for part in seen["slices"]}) == 3
    assert len(seen["pieces"]) > MAX_TOKENS // 2
    assert "".join(seen["pieces"]) == Oracle(download(SMOL)).reply(MESSAGES, MAX_TOKENS)
