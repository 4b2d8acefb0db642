"""What a connection makes of the bytes that real servers and proxies send."""

import ssl
from contextlib import asynccontextmanager, suppress

import anyio
import pytest
import trustme
from anyio.abc import SocketAttribute
from anyio.streams.tls import TLSStream

from ditto_trio._support.http import HttpClient, HttpError

pytestmark = pytest.mark.anyio

OK = b"HTTP/1.1 200 OK\r\n"
PONG = OK + b"content-length: 4\r\n\r\npong"
CHUNKED = OK + b"transfer-encoding: chunked\r\n\r\n"


@asynccontextmanager
async def listening(talk):
    """Give the port of a server that calls `talk` with each connection, and closes it afterwards."""

    async def serve(stream):
        async with stream:
            with suppress(anyio.EndOfStream, anyio.BrokenResourceError):
                await talk(stream)

    async with (
        await anyio.create_tcp_listener(local_host="127.0.0.1") as listener,
        anyio.create_task_group() as group,
    ):
        group.start_soon(listener.serve, serve)
        yield listener.extra(SocketAttribute.local_port)
        group.cancel_scope.cancel()


def says(reply, size=65536):
    async def talk(stream):
        await stream.receive()
        for start in range(0, len(reply), size):
            await stream.send(reply[start : start + size])
            await anyio.lowlevel.checkpoint()

    return talk


async def fetch(http, url, **options):
    """Give the status and the body, or the kind of failure."""
    try:
        async with http.stream("POST", url, **options) as response:
            return response.status, await response.read(1000)
    except HttpError as error:
        return error.kind


@pytest.mark.parametrize("size", [3, 65536])
@pytest.mark.parametrize(
    ("reply", "outcome"),
    [
        (PONG, (200, b"pong")),
        (b"HTTP/1.0 200 OK\r\n\r\npong", (200, b"pong")),
        (b"HTTP/1.1 200\ncontent-length: 4\n\npong", (200, b"pong")),
        (b"HTTP/1.1 204 No Content\r\n\r\n", (204, b"")),
        (b"HTTP/1.1 103 Early Hints\r\ncontent-encoding: gzip\r\n\r\n" + PONG, (200, b"pong")),
        (CHUNKED + b"2;x=y\r\npo\r\n2 \r\nng\r\n0\r\ncontent-encoding: gzip\r\n\r\n", (200, b"pong")),
        (PONG[:-1], "broken"),
        (CHUNKED + b"4\r\npong\r\n", "broken"),
        (CHUNKED + b"pong\r\n", "broken"),
        (b"HTTP/1.1 101 Go\r\nconnection: upgrade\r\nupgrade: h2c\r\n\r\n", "broken"),
        (b"SSH-2.0-OpenSSH\r\n", "broken"),
    ],
)
async def test_reply_is_read_however_it_is_framed_and_split(reply, outcome, size):
    async with listening(says(reply, size)) as port, HttpClient() as http:
        assert await fetch(http, f"http://127.0.0.1:{port}") == outcome


@pytest.mark.parametrize("start", [OK, CHUNKED + b"0\r\n"])
async def test_endless_headers_and_trailers_are_refused(start):
    async def talk(stream):
        await says(start)(stream)
        while True:
            await stream.send(b"x: %b\r\n" % (b"y" * 9000))

    async with listening(talk) as port, HttpClient() as http:
        assert await fetch(http, f"http://127.0.0.1:{port}") == "broken"


@pytest.mark.parametrize(
    "reply", [PONG + PONG, PONG + b"junk", PONG.replace(OK, OK + b"connection: close\r\n")]
)
async def test_connection_is_not_used_again_after_a_surplus_or_a_goodbye(reply):
    async def talk(stream):
        await says(reply)(stream)
        await says(b"HTTP/1.1 500 Used Again\r\ncontent-length: 0\r\n\r\n")(stream)

    async with listening(talk) as port, HttpClient() as http:
        assert [await fetch(http, f"http://127.0.0.1:{port}") for _ in range(2)] == [(200, b"pong")] * 2


async def test_idle_connection_that_the_server_has_closed_is_replaced():
    read, closed = anyio.Event(), anyio.Event()

    async def talk(stream):
        await says(PONG)(stream)
        await read.wait()
        await stream.send_eof()
        closed.set()

    async with listening(talk) as port, HttpClient() as http:
        assert await fetch(http, f"http://127.0.0.1:{port}") == (200, b"pong")
        read.set()
        await closed.wait()
        assert await fetch(http, f"http://127.0.0.1:{port}") == (200, b"pong")


async def test_server_that_reads_nothing_is_silent():
    async with listening(lambda _: anyio.sleep_forever()) as port, HttpClient() as http:
        url = f"http://127.0.0.1:{port}"
        assert await fetch(http, url, content=bytes(30_000_000), idle_timeout=0.05) == "silent"


@pytest.mark.parametrize(
    "headers", [{"a": "b\r\nc: d"}, {"a": "b\0"}, {"a b": "c"}, {"a": "é"}, {"a: b": "c"}]
)
async def test_header_that_would_change_the_request_is_refused(headers):
    async with listening(says(PONG)) as port, HttpClient() as http:
        assert await fetch(http, f"http://127.0.0.1:{port}", headers=headers) == "invalid"


@pytest.mark.parametrize("scheme", ["http", "https", "socks5"])
async def test_proxy_gets_its_password_and_carries_tls_that_it_cannot_read(monkeypatch, tmp_path, scheme):
    if scheme == "socks5":
        pytest.importorskip("socksio")
    authority, serving, heard = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), []
    authority.issue_cert("models.invalid", "127.0.0.1").configure_cert(serving)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")

    def secured(stream):
        return TLSStream.wrap(stream, server_side=True, ssl_context=serving, standard_compatible=False)

    async def proxy(stream):
        stream = await secured(stream) if scheme == "https" else stream
        for answer in [b"\5\2", b"\1\0", b"\5\0\0\1" + bytes(6)] if scheme == "socks5" else [OK + b"\r\n"]:
            heard.append(await stream.receive())
            await stream.send(answer)
        model = await secured(stream)
        heard.append(await model.receive())
        await model.send(PONG)

    async with listening(proxy) as port, HttpClient() as http:
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        monkeypatch.setenv("https_proxy", f"{scheme}://me:p%40ss@127.0.0.1:{port}")
        monkeypatch.setenv("no_proxy", "")
        assert await fetch(http, "https://models.invalid/v1", headers={"key": "k"}) == (200, b"pong")
    *to_proxy, to_model = heard
    assert to_model.startswith(b"POST /v1 HTTP/1.1\r\nHost: models.invalid\r\n")
    assert b"Proxy" not in to_model
    if scheme == "socks5":
        assert to_proxy[1:] == [b"\1\2me\4p@ss", b"\5\1\0\3\x0emodels.invalid\1\xbb"]
    else:
        assert to_proxy == [
            b"CONNECT models.invalid:443 HTTP/1.1\r\nHost: models.invalid:443\r\n"
            b"Proxy-Authorization: Basic bWU6cEBzcw==\r\n\r\n"
        ]
