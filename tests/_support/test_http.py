import asyncio
import gc
import gzip
import itertools
import socket
import ssl
import sys
import tracemalloc

import anyio
import httpx
import pytest
import trustme
from anyio.abc import SocketAttribute

from ditto_trio._support.http import HttpClient, HttpError
from tests.support.model_server import DROP, HANG, Reply, serve
from tests.support.programs import free_port

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["trio", "asyncio", "uvloop"])
def anyio_backend(request):
    """uvloop has sockets of its own, and uvicorn uses it if it is installed."""
    return ("asyncio", {"use_uvloop": True}) if request.param == "uvloop" else request.param


async def fetch(http, url, limit=1000, **options):
    async with http.stream("POST", url, content=b"ping", **options) as response:
        return response.status, await response.read(limit)


async def failure(reply, limit=1000, **options):
    async with serve(reply) as server, HttpClient() as http:
        with pytest.raises(HttpError) as caught:
            await fetch(http, server.url, limit, **options)
        await server.until(lambda: server.open_connections == 0)
    return caught.value


async def test_requests_share_one_connection_until_the_client_closes():
    async with serve(Reply(["po", "ng"])) as server:
        async with HttpClient() as http:
            assert [await fetch(http, f"{server.url}/{n}") for n in range(3)] == [(200, b"pong")] * 3
        await server.until(lambda: server.open_connections == 0)
    assert server.connections == 1
    assert server.requests[0].body == b"ping"


@pytest.mark.parametrize("own_client", [False, True])
async def test_redirect_is_not_followed(own_client):
    async with (
        serve(Reply(status=307, headers={"location": "/elsewhere"})) as server,
        httpx.AsyncClient(follow_redirects=True, verify=False, trust_env=False) as client,
        HttpClient(client=client if own_client else None) as http,
    ):
        assert await fetch(http, server.url) == (307, b"")
    assert len(server.requests) == 1


async def test_leaving_early_closes_the_connection():
    async with serve(Reply(["first", HANG])) as server, HttpClient() as http:
        async with http.stream("GET", server.url) as response:
            assert await response.receive() == b"first"
        await server.requests[0].abandoned.wait()
        del response
        gc.collect()


async def test_whole_pool_is_usable_after_hundreds_are_cancelled_in_the_queue():
    everyone = anyio.Event()
    async with serve(Reply([HANG])) as server, HttpClient(max_connections=8) as http:
        async with anyio.create_task_group() as group:
            for _ in range(300):
                group.start_soon(fetch, http, server.url)
            await server.until(lambda: len(server.requests) == 8)
            group.cancel_scope.cancel()
        await server.until(lambda: server.open_connections == 0)

        server.replies = [Reply([everyone, "pong"])]
        async with anyio.create_task_group() as group:
            for _ in range(8):
                group.start_soon(fetch, http, server.url)
            await server.until(lambda: len(server.requests) == 16)
            everyone.set()


async def test_cancel_at_any_point_leaves_no_connection_and_frees_the_slot():
    async with serve(Reply(["po", "ng"])) as server:
        for turns in range(50):
            async with HttpClient(max_connections=1) as http:
                await http._route(server.url)
                async with anyio.create_task_group() as group:
                    group.start_soon(fetch, http, server.url)
                    for _ in range(turns):
                        await anyio.lowlevel.checkpoint()
                    group.cancel_scope.cancel()
                assert await fetch(http, server.url) == (200, b"pong")
            await server.until(lambda: server.open_connections == 0)
        gc.collect()  # an abandoned socket or async generator warns only now


async def test_cancel_while_the_body_is_being_sent_leaves_no_generator():
    async with await anyio.create_tcp_listener(local_host="127.0.0.1") as listener, HttpClient() as http:

        async def upload():
            url = f"http://127.0.0.1:{listener.extra(SocketAttribute.local_port)}"
            async with http.stream("POST", url, content=bytes(30_000_000)):
                pytest.fail("nobody answers")

        async with anyio.create_task_group() as group:
            group.start_soon(upload)
            peer = await listener.listeners[0].accept()
            while b"\0" not in await peer.receive():
                pass
            group.cancel_scope.cancel()
        await peer.aclose()
        gc.collect()


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_repeated_native_cancellation_still_closes_the_connection():
    async with serve(Reply(["first", HANG])) as server, HttpClient() as http:
        task = asyncio.create_task(fetch(http, server.url))
        await server.until(lambda: server.requests)
        while not task.done():
            task.cancel()
            await asyncio.sleep(0)
        await server.until(lambda: server.open_connections == 0)


async def test_cancelled_tls_handshake_closes_its_socket():
    async with await anyio.create_tcp_listener(local_host="127.0.0.1") as listener, HttpClient() as http:
        async with anyio.create_task_group() as group:
            group.start_soon(fetch, http, f"https://127.0.0.1:{listener.extra(SocketAttribute.local_port)}")
            peer = await listener.listeners[0].accept()
            await peer.receive()
            group.cancel_scope.cancel()
        async with peer:
            with anyio.fail_after(30), pytest.raises((anyio.EndOfStream, anyio.BrokenResourceError)):
                await peer.receive()


