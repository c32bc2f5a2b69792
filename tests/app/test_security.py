"""The security middleware, wrapping a minimal app on a loopback server."""

import asyncio
from contextlib import contextmanager
from urllib.parse import urlsplit

import httpx
import pytest
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.responses import PlainTextResponse
from starlette.routing import Route, WebSocketRoute
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from itp import InputError
from itp.app.server import SecurityMiddleware, ServerConfig, serve_in_background

ALLOWED_ORIGIN, TOKEN, MAX_BODY_BYTES = "https://forms.example", "s3cret+of/the=test", 1000


async def report_body_size(request):
    return PlainTextResponse(str(len(await request.body())))


async def echo_messages(socket):
    await socket.accept()
    async for text in socket.iter_text():
        await socket.send_text(text)


APP = Starlette(
    routes=[WebSocketRoute("/ws", echo_messages), Route("/{path:path}", report_body_size, methods=["GET", "POST"])],
    middleware=[Middleware(BaseHTTPMiddleware, lambda request, call_next: call_next(request))],  # as in NiceGUI
)


@contextmanager
def start_server(**options):
    config = ServerConfig(
        allowed_origins=["HTTPS://Forms.example:443/"],
        allowed_hosts=["Tables.example"],
        max_bytes=MAX_BODY_BYTES,
        **options,
    )
    with serve_in_background(APP, config) as url, httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
        yield client


@pytest.fixture(scope="module")
def client():
    with start_server() as client:
        yield client


@pytest.fixture(scope="module")
def token_server():
    with start_server(token=TOKEN) as client:
        yield client


@pytest.fixture
def token_client(token_server):
    token_server.cookies.clear()
    return token_server


def send_websocket_message(client, text="hello", **headers):
    with connect(f"ws://127.0.0.1:{client.base_url.port}/ws", additional_headers=headers, proxy=None) as socket:
        socket.send(text)
        return socket.recv()


@pytest.mark.parametrize("host", ["localhost:1", "LOCALHOST", "127.0.0.1", "[::1]:80", "tables.example:8443"])
def test_allowed_host_headers_are_accepted(client, host):
    assert client.get("/", headers={"Host": host}).status_code == 200


@pytest.mark.parametrize(
    "host", ["other.example", "localhost.other.example", "127.0.0.1.other.example", "a@localhost", "localhost:1/x", ""]
)
def test_unknown_host_is_rejected_despite_matching_origin(client, host):
    response = client.get("/", headers={"Host": host, "Origin": f"http://{host}"})
    assert (response.status_code, response.json()["field"]) == (403, "Host")


def test_local_socket_address_is_an_allowed_host():
    async def get_status(host):
        sent = []

        async def record_message(message):
            sent.append(message)

        headers = [(b"host", host), (b"authorization", b"Bearer key")]
        scope = {"type": "http", "method": "GET", "path": "/", "query_string": b"", "headers": headers}
        middleware = SecurityMiddleware(PlainTextResponse("ok"), ServerConfig(host="0.0.0.0", token="key"))
        await middleware(scope | {"server": ("192.0.2.7", 80)}, None, record_message)  # no socket is opened
        return sent[0]["status"]

    assert [asyncio.run(get_status(host)) for host in (b"192.0.2.7:80", b"192.0.2.8:80")] == [200, 403]


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://other.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": f"{ALLOWED_ORIGIN}.other.example"},
        {"Origin": ALLOWED_ORIGIN.replace("https", "http")},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
    ],
    ids=str,
)
def test_cross_origin_requests_are_rejected(client, headers):
    for method in ("GET", "POST", "OPTIONS"):
        response = client.request(method, "/", headers=headers | {"Access-Control-Request-Method": "POST"})
        assert (response.status_code, response.json()["field"]) == (403, "Origin")
        assert "access-control-allow-origin" not in response.headers
    with pytest.raises(InvalidStatus, match="403"):
        send_websocket_message(client, **headers)


