"""The standalone collector's routes, and its key."""

import hmac
import ssl
import time
from collections.abc import Iterator
from pathlib import Path

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route

from baton_agent.diagnostics.delivery import LARGEST_BATCH_BYTES, Intake
from baton_agent.diagnostics.pages import QUESTION, Page, Question, in_thread
from baton_agent.diagnostics.standalone.access import EVENTS, NODE_HEADER, PURPOSE, RECORDS, Right, pin_of, token_for
from baton_agent.diagnostics.store import Store
from baton_agent.durable import replace_file
from baton_agent.errors import BatonError
from baton_agent.mesh import certificates
from baton_agent.mesh.keys import KEY_BYTES, Key, is_signed, node_id

_LARGEST_QUESTION_BYTES = 32 << 20  # it has marks for every node


def identity(folder: Path) -> tuple[Key, ssl.SSLContext]:
    """Made at the first start, so that the addresses which were given out hold after a restart."""
    seed, pem = folder / "collector.key", folder / "collector.pem"
    if not seed.exists():
        replace_file(seed, Key.generate().seed)
        pem.unlink(missing_ok=True)
    if seed.stat().st_size != KEY_BYTES:
        raise BatonError(f"{seed} is damaged. Delete it, and give the collector's new addresses to the nodes.")
    key = Key(seed.read_bytes())
    if not pem.exists():
        certificate = certificates.certificate_pem(certificates.for_link(key, key.id, key.public, ()))
        replace_file(pem, certificates.key_pem(certificates.link_key(key)) + certificate)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    return key, context


def create_app(key: Key, store: Store) -> Starlette:
    intake = Intake(store)

    def require(request: Request, right: Right) -> None:
        given = request.headers.get("authorization", "").encode()
        if not hmac.compare_digest(given, f"Bearer {token_for(key, right)}".encode()):
            raise HTTPException(401, f"The collector refused the token. Give its address that starts baton-{right}-.")

    async def events(request: Request) -> Response:
        require(request, "send")
        node = _sender(request, key)
        receipt = await intake.take(await _body(request, LARGEST_BATCH_BYTES), node)
        return Response(receipt, media_type="application/json")

    async def records(request: Request) -> Response:
        require(request, "read")
        try:
            question = QUESTION.validate_json(await _body(request, _LARGEST_QUESTION_BYTES))
        except ValueError:
            raise HTTPException(400, "The collector cannot read the question. Run the same release on both.") from None
        return StreamingResponse(in_thread(_answer(store, question)), media_type="application/jsonl")

    routes = [Route(EVENTS, events, methods=["POST"]), Route(RECORDS, records, methods=["POST"])]
    return Starlette(routes=routes, exception_handlers={BatonError: _refusal, ClientDisconnect: _refusal})


def _answer(store: Store, question: Question) -> Iterator[bytes]:
    yield Page(clock_s=time.time()).line()
    yield from (page.line() for page in store.pages(question.query, question.after))


def _sender(request: Request, collector: Key) -> str:
    try:
        proof = bytes.fromhex(request.headers.get(NODE_HEADER, ""))
        if is_signed(proof[:KEY_BYTES], PURPOSE, pin_of(collector.public).encode(), proof[KEY_BYTES:]):
            return node_id(proof[:KEY_BYTES])
    except ValueError:
        pass
    raise HTTPException(401, "The sender did not prove which node it is.")


async def _body(request: Request, most_bytes: int) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > most_bytes:
            raise HTTPException(413, f"The collector takes {most_bytes:,} bytes at a time.")
    return bytes(body)


async def _refusal(request: Request, error: Exception) -> Response:
    return PlainTextResponse(str(error), 503)
