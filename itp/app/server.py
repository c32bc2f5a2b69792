"""The server of both the page and the service: its configuration, its security middleware and uvicorn."""

import errno
import ipaddress
import re
import secrets
import socket
import threading
import webbrowser
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from urllib.parse import parse_qs, quote

from itp.errors import ErrorCode, InputError, needs_extra

with needs_extra("app"):
    import uvicorn
    from starlette.datastructures import MutableHeaders
    from starlette.middleware.cors import CORSMiddleware
    from starlette.requests import HTTPConnection
    from starlette.responses import JSONResponse, RedirectResponse, Response
    from starlette.types import ASGIApp, Message, Receive, Scope, Send

SHUTDOWN_TIMEOUT_SECONDS = 10  # for in-flight requests after Ctrl-C
MEGABYTE = 1_000_000
_AUTHORITY_PATTERN = r"(\[[0-9a-f:.]+\]|[a-z0-9_.-]+)(?::([0-9]{1,5}))?"


@dataclass(kw_only=True)
class ServerConfig:
    """The address that a server listens on, and its access control settings."""

    host: str = "127.0.0.1"
    port: int = 0  # 0 selects a free port
    token: str | None = field(default=None, repr=False)
    allowed_origins: Sequence[str] = ()  # for cross-origin requests
    allowed_hosts: Sequence[str] = ()  # additional values of the Host header
    max_bytes: int = 10 * MEGABYTE  # per request body or WebSocket message

    def __post_init__(self) -> None:
        self.host = self.host.strip("[]").lower()
        self.allowed_origins = tuple(map(_normalize_origin, self.allowed_origins))
        self.allowed_hosts = tuple(map(_normalize_allowed_host, self.allowed_hosts))
        if self.token is not None and not re.fullmatch(r"[A-Za-z0-9._~+/=-]+", self.token):
            raise InputError(
                "A token is made of letters, digits and . _ ~ + / = - only, as it goes into a link.",
                code=ErrorCode.INVALID_OPTION,
                option="token",
            )
        if self.token is None and not is_loopback(self.host):
            raise InputError(
                f"Other machines can reach {self.host!r}, so it needs a token. "
                "Put a long random text in the environment variable ITP_TOKEN, or give --token.",
                code=ErrorCode.INVALID_OPTION,
                option="token",
            )

    def open_listener(self) -> socket.socket:
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            listener = socket.create_server((self.host, self.port), family=family)
        except (OSError, TypeError) as error:  # TypeError: the host name cannot be encoded
            if getattr(error, "errno", None) == errno.EADDRINUSE:
                raise InputError(
                    f"Port {self.port} is in use. Choose another with --port N, or any free one with --port 0.",
                    code=ErrorCode.INVALID_OPTION,
                    option="port",
                ) from error
            raise InputError(
                f"Cannot listen on {self.host!r}, port {self.port}: {error}. Check --host and --port.",
                code=ErrorCode.INVALID_OPTION,
                option="host",
            ) from error
        # asyncio sets TCP_NODELAY only on sockets that it creates. Without it, small responses wait 40 ms for an ACK.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return listener

    def get_url(self, port: int) -> str:
        """Return the server's URL for a browser on the same machine."""
        host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def parse_host_name(authority: str) -> str | None:
    """Return the name in a Host header without port, brackets or trailing dot, or None if it is malformed."""
    match = re.fullmatch(_AUTHORITY_PATTERN, authority.lower())
    return match[1].strip("[]").removesuffix(".") if match else None


def _normalize_allowed_host(text: str) -> str:
    if not (name := parse_host_name(text.strip())):
        raise InputError(
            f"--allow-host takes one name, such as tables.example.org, not {text!r}.",
            code=ErrorCode.INVALID_OPTION,
            option="allowed_hosts",
        )
    return name


