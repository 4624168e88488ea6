"""A local server that behaves as vast.ai's documentation says, and misbehaves as a test asks.

with Provider(clock) as provider:
    provider.faults["create"] = [AFTER_TAKING_EFFECT]   # for the next create
    provider.fates = ["offline"]                        # for the next instance
"""

import base64
import contextlib
import itertools
import json
import operator
import re
import secrets
import shutil
import threading
from collections import defaultdict
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

KEY = "account-key-" + "7" * 20
PAGE = 25
# The least time between two requests of a kind.
INTERVALS_S = {"create": 4.5, "destroy": 3, "show": 2, "list": 1}
_ROUTES = {
    "search": "POST /api/v0/bundles/",
    "create": r"PUT /api/v0/asks/(\d+)/",
    "list": "GET /api/v1/instances/",
    "show": r"GET /api/v0/instances/(\d+)/",
    "destroy": r"DELETE /api/v0/instances/(\d+)/",
    "admit": r"POST /api/v0/instances/(\d+)/ssh/",
    "logs": r"PUT /api/v0/instances/request_logs/(\d+)/",
    "result": r"GET /results/(\d+)",
    "package": "GET /package.tar",
}
_TESTS = {"eq": operator.eq, "gte": operator.ge, "lte": operator.le, "in": lambda value, values: value in values}
_NOT_FOUND = 404, {"success": False, "error": "not_found", "msg": "Instance not found"}


@dataclass(frozen=True)
class Fault:
    """An answer in place of the true one. With no status, the connection is dropped."""

    status: int | None
    body: object = "<html>Bad Gateway</html>"
    takes_effect: bool = False


BAD_GATEWAY = Fault(502)
AFTER_TAKING_EFFECT = Fault(502, takes_effect=True)


def offer(identifier, price, **fields):
    """`price` is without the disk."""
    card = {"gpu_name": "RTX 4090", "num_gpus": 1, "gpu_ram": 24564, "cuda_max_good": 13.0, "compute_cap": 890}
    prices = {"dph_base": price, "storage_cost": 0.12, "inet_down_cost": 0.01, "inet_up_cost": 0.005}
    host = {"machine_id": identifier, "cpu_arch": "amd64", "disk_space": 500, "duration": 1e6, "geolocation": "Oslo"}
    flags = {"verified": True, "rentable": True, "rented": False, "external": False}
    return {"id": identifier} | card | prices | host | flags | fields


@dataclass
class Rental:
    id: int
    order: dict
    offer: dict | None = None
    fate: str = "running"
    listed_from_s: float = 0
    looks: int = 0
    key: str = field(default_factory=lambda: secrets.token_hex(8))
    container: object = None

    @property
    def status(self):
        return [None, "loading", self.fate][min(self.looks, 2)]

    @property
    def settings(self):
        """As the start script would read them."""
        return base64.b64decode("".join(self.order["env"].values())).decode()

    @property
    def name(self):
        return re.findall("export BATON_NAME=(.*)", self.settings)[-1]

    def row(self):
        row = {"id": self.id, "label": self.order.get("label"), "actual_status": self.status}
        row |= {"status_msg": f"Said \x1b[2J\nof {self.id}", "extra_env": list(self.order.get("env", {}).items())}
        if self.container:
            # The direct way is given with a space after it, as real hosts do, and leads nowhere.
            direct = {"public_ipaddr": "127.0.0.1 ", "ports": {"22/tcp": [{"HostPort": str(self.container.shut_port)}]}}
            proxy = {"ssh_host": "127.0.0.1", "ssh_port": self.container.ssh_port}
            row |= direct | (proxy if "ssh_proxy" in self.order["runtype"].split() else {})
        return row


