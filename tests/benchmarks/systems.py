"""The things being compared. Each is a description, and `running` makes a `Server` of it."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import urlsplit

import psutil
from transformers import AutoConfig

from tests.benchmarks.client import Server
from tests.benchmarks.peer_build import cpu_field, program
from tests.gguf_models import convert
from tests.harness import wait_for
from tests.models import download
from tests.network.agents import Machine, joined
from tests.network.harness import Network, Shape, obstacle

CORES = sorted(os.sched_getaffinity(0))
# For each request, on every system.
CONTEXT = 1024
START_LIMIT_S = 300
# Whichever llama.cpp runs faster on this CPU.
SIXTEEN_BITS = "bf16" if "avx512_bf16" in cpu_field("flags").split() else "f16"


@dataclass(frozen=True)
class Place:
    """Where one node runs."""

    cores: tuple
    host: object = None

    def command(self, arguments):
        pinned = ["taskset", "--cpu-list", ",".join(map(str, self.cores)), *map(str, arguments)]
        return ["setpriv", "--pdeathsig", "KILL", *(self.host.command(pinned) if self.host else pinned)]

    @property
    def address(self):
        return self.host.address if self.host else "127.0.0.1"

    @property
    def network_pid(self):
        return self.host.pid if self.host else None


@dataclass(frozen=True)
class Layout:
    nodes: int = 1
    one_core_each: bool = False
    round_trip_ms: int = 0

    @contextlib.contextmanager
    def places(self):
        if self.one_core_each:
            assert len(CORES) >= self.nodes, f"it needs {self.nodes} cores"
            yield [Place((core,)) for core in CORES[: self.nodes]]
        elif self.round_trip_ms:
            assert not (reason := obstacle()), reason
            # There and back between two hosts, a packet crosses four wires, be it UDP or TCP.
            shape = Shape(delay_ms=self.round_trip_ms / 4)
            with Network() as network:
                yield [Place(tuple(CORES), network.host(f"n{number}", shape=shape)) for number in range(self.nodes)]
        else:
            yield [Place(tuple(CORES))] * self.nodes


@dataclass(frozen=True)
class Baton:
    repository: str
    quantisation: str | None = None
    name: str = "Baton"
    flags: tuple = ()
    draft: str | None = None
    context: int = CONTEXT
    layout: Layout = Layout()
    is_peer = False

    def deploy_arguments(self):
        slices = ("--slices", self.layout.nodes) if self.layout.nodes > 1 else ()
        draft = ("--draft", "draft") if self.draft else ()
        return ("deploy", "model", "--context", self.context, *slices, *draft, *self.flags)

    @contextlib.contextmanager
    def running(self, options):
        def path(repository):
            repository = options.model(repository)
            return convert(repository, self.quantisation) if self.quantisation else download(repository)

        own = _owner()
        with tempfile.TemporaryDirectory(prefix="baton-") as folder, self.layout.places() as places:
            machines = [Machine(folder, f"n{number}", place.host) for number, place in enumerate(places)]
            for machine, place in zip(machines, places, strict=True):
                machine.baton = place.command(options.baton)
            first = machines[0]
            with joined(machines) if len(machines) > 1 else first.running():
                first.run("import", path(self.repository), "--name", "model")
                if self.draft:
                    first.run("import", path(self.draft), "--name", "draft")
                first.run(*self.deploy_arguments())
                assert len({part["node"] for part in first.deployment()["slices"]}) == len(machines)
                yield own(
                    Server(urlsplit(first.url).port, key=first.key, network_pid=places[0].network_pid, node=first)
                )


@dataclass(frozen=True)
class Transformers:
    repository: str
    name: str = "transformers"
    is_peer = True

    def running(self, options):
        model, port = download(options.model(self.repository)), _free_port()
        return _python_server(Server(port), "tests.benchmarks.transformers_server", model, port)


@dataclass(frozen=True)
class LlamaCppPython:
    """It answers one request at a time, and gives `usage` only if it does not stream."""

    repository: str
    quantisation: str
    name: str = "llama_cpp.server"
    is_peer = True

    def running(self, options):
        port = _free_port()
        settings = {
            "model": convert(options.model(self.repository), self.quantisation),
            "host": "127.0.0.1",
            "port": port,
            "n_ctx": CONTEXT,
            "n_threads": len(CORES),
            "n_threads_batch": len(CORES),
            "flash_attn": True,
            "logits_all": False,
            "interrupt_requests": False,
            "verbose": False,
        }
        flags = (f"--{name}={value}" for name, value in settings.items())
        return _python_server(Server(port, streams=False), "tests.benchmarks.llama_cpp_server", *flags)


@dataclass(frozen=True)
class LlamaServer:
    """On several nodes, the first runs llama-server and its own share of the layers, and the rest are RPC servers."""

    repository: str
    quantisation: str = SIXTEEN_BITS
    name: str = "llama-server"
    flags: tuple = ()
    draft: str | None = None
    context: int = CONTEXT
    slots: int = 8
    layout: Layout = Layout()
    is_peer = True

    @contextlib.contextmanager
    def running(self, options):
        repository, port = options.model(self.repository), _free_port()
        command = [program("llama-server"), "--model", convert(repository, self.quantisation), "--port", port]
        # Copying idle slots to its second cache would cost it time, and no row could gain by it.
        command += ["--parallel", self.slots, "--ctx-size", self.slots * self.context, "--cache-ram", 0, "--offline"]
        if self.draft:
            command += ["--spec-type", "draft-simple", "--model-draft", convert(self.draft, self.quantisation)]
        own = _owner()
        with self.layout.places() as (first, *others), contextlib.ExitStack() as stack:
            if others:
                layers = AutoConfig.from_pretrained(download(repository)).num_hidden_layers
                addresses = [stack.enter_context(_rpc_server(place)) for place in others]
                # It counts the head as one more layer.
                remote = layers * len(others) // self.layout.nodes + 1
                command += ["--rpc", ",".join(addresses), "--gpu-layers", remote, "--fit", "off"]
            server = Server(port, network_pid=first.network_pid)
            stack.enter_context(_process(first, [*command, "--threads", len(first.cores), *self.flags], server.is_up))
            yield own(server)


@contextlib.contextmanager
def _rpc_server(place):
    port = _free_port()

    def listens():
        return f":{port} " in subprocess.check_output(place.command(["ss", "-Htln"]), text=True)

    command = [program("ggml-rpc-server"), "--host", place.address, "--port", port, "--threads", len(place.cores)]
    with _process(place, command, listens):
        yield f"{place.address}:{port}"


@contextlib.contextmanager
def _python_server(server, module, *arguments):
    own = _owner()
    with _process(Place(tuple(CORES)), [sys.executable, "-m", module, *arguments], server.is_up):
        yield own(server)


@contextlib.contextmanager
def _process(place, command, is_ready):
    def ready():
        if process.poll() is not None:
            log.seek(0)
            raise RuntimeError(f"{Path(command[0]).name} exited with {process.returncode}: {log.read()[-250:]}")
        return is_ready()

    with (
        tempfile.TemporaryFile("a+", errors="replace") as log,
        subprocess.Popen(place.command(command), stdin=subprocess.DEVNULL, stdout=log, stderr=log) as process,
    ):
        try:
            wait_for(ready, START_LIMIT_S)
            yield
        finally:
            process.kill()


def _owner():
    """A function that marks, as a server's own, the processes started since now: its nodes, and their wires."""
    before = set(psutil.Process().children())
    return lambda server: replace(server, processes=tuple(set(psutil.Process().children()) - before))


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
