"""Access control: keeps out other users of the machine, and other sites in the user's browser."""

import secrets

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_LOOPBACK_NAMES = ("127.0.0.1", "localhost", "[::1]")
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src data: blob:; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
}


def _why_refused(request: Request, token: str) -> str | None:
    host = request.headers.get("host", "")
    name, _, port = host.rpartition(":")
    # A tunnel may end at any port. Any other host name is a site that points at loopback (DNS rebinding).
    if (name if port.isdigit() else host).lower() not in _LOOPBACK_NAMES:
        return "This server answers only as localhost. Reach it through an ssh tunnel."
    is_foreign = request.headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
    if is_foreign or request.headers.get("origin", f"http://{host}") != f"http://{host}":
        return "Requests from other sites are refused. Paste the address into the address bar."
    # The token is not a cookie, which a browser would also send to other users' servers on other ports.
    if not secrets.compare_digest(request.query_params.get("token", "").encode(), token.encode()):
        return (
            "The token is missing or wrong. Open the whole address that `trainmark serve` printed. "
            "Each start of the server makes a new token."
        )
    return None


class AccessControl:
    """Middleware that checks the host, origin and token of each request, and adds security headers."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                headers.setdefault("cache-control", "no-store")
            await send(message)

        if scope["type"] == "http":
            reason = _why_refused(Request(scope), self._token)
            await (PlainTextResponse(reason, 403) if reason else self._app)(scope, receive, send_with_headers)
