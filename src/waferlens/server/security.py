"""Token authentication, origin checks and request size limits."""

import ipaddress
import secrets
from urllib.parse import quote, unquote, urlsplit

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_TOKEN_COOKIE = "waferlens"
_MAX_JSON_BYTES = 1 << 20
_SECURITY_HEADERS = [
    (b"content-security-policy", b"default-src 'self'; frame-ancestors 'none'; form-action 'self'; base-uri 'none'"),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"same-origin"),
    (b"cross-origin-resource-policy", b"same-origin"),
]
_SIGN_IN_PAGE = (
    '<!doctype html><title>WaferLens</title><form><label>Token <input name="token" type="password"></label></form>'
)


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


class SecurityMiddleware:
    def __init__(self, app: ASGIApp, token: str | None, max_upload_bytes: int) -> None:
        self._app = app
        self._token = token
        self._max_upload_bytes = max_upload_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request = Request(scope)
        max_bytes = self._max_upload_bytes if scope["path"] == "/api/inspect" else _MAX_JSON_BYTES
        size_message = f"The request exceeds the size limit of {max_bytes / 2**20:g} MB."
        received_bytes = 0

        async def receive_with_size_limit() -> Message:  # a chunked request has no Content-Length
            nonlocal received_bytes
            message = await receive()
            received_bytes += len(message.get("body", b""))
            if received_bytes > max_bytes:
                raise HTTPException(413, size_message)
            return message

        async def send_with_security_headers(message: Message) -> None:
            if "headers" in message:
                message = {**message, "headers": [*message["headers"], *_SECURITY_HEADERS]}
            await send(message)

        early_response = self._check_access(request)
        if early_response is None and int(request.headers.get("content-length", 0)) > max_bytes:
            early_response = JSONResponse({"detail": size_message}, 413)
        handler = early_response or self._app
        await handler(scope, receive_with_size_limit, send_with_security_headers)

    def _check_access(self, request: Request) -> Response | None:
        """Return a rejection or the sign-in redirect, or None if the request may proceed."""
        is_page_request = request.method == "GET" and request.scope["path"] == "/"
        host = request.headers.get("host", "")
        origin = request.headers.get("origin")
        try:
            hostname = urlsplit(f"//{host}").hostname
            is_cross_origin = origin is not None and urlsplit(origin).netloc != host
        except ValueError:
            hostname = None
            is_cross_origin = True
        is_from_other_site = request.headers.get("sec-fetch-site") in ("cross-site", "same-site")
        if is_cross_origin or (is_from_other_site and not is_page_request):  # other sites may link to the page
            return JSONResponse({"detail": "Requests from other websites are not allowed."}, 403)
        if self._token is not None:
            return _check_authentication(request, self._token, is_page_request)
        # Prevents DNS rebinding: a site whose name resolves to this computer would pass the origin check.
        if not is_loopback(hostname):
            return JSONResponse({"detail": "Connect through localhost, or start the server with --token."}, 403)
        return None


def _check_authentication(request: Request, token: str, is_page_request: bool) -> Response | None:
    if is_page_request and _is_valid_token(request.query_params.get("token", ""), token):
        response = RedirectResponse("/", 303)
        response.set_cookie(_TOKEN_COOKIE, quote(token, ""), httponly=True, samesite="lax")
        return response
    bearer_token = request.headers.get("authorization", "").partition(" ")[2]
    request_token = bearer_token or unquote(request.cookies.get(_TOKEN_COOKIE, ""))
    if _is_valid_token(request_token, token) or request.scope["path"] == "/health":
        return None
    if is_page_request:
        return HTMLResponse(_SIGN_IN_PAGE, 401)
    detail = "The token is missing or wrong. Send it as `Authorization: Bearer TOKEN`."
    return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})


def _is_valid_token(candidate: str, expected: str) -> bool:
    return secrets.compare_digest(candidate.encode(errors="replace"), expected.encode())