async def test_tls_certificates_are_checked():
    authority, serving, trusting = (
        trustme.CA(),
        *map(ssl.SSLContext, (ssl.PROTOCOL_TLS_SERVER, ssl.PROTOCOL_TLS_CLIENT)),
    )
    authority.issue_cert("127.0.0.1").configure_cert(serving)
    authority.configure_trust(trusting)
    async with serve(Reply(["pong"]), tls=serving) as server, HttpClient(tls=trusting) as http:
        assert await fetch(http, server.url) == await fetch(http, server.url) == (200, b"pong")
        assert server.connections == 1
        async with HttpClient() as stranger:
            with pytest.raises(HttpError, match="CERTIFICATE_VERIFY_FAILED"):
                await fetch(stranger, server.url)


async def test_proxy_named_by_the_environment_is_used(monkeypatch):
    async with serve(Reply(["pong"])) as proxy, HttpClient() as http:
        monkeypatch.setenv("http_proxy", proxy.origin)
        monkeypatch.setenv("no_proxy", "")
        assert await fetch(http, "http://models.invalid/v1") == (200, b"pong")
    assert proxy.requests[0].target == "http://models.invalid/v1"


@pytest.mark.parametrize(
    ("proxy", "reason"),
    [
        ("{refusing}", "refused to connect (HTTP 407)"),
        ("http://me:hunter2@127.0.0.1:{closed}", "proxy that the environment names cannot be reached"),
        ("socks5://me:hunter2@127.0.0.1:{closed}", 'pip install "httpx[socks]"'),
        ("socks://me:hunter2@127.0.0.1:{closed}", "not an http://, https:// or socks5:// URL"),
    ],
)
async def test_trouble_with_a_proxy_is_named_without_its_password(monkeypatch, proxy, reason):
    monkeypatch.setitem(sys.modules, "socksio", None)
    monkeypatch.setenv("no_proxy", "")
    async with serve(Reply(status=407)) as refusing, HttpClient() as http:
        monkeypatch.setenv("https_proxy", proxy.format(refusing=refusing.origin, closed=free_port()))
        # 127.0.0.1 itself is never reached through a proxy.
        with socket.create_server(("127.0.0.2", 0)) as target, pytest.raises(HttpError) as caught:
            await fetch(http, f"https://127.0.0.2:{target.getsockname()[1]}")
    assert (reason in str(caught.value), "hunter2" in str(caught.value), caught.value.sent) == (
        True,
        False,
        False,
    )


@pytest.mark.parametrize(("content", "reason"), [(None, "No such file"), ("hello", "no PEM certificate")])
async def test_unusable_certificate_file_is_named(monkeypatch, tmp_path, content, reason):
    if content:
        (tmp_path / "ca.pem").write_text(content)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    async with serve(Reply()) as server, HttpClient() as http:
        with pytest.raises(HttpError, match=f"SSL_CERT_FILE .*ca.pem.*{reason}"):
            await fetch(http, server.url.replace("http", "https"))


async def test_gzip_is_decoded_however_it_is_split():
    body = gzip.compress(b"pong" * 50_000)
    reply = Reply([body[:3], body[3:40], body[40:]], headers={"content-encoding": "gzip"})
    async with serve(reply) as server, HttpClient() as http:
        assert await fetch(http, server.url, 200_000) == (200, b"pong" * 50_000)


async def test_compression_bomb_is_refused_without_being_inflated():
    reply = Reply([gzip.compress(bytes(20_000_000))], headers={"content-encoding": "gzip"})
    await failure(Reply([DROP]))  # so that imports are not measured
    tracemalloc.start()
    try:
        assert (await failure(reply)).kind == "too_large"
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        (Reply(itertools.repeat("x" * 100)), "too_large"),
        (Reply([DROP]), "broken"),
        (Reply(["half", DROP]), "broken"),
        (Reply([gzip.compress(b"pong")[:-6]], headers={"content-encoding": "gzip"}), "broken"),
        (Reply(["not brotli"], headers={"content-encoding": "br"}), "broken"),
    ],
)
async def test_bad_reply_fails_by_kind(reply, kind):
    error = await failure(reply)
    assert (error.kind, error.sent) == (kind, True)


async def test_silence_is_bounded():
    assert (await failure(Reply(["half", HANG]), idle_timeout=0.05)).kind == "silent"


async def test_failure_before_sending_says_so_and_quotes_no_secret():
    error = await failure(Reply(), headers={"authorization": "Bearer secret\n"})
    assert (error.kind, error.sent, "secret" in str(error)) == ("invalid", False, False)
    async with HttpClient() as http:
        for url, kind in [(f"http://127.0.0.1:{free_port()}", "connect"), ("127.0.0.1/v1", "invalid")]:
            with pytest.raises(HttpError) as caught:
                await fetch(http, url)
            assert (caught.value.kind, caught.value.sent) == (kind, False)