class Provider(contextlib.ExitStack):
    def __init__(self, clock, *, throttles=True):
        super().__init__()
        self.clock = clock
        self.offers = [offer(number, 0.2 + number / 100) for number in range(1, 11)]
        self.vanished = set()  # offers that a search shows, and that cannot be rented
        self.instances = {}
        self.created = []
        self.most_at_once = 0
        self.fates = []
        self.lags_s = []  # before each next instance can be seen
        self.faults = defaultdict(list)
        self.broken = {}  # a fault for every request of a kind
        self.before = {}  # a function to call at each request of a kind
        self.boot = None  # gives a rental its container
        self.package = None
        self.calls = []  # (kind, id) of each that took effect
        self.offences = []
        self._intervals_s = INTERVALS_S if throttles else {}
        self._last_s = {}
        self._ids = itertools.count(1000)
        self._results = {}
        self.lock = threading.RLock()
        self.port = self.listen(0)
        self.url = f"http://127.0.0.1:{self.port}"

    @property
    def environment(self):
        """With a proxy that is this server too, so that no mistake can reach the real service."""
        proxies = dict.fromkeys(("https_proxy", "HTTPS_PROXY"), self.url) | {"no_proxy": "", "NO_PROXY": ""}
        return {"VAST_URL": self.url, "VAST_API_KEY": KEY, **proxies}

    @property
    def ours(self):
        return [each for each in list(self.instances.values()) if each.offer]

    def add_strangers(self, labels):
        for label in labels:
            rental = Rental(next(self._ids), {"label": label}, looks=2)
            self.instances[rental.id] = rental

    def listen(self, port):
        """On the loopback of the calling thread's network."""
        server = ThreadingHTTPServer(("127.0.0.1", port), _Handler)
        server.provider = self
        self.callback(server.server_close)
        self.callback(server.shutdown)
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        return server.server_address[1]

    def answer(self, method, target, authorization, text):
        url = urlsplit(target)
        matches = ((kind, re.fullmatch(route, f"{method} {url.path}")) for kind, route in _ROUTES.items())
        kind, match = next((each for each in matches if each[1]), (None, None))
        if kind is None or KEY in target + text or (kind in ("result", "package") and authorization):
            self.offences.append(f"{method} {target}")
            return 400, {"msg": "offence"}
        identifier = int(match[1]) if match.groups() else None
        self.before.get(kind, lambda: None)()
        with self.lock:
            own = kind == "destroy" and identifier in self.instances and self.instances[identifier].key
            if kind not in ("result", "package") and authorization not in (f"Bearer {KEY}", own and f"Bearer {own}"):
                return 401, {"success": False, "error": "auth_error", "msg": f"Invalid {authorization}"}
            if self.clock.now_s() < self._last_s.get(kind, 0) + self._intervals_s.get(kind, 0):
                return 429, "API requests too frequent"
            self._last_s[kind] = self.clock.now_s()
            fault = self.faults[kind].pop(0) if self.faults[kind] else self.broken.get(kind)
            if not fault or fault.takes_effect:
                self.calls.append((kind, identifier))
                answer = getattr(self, f"_{kind}")(identifier, json.loads(text or "{}") | dict(parse_qsl(url.query)))
            return (fault.status, fault.body) if fault else answer

    def _search(self, _, query):
        disk_gb = query.get("allocated_storage", 8)
        priced = [each | {"dph_total": each["dph_base"] + each["storage_cost"] * disk_gb / 720} for each in self.offers]
        tests = [(name, *test) for name, given in query.items() if isinstance(given, dict) for test in given.items()]
        found = [each for each in priced if all(_TESTS[how](each[name], value) for name, how, value in tests)]
        return 200, {"offers": sorted(found, key=lambda each: each["dph_total"])[: query.get("limit", 64)]}

    def _create(self, identifier, order):
        taken = next((each for each in self.offers if each["id"] == identifier), None)
        self.offers = [each for each in self.offers if each is not taken]
        if taken is None or identifier in self.vanished:
            return 410, {"success": False, "error": "invalid_args", "msg": "error 410/3907: no_such_ask"}
        sizes = [len(name) + len(value) for name, value in order["env"].items()]
        if len(order["onstart"]) > 4096 or max(sizes) > 256 or sum(sizes) > 32768 or order["disk"] < 8:
            return 400, {"success": False, "error": "invalid_args", "msg": "too long"}
        rental = Rental(next(self._ids), order, taken, self.fates.pop(0) if self.fates else "running")
        rental.listed_from_s = self.clock.now_s() + (self.lags_s.pop(0) if self.lags_s else 0)
        self.instances[rental.id] = rental
        self.created.append(rental)
        self.most_at_once = max(self.most_at_once, len(self.ours))
        return 200, {"success": rental.fate != "stopped", "new_contract": rental.id, "instance_api_key": rental.key}

    def _visible(self):
        return {each.id: each for each in self.instances.values() if self.clock.now_s() >= each.listed_from_s}

    def _list(self, _, query):
        rest = [each for each in self._visible().values() if each.id > int(query.get("after_token", 0))]
        for rental in (page := rest[:PAGE]):
            rental.looks += 1
            if self.boot and rental.offer and rental.status == "running" and not rental.container:
                rental.container = self.boot(rental)
        token = str(page[-1].id) if rest[PAGE:] else None
        return 200, {"success": True, "instances": [each.row() for each in page], "next_token": token}

    def _show(self, identifier, _):
        rental = self._visible().get(identifier)
        return 200, {"instances": rental and rental.row()}

    def _destroy(self, identifier, _):
        if identifier not in self._visible():
            return _NOT_FOUND
        if not (rental := self.instances[identifier]).offer:
            self.offences.append(f"destroyed a stranger's {identifier}")
        if rental.container:
            rental.container.stop()
        del self.instances[identifier]
        return 200, {"success": True}

    def _admit(self, identifier, _):
        return (200, {"success": True}) if identifier in self.instances else _NOT_FOUND

    def _logs(self, identifier, order):
        if not (rental := self._visible().get(identifier)):
            return _NOT_FOUND
        source = "host" if order.get("daemon_logs") else "container"
        text = rental.container.log.read_text() if rental.container else f"{source} log of {identifier}\n"
        self._results[number := next(self._ids)] = iter([(403, "<Error>AccessDenied</Error>"), (200, text)])
        return 200, {"success": True, "result_url": f"{self.url}/results/{number}"}

    def _result(self, number, _):
        return next(self._results[number])

    def _package(self, *_):
        return 200, self.package


class _Handler(BaseHTTPRequestHandler):
    def respond(self):
        text = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        status, body = self.server.provider.answer(self.command, self.path, self.headers.get("Authorization"), text)
        if status is None:
            return
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.end_headers()
            if isinstance(body, Path):
                with body.open("rb") as file:
                    shutil.copyfileobj(file, self.wfile)
            else:
                self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    do_GET = do_PUT = do_POST = do_DELETE = do_CONNECT = respond

    def log_message(self, *_):
        pass
