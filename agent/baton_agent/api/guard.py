"""Who may use the API, with how many requests at once, and until when."""

import asyncio
import contextlib
import json
import logging

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from baton_agent.api.caller import ADMIN, identified
from baton_agent.api.errors import ApiError
from baton_agent.console.page import is_page, page
from baton_agent.errors import COMPUTE_ONLY
from baton_agent.keys.ledger import Key, digest_of
from baton_agent.keys.service import Keys

log = logging.getLogger(__name__)

# A client that vanishes without a word in mid-upload would otherwise count against its key for ever.
BODY_SILENCE_S = 60.0
_LAST_WORDS_S = 3.0

_UNKNOWN = "The API key is missing or wrong. `baton key` prints it; send it as `Authorization: Bearer`."
_REVOKED = "This API key was revoked. Ask the cluster's operator for another."


class RequireKey:
    """Guards every route but `GET /health`. A compute node has no keys, and refuses even that, for balancers' sake."""

    def __init__(self, app: ASGIApp, keys: Keys | None) -> None:
        self._app = app
        self._keys = keys
        self._in_flight: dict[str, set[_Flight]] = {}  # by the key's digest
        if keys:
            keys.keyring.watchers.append(lambda: self._end_revoked(keys))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._keys and (scope["method"], scope["path"]) == ("GET", "/health"):
            return await self._app(scope, receive, send)
        try:
            key, peers = await self._admit(Headers(scope=scope).get("authorization", ""))
        except ApiError as refusal:
            response: Response = refusal.response()
            if response.status_code in (401, 403) and is_page(scope):
                response = page(response.status_code)
            return await response(scope, receive, send)
        caller = key.id if key.name else ADMIN
        return await _Flight(peers, receive, send).run(identified(self._app, caller), scope)

    async def _admit(self, authorization: str) -> tuple[Key, set["_Flight"]]:
        """The key, and its requests in flight. Only digests are compared, so the time taken tells nothing of a key."""
        if self._keys is None:
            raise ApiError(403, COMPUTE_ONLY)
        scheme, _, offered = authorization.partition(" ")
        if scheme.lower() != "bearer":
            raise _unauthorised(_UNKNOWN)
        await self._keys.caught_up.wait()
        ledger, digest = self._keys.ledger, digest_of(offered.strip().encode())
        if (key := ledger.accepted(digest)) is None:
            raise _unauthorised(_REVOKED if digest in ledger.revoked else _UNKNOWN)
        if len(peers := self._in_flight.setdefault(digest, set())) >= key.max_in_flight:
            message = f"This key is at its limit of {key.max_in_flight} requests in flight. Try again when one ends."
            raise ApiError(429, message, code="rate_limit_exceeded", headers={"Retry-After": "1"})
        return key, peers

    def _end_revoked(self, keys: Keys) -> None:
        for digest in [digest for digest in self._in_flight if not keys.ledger.accepted(digest)]:
            for flight in self._in_flight.pop(digest):
                flight.cut_off()


class _Flight:
    """A request. It is one of `peers` from its headers to the last byte of its response, however it ends."""

    def __init__(self, peers: set["_Flight"], receive: Receive, send: Send) -> None:
        self._peers, self._receive, self._send = peers, receive, send
        self._permit = asyncio.timeout(None)
        self._expects_body = True
        self._start: Message | None = None

    def cut_off(self) -> None:
        self._permit.reschedule(0)

    async def run(self, app: ASGIApp, scope: Scope) -> None:
        try:
            async with self._permit:
                self._peers.add(self)
                await app(scope, self._receive_in_time, self._send_and_note)
        except TimeoutError:
            if not self._permit.expired():
                raise
            with contextlib.suppress(TimeoutError):  # the client may not be reading
                async with asyncio.timeout(_LAST_WORDS_S):
                    await self._tell_of_revocation(scope)
        finally:
            self._peers.discard(self)

    async def _receive_in_time(self) -> Message:
        try:
            async with asyncio.timeout(BODY_SILENCE_S if self._expects_body else None):
                message = await self._receive()
        except TimeoutError:
            words = f"No more of the request's body came for {BODY_SILENCE_S:g} s."
            raise ApiError(408, words, headers={"Connection": "close"}) from None
        self._expects_body = message.get("more_body", False)
        return message

    async def _send_and_note(self, message: Message) -> None:
        await self._send(message)
        if message["type"] == "http.response.start":
            self._start = message
        elif not message.get("more_body"):
            self._peers.discard(self)  # at once, since its client may send the next before this one has unwound

    async def _tell_of_revocation(self, scope: Scope) -> None:
        """A download has no place for an error. It is left short of its length, and the server hangs up."""
        error = _unauthorised(_REVOKED)
        if self not in self._peers:
            return  # it was complete
        if self._start is None:
            await error.response()(scope, self._receive, self._send)
        elif Headers(raw=self._start["headers"]).get("content-type", "").startswith("text/event-stream"):
            await self._send({"type": "http.response.body", "body": f"data: {json.dumps(error.body)}\n\n".encode()})
        else:
            log.info("A download was cut off, because its key was revoked.")


def _unauthorised(message: str) -> ApiError:
    return ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
