"""Talks to a standalone collector. It blocks, and needs neither an event loop nor a mesh."""

import contextlib
import http.client
import logging
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Mapping

from baton_agent.diagnostics import echo
from baton_agent.diagnostics.delivery import GREETING, LINGER_S, PATIENCE_S, RECEIPT, RETRY_S, ClockSample, unsent
from baton_agent.diagnostics.events import STANDALONE, EchoTried
from baton_agent.diagnostics.keeper import Keeper
from baton_agent.diagnostics.pages import PAGE, QUESTION, Page, Question
from baton_agent.diagnostics.query import Marks
from baton_agent.diagnostics.standalone.access import EVENTS, NODE_HEADER, PURPOSE, RECORDS, Access, pin_of
from baton_agent.errors import BatonError
from baton_agent.mesh import certificates
from baton_agent.mesh.keys import Key

log = logging.getLogger(__name__)

_LONGEST_RETRY_S = 8.0


class _Connection(http.client.HTTPSConnection):
    """It heeds no proxy, and says nothing until the other end has proved to hold the pinned key."""

    auto_open = False

    def __init__(self, access: Access) -> None:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # the pin stands in for both
        super().__init__(access.address.host, access.address.port, timeout=PATIENCE_S, context=context)
        self._access = access

    def connect(self) -> None:
        super().connect()
        with contextlib.suppress(ValueError):  # another kind of key
            certificate = self.sock.getpeercert(binary_form=True) or b""
            if pin_of(certificates.public_key(certificate)) == self._access.pin:
                return
        raise BatonError(
            f"What answers at {self._access.address} is not the collector that gave out this address. "
            "Copy the address again from `baton collector`."
        )

    def post(self, route: str, body: bytes, headers: Mapping[str, str]) -> http.client.HTTPResponse:
        self.request("POST", route, body, {"Authorization": f"Bearer {self._access.token}", **headers})
        if (response := self.getresponse()).status != http.HTTPStatus.OK:
            raise BatonError(response.read(1000).decode(errors="replace"))
        return response


@contextlib.contextmanager
def _connected(access: Access) -> Iterator[_Connection]:
    try:
        with contextlib.closing(_Connection(access)) as connection:
            connection.connect()
            yield connection
    except (OSError, http.client.HTTPException, ValueError) as error:
        cause = error.strerror or error if isinstance(error, OSError) else "its answer broke off"
        raise BatonError(
            f"The collector at {access.address} does not answer: {cause}. "
            "Check that `baton collector` runs there, and that TCP can pass to that port."
        ) from error


def pages(access: Access, question: Question) -> Iterator[Page]:
    with _connected(access) as connection:
        yield from map(PAGE.validate_json, connection.post(RECORDS, QUESTION.dump_json(question), {}))


class Sender:
    """Delivers a node's records, from a thread of its own."""

    def __init__(self, access: Access, key: Key, keeper: Keeper, on_sample: Callable[[ClockSample], None]) -> None:
        self._access = access
        self._keeper = keeper
        self._on_sample = on_sample
        self._headers = {NODE_HEADER: (key.public + key.sign(PURPOSE, access.pin.encode())).hex()}
        self._due = threading.Event()
        self._closing = threading.Event()
        self._trouble: str | None = None
        self._retry_s = RETRY_S
        keeper.watch(self._due.set)
        self._thread = threading.Thread(target=self._run, name="collector", daemon=True)
        self._thread.start()
        threading.Thread(target=self._try_echo, daemon=True).start()

    def close(self, timeout_s: float) -> None:
        """Makes one last delivery, if that takes no longer."""
        self._closing.set()
        self._due.set()
        self._thread.join(timeout_s)

    def _try_echo(self) -> None:
        self._keeper.journal.record(EchoTried(str(self._access.address), echo.ping(self._access.address)))

    def _run(self) -> None:
        while True:
            is_last_try = self._closing.is_set()
            try:
                with _connected(self._access) as connection:
                    self._deliver(connection)
                return
            except BatonError as error:
                if is_last_try:
                    return
                if self._trouble is None:
                    log.warning("%s Events are held for it.", error)
                self._trouble = str(error)
            self._closing.wait(self._retry_s)
            self._retry_s = min(2 * self._retry_s, _LONGEST_RETRY_S)

    def _deliver(self, connection: _Connection) -> None:
        marks = self._send(connection, GREETING)
        while True:
            self._due.clear()
            is_last = self._closing.is_set()
            for batch in unsent(self._keeper, marks):
                self._send(connection, batch)
            self._trouble, self._retry_s = None, RETRY_S
            if is_last:
                return
            self._due.wait()
            self._closing.wait(LINGER_S)

    def _send(self, connection: _Connection, batch: bytes) -> Marks:
        sent_s = time.time()
        receipt = RECEIPT.validate_json(connection.post(EVENTS, batch, self._headers).read())
        self._on_sample(ClockSample.of(STANDALONE, sent_s, receipt, time.time()))
        return receipt.marks