def test_same_origin_request_is_served_with_anti_framing_headers(client):
    same_origin_headers = {"Origin": f"http://127.0.0.1:{client.base_url.port}", "Sec-Fetch-Site": "same-origin"}
    response = client.post("/", headers=same_origin_headers, content=b"abc")
    assert (response.text, send_websocket_message(client, **same_origin_headers)) == ("3", "hello")
    assert response.headers["content-security-policy"] == "frame-ancestors 'none'"
    assert response.headers["x-frame-options"] == "DENY"


def test_allowed_origin_passes_preflight_but_requires_token(token_client):
    origin_headers = {"Origin": ALLOWED_ORIGIN, "Sec-Fetch-Site": "cross-site"}
    preflight_headers = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization,content-type",
    }
    responses = [
        token_client.options("/", headers=origin_headers | preflight_headers),
        token_client.post("/", headers=origin_headers),
        token_client.post("/", headers=origin_headers | {"Authorization": f"Bearer {TOKEN}"}),
    ]
    assert [response.status_code for response in responses] == [200, 401, 200]
    assert {response.headers["access-control-allow-origin"] for response in responses} == {ALLOWED_ORIGIN}


@pytest.mark.parametrize("chunked", [False, True])
def test_request_body_size_is_limited(client, chunked):
    def post_bytes(size):
        return client.post("/", content=iter([b"x"] * size) if chunked else b"x" * size)

    assert post_bytes(MAX_BODY_BYTES).text == str(MAX_BODY_BYTES)
    response = post_bytes(MAX_BODY_BYTES + 1)
    assert (response.status_code, response.json()["field"]) == (413, "body")
    assert response.json()["code"] == "limit_exceeded"
    assert post_bytes(1).text == "1"


def test_websocket_message_size_is_limited(client):
    with pytest.raises(ConnectionClosed):
        send_websocket_message(client, "x" * (MAX_BODY_BYTES + 1))


@pytest.mark.parametrize("authorization", ["", "Bearer", f"Bearer {TOKEN}x", f"Basic {TOKEN}", "Bearer é".encode()])
def test_invalid_token_is_rejected(token_client, authorization):
    response = token_client.get(
        "/?token=wrong", headers={"Authorization": authorization, "Cookie": f"itp-{token_client.base_url.port}="}
    )
    assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")
    assert TOKEN not in response.text


def test_query_token_is_exchanged_for_samesite_cookie(token_client):
    with pytest.raises(InvalidStatus, match="403"):
        send_websocket_message(token_client)
    response = token_client.get(f"/?token={TOKEN}")
    cookie = response.headers["set-cookie"]
    assert (response.status_code, response.headers["location"]) == (303, "/")
    assert "HttpOnly" in cookie
    assert "SameSite=strict" in cookie
    assert TOKEN not in cookie
    assert token_client.get("/").status_code == 200
    assert send_websocket_message(token_client, Cookie=cookie.partition(";")[0]) == "hello"


@pytest.mark.parametrize("path", ["//other.example", "/%5Cother.example", "/%09/other.example"])
def test_token_redirect_stays_on_same_host(token_client, path):
    location = token_client.get(f"http://127.0.0.1:{token_client.base_url.port}{path}?token={TOKEN}").headers[
        "location"
    ]
    assert not urlsplit(location.replace("\\", "/")).netloc


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.7", "tables.example"])
def test_non_loopback_host_requires_token(host):
    with pytest.raises(InputError, match="needs a token"):
        ServerConfig(host=host)
    assert TOKEN not in repr(ServerConfig(host=host, token=TOKEN))


@pytest.mark.parametrize(
    "options",
    [
        {"allowed_origins": ["*"]},
        {"allowed_origins": ["null"]},
        {"allowed_origins": [f"{ALLOWED_ORIGIN}/a"]},
        {"allowed_hosts": ["*"]},
        {"token": ""},
    ],
)
def test_wildcard_or_malformed_options_are_rejected(options):
    with pytest.raises(InputError):
        ServerConfig(**options)


def test_port_in_use_error_names_port(client):
    with pytest.raises(InputError, match=f"Port {client.base_url.port} is in use"):
        ServerConfig(port=client.base_url.port).open_listener()