def _normalize_origin(text: str) -> str:
    """Normalise an origin as browsers send it: lower case, with no trailing slash or default port."""
    if not (match := re.fullmatch(f"(https?)://{_AUTHORITY_PATTERN}/?", text.strip().lower())):
        raise InputError(
            f"--allow-origin takes one site and no path, such as http://localhost:3000, not {text!r}.",
            code=ErrorCode.INVALID_OPTION,
            option="allowed_origins",
        )
    scheme, host, port = match.groups()
    return f"{scheme}://{host}" + ("" if port in (None, "80" if scheme == "http" else "443") else f":{port}")


SECURITY_HEADERS = {
    "content-security-policy": "frame-ancestors 'none'",
    "x-frame-options": "DENY",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
}


class SecurityMiddleware:
    """ASGI middleware that checks the Host header, the origin, the token and the body size.

    Each `_check_*` method returns None to let the request pass, or an ASGI app that responds to it instead.
    """

    def __init__(self, app: ASGIApp, config: ServerConfig) -> None:
        self.app, self.config = app, config
        # Browsers send a cookie to every port of a host, so the cookie holds a per-run secret instead of the token.
        self._session_secret = secrets.token_urlsafe(32)
        # CORS wraps the token check, because a preflight has no token and an allowed origin may read the rejection.
        self._cors_app = CORSMiddleware(
            self._dispatch_authenticated,
            config.allowed_origins,
            allow_methods=("GET", "POST"),
            allow_headers=("Authorization",),
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self.app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(raw=list(message.get("headers", ())))
                for name, value in SECURITY_HEADERS.items():
                    headers.append(name, value)  # added to the app's own policy; browsers enforce both
                message = {**message, "headers": headers.raw}
            await send(message)

        connection = HTTPConnection(scope)
        handler = self._check_host(connection) or self._check_origin(connection) or self._cors_app
        await handler(scope, receive, send_with_headers)

    def _check_host(self, connection: HTTPConnection) -> ASGIApp | None:
        """Reject a Host header that does not name this server, which prevents DNS rebinding."""
        name = parse_host_name(",".join(connection.headers.getlist("host")))
        server_address = (connection.scope.get("server") or [None])[0]
        if name and (is_loopback(name) or name in (self.config.host, server_address, *self.config.allowed_hosts)):
            return None
        return _Rejection(403, "The Host header is not a name of this server. Start it with --allow-host NAME.", "Host")

    def _check_origin(self, connection: HTTPConnection) -> ASGIApp | None:
        headers = connection.headers
        origin, host = headers.get("origin"), headers["host"].lower()
        if origin in self.config.allowed_origins:
            return None
        is_same_origin = origin in (None, f"http://{host}", f"https://{host}")
        # Images, scripts and links send no Origin. Another port of this host is "same-site" and is also rejected.
        if is_same_origin and headers.get("sec-fetch-site", "none") in ("none", "same-origin"):
            return None
        remedy = "Type the address into the address bar, or start the server with --allow-origin SITE."
        return _Rejection(403, f"Requests from other sites are refused. {remedy}", "Origin")

    async def _dispatch_authenticated(self, scope: Scope, receive: Receive, send: Send) -> None:
        handler = self._check_token(HTTPConnection(scope)) or (
            self._limit_body_size if scope["type"] == "http" else self.app
        )
        await handler(scope, receive, send)

    def _check_token(self, connection: HTTPConnection) -> ASGIApp | None:
        if (token := self.config.token) is None:
            return None
        scope = connection.scope
        cookie_name = f"itp-{(scope.get('server') or [0])[-1]}"  # per port, so that servers do not overwrite each other
        # Keep a literal "+" in the token from being decoded as a space.
        query_token = parse_qs(scope["query_string"].decode("latin-1").replace("+", "%2B")).get("token", [""])[0]
        if scope.get("method") == "GET" and _matches_secret(query_token, token):
            response = RedirectResponse(quote("/" + scope["path"].lstrip("/")), 303, {"cache-control": "no-store"})
            response.set_cookie(
                cookie_name, self._session_secret, httponly=True, samesite="strict", secure=scope["scheme"] == "https"
            )
            return response
        scheme, _, bearer = connection.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and _matches_secret(bearer.strip(), token):
            return None
        if _matches_secret(connection.cookies.get(cookie_name, ""), self._session_secret):
            return None
        remedy = "In a browser, add ?token=YOUR_TOKEN to the address. A program sends Authorization: Bearer YOUR_TOKEN."
        return _Rejection(401, f"The token is missing or wrong. {remedy}", "Authorization")

    async def _limit_body_size(self, scope: Scope, receive: Receive, send: Send) -> None:
        max_bytes = self.config.max_bytes
        too_large = _Rejection(
            413, f"The body is over the limit of {max_bytes / MEGABYTE:g} MB. Send less, or raise --max-upload.", "body"
        )
        if int(HTTPConnection(scope).headers.get("content-length", 0)) > max_bytes:
            return await too_large(scope, receive, send)
        received_bytes, response_started = 0, False

        async def receive_counted() -> Message:
            # A chunked body has no Content-Length. Past `max_bytes`, the app receives a disconnect.
            nonlocal received_bytes
            if received_bytes <= max_bytes:
                message = await receive()
                received_bytes += len(message.get("body", b""))
                if received_bytes <= max_bytes:
                    return message
            return {"type": "http.disconnect"}

        async def send_unless_rejected(message: Message) -> None:
            nonlocal response_started
            if response_started or received_bytes <= max_bytes:
                response_started = True
                await send(message)

        try:
            await self.app(scope, receive_counted, send_unless_rejected)
        except Exception:
            if received_bytes <= max_bytes:
                raise
        if received_bytes > max_bytes and not response_started:
            await too_large(scope, receive, send)


class _Rejection:
    """An ASGI app that answers with an error, in the format of the service's `ErrorResponse`."""

    def __init__(self, status: int, detail: str, field: str) -> None:
        code = ErrorCode.LIMIT_EXCEEDED if status == 413 else ErrorCode.ACCESS_DENIED
        self.status, self.content = status, {"detail": detail, "field": field, "code": code}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            return await send({"type": "websocket.close", "code": 1008})  # sent as a 403 before the handshake
        headers = {"www-authenticate": "Bearer"} if self.status == 401 else None
        response: Response = JSONResponse(self.content, self.status, headers)
        await response(scope, receive, send)


def _matches_secret(candidate: str, secret: str) -> bool:
    return secrets.compare_digest(candidate.encode(errors="replace"), secret.encode())


def run_server(app: ASGIApp, server_config: ServerConfig, *, open_browser: bool = False) -> None:
    """Print the URL and serve `app` until Ctrl-C."""
    with server_config.open_listener() as listener, suppress(KeyboardInterrupt):
        url = server_config.get_url(listener.getsockname()[1])
        print(f"Listening on {url} (Ctrl-C to stop)", flush=True)
        if server_config.token:
            print(f"Open {url}/?token=YOUR_TOKEN, or send the header Authorization: Bearer YOUR_TOKEN", flush=True)
        if open_browser:
            link = f"{url}/?token={quote(server_config.token)}" if server_config.token else url
            threading.Thread(target=webbrowser.open, args=(link,), daemon=True).start()
        _create_server(app, server_config).run([listener])


@contextmanager
def serve_in_background(app: ASGIApp, server_config: ServerConfig) -> Iterator[str]:
    """Serve `app` on a thread for the duration of the `with` block, and yield its URL."""
    with server_config.open_listener() as listener:
        server, url = _create_server(app, server_config), server_config.get_url(listener.getsockname()[1])
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            while thread.is_alive() and not server.started:
                thread.join(0.01)
            yield url
        finally:
            server.should_exit = True
            thread.join()


def _create_server(app: ASGIApp, server_config: ServerConfig) -> uvicorn.Server:
    config = uvicorn.Config(
        SecurityMiddleware(app, server_config),
        log_level="warning",  # lower levels log URLs, which may contain the token
        access_log=False,
        server_header=False,
        ws="wsproto",
        ws_max_size=server_config.max_bytes,
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
    )
    return uvicorn.Server(config)
