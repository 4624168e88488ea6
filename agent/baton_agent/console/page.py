"""The console's page, which holds no data.

A browser cannot send a key when it fetches a page, a script or a style sheet. So all of them travel in one response,
which is also the body of the refusal that a request with no key gets. The page then asks for the key.
"""

import base64
import functools
import json
import secrets
from importlib import resources
from string import Template

from starlette.responses import HTMLResponse
from starlette.types import Scope

_PATHS = frozenset({"/", "/console", "/console/"})
_POLICY = (
    "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; img-src data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    # With these, the browser refuses every way of turning a string into markup.
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {"Cache-Control": "no-store", "Referrer-Policy": "no-referrer", "X-Content-Type-Options": "nosniff"}


def is_page(scope: Scope) -> bool:
    return scope["method"] == "GET" and scope["path"] in _PATHS


def page(status: int = 200) -> HTMLResponse:
    """With 401 it asks for a key. With 403, which is a compute node's, it says where the console is."""
    templates, parts = _read()
    nonce = secrets.token_urlsafe()
    headers = _HEADERS | {"Content-Security-Policy": _POLICY.format(nonce=nonce)}
    text = templates["elsewhere.html" if status == 403 else "index.html"].substitute(parts, nonce=nonce)
    return HTMLResponse(text, status, headers | ({"WWW-Authenticate": "Bearer"} if status == 401 else {}))


@functools.cache
def _read() -> tuple[dict[str, Template], dict[str, str]]:
    """Modules import each other as `console/NAME.js`, and inherit the nonce of the script that imports the first."""
    folder = resources.files("baton_agent.console") / "static"
    files = {file.name: file.read_bytes() for file in folder.iterdir()}
    modules = {f"console/{name}": _as_url("text/javascript", files[name]) for name in files if name.endswith(".js")}
    parts = {
        "imports": json.dumps({"imports": modules}),
        "style": b"".join(files[name] for name in sorted(files) if name.endswith(".css")).decode(),
        "icon": _as_url("image/svg+xml", files["icon.svg"]),
    }
    return {name: Template(files[name].decode()) for name in files if name.endswith(".html")}, parts


def _as_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
