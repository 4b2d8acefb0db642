"""The HTTP routes as a plain client sees them, and our client against servers that misbehave."""

import gzip
import json
import socket
import ssl
from contextlib import asynccontextmanager, suppress
from functools import partial

import anyio
import httpx
import pytest
import trustme
import uvicorn
from starlette.applications import Starlette
from starlette.routing import Mount

from ditto_trio import ConfigError, RunRecord, Runtime, TransportError, WorkerAddress
from ditto_trio.transports import create_http_transport, create_worker_http_handler
from tests.support import remote
from tests.support.placements import TOKEN, Server, calling, until
from tests.support.programs import free_port

HEADERS = {"authorization": f"Bearer {TOKEN}", "x-ditto-protocol": "1"}
TARGET = {"workerId": "lab", "workerType": "LAB", "hostId": "far", "processId": "p"}


def envelope(node="LAB.ECHO", value=1, **more):
    fields = {"id": "a", "node": node, "target": TARGET, "payload": {"kind": "inline", "value": value}}
    return json.dumps(fields | more).encode()


@pytest.fixture(scope="module")
def server():
    with Server("http", "--host-id=far", "--process-id=p", "--max-body-bytes=5000") as started:
        yield started


@pytest.fixture(scope="module")
def client(server):
    with httpx.Client(base_url=server.url.removesuffix("/ditto/invoke"), trust_env=False, timeout=60) as made:
        yield made


@pytest.mark.parametrize(
    ("changes", "status", "error"),
    [
        ({"url": "/ditto/invoke/"}, 404, "Not found"),
        ({"url": "/ditto/invoke?x"}, 404, "Not found"),
        ({"method": "GET"}, 404, "Not found"),
        ({"headers": {}}, 401, "Unauthorized"),
        ({"headers": HEADERS | {"authorization": f"bearer {TOKEN}"}}, 401, "Unauthorized"),
        ({"headers": {}, "url": "/ditto/cancel"}, 401, "Unauthorized"),
        ({"headers": {}, "url": "/ditto/workers", "method": "GET"}, 401, "Unauthorized"),
        ({"headers": HEADERS | {"x-ditto-protocol": "2"}}, 400, "Unsupported protocol"),
        ({"content": envelope(value="x" * 5000)}, 413, "Request too large"),
        ({"content": b"{"}, 400, "Invalid JSON"),
        ({"content": envelope(value=float("nan"))}, 400, "Invalid JSON"),
        ({"content": b"[" * 200 + b"]" * 200}, 400, "Invalid JSON"),
        ({"content": envelope(source=None)}, 400, "Invalid invocation"),
        ({"content": envelope("NODOT")}, 400, "Invalid invocation"),
        ({"url": "/ditto/cancel", "content": b"[]"}, 400, "Invalid request"),
        ({"content": envelope("LAB.FAIL", "plain")}, 500, "Worker invocation failed"),
        ({"content": envelope("LAB.FAIL", "denied")}, 500, "Worker invocation failed"),
        ({"content": envelope("LAB.INFLATE", 5000)}, 413, "Response too large"),
    ],
)
def test_each_bad_request_gets_its_status_and_no_exception_text(client, changes, status, error):
    request = {"method": "POST", "url": "/ditto/invoke", "headers": HEADERS, "content": envelope()}
    response = client.request(**request | changes)
    assert (response.status_code, response.json()["error"]) == (status, error)
    assert (response.headers["x-ditto-protocol"], response.headers["content-type"]) == (
        "1",
        "application/json",
    )
    assert remote.SECRET not in response.text


def test_a_private_node_looks_like_a_missing_one(client):
    private, missing = (
        client.post("/ditto/invoke", headers=HEADERS, content=envelope(node))
        for node in ("LAB.PRIVATE", "LAB.NO")
    )
    assert (private.status_code, private.json()) == (500, missing.json())
    assert "LAB.PRIVATE" not in client.get("/ditto/workers", headers=HEADERS).text


def test_health_needs_no_token_and_the_list_gives_addresses(client):
    assert client.get("/ditto/health").json() == {"status": "ok"}
    listed = client.get("/ditto/workers", headers=HEADERS).json()["workers"]
    assert listed[0] == {"address": TARGET, "capabilities": list(map(str, remote.NODES))}


def connect_and_send(client, body, length, token=TOKEN):
    connection = socket.create_connection((client.base_url.host, client.base_url.port), timeout=60)
    head = (
        f"POST /ditto/invoke HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {token}\r\nx-ditto-protocol: 1\r\n"
    )
    connection.sendall(f"{head}content-length: {length}\r\n\r\n".encode() + body)
    return connection


def test_a_wrong_token_is_refused_before_the_body_is_sent(client):
    with connect_and_send(client, b"", 1000, token="wrong") as connection:
        assert connection.recv(12) == b"HTTP/1.1 401"


@pytest.mark.anyio
async def test_closing_the_connection_cancels_a_stoppable_call(client, trail, anyio_backend):
    body = envelope("LAB.HOLD", trail.folder, id=f"hang up {anyio_backend}", stoppable=True)
    with connect_and_send(client, body, len(body)):
        await trail.wait("started")
    await trail.wait("cleaned")


@pytest.mark.anyio
@pytest.mark.parametrize("stoppable", [True, False])
async def test_hanging_up_cancels_only_a_call_that_asked_for_that(trail, stoppable):
    # Without a server in between, the test knows when the application has heard of the hang-up.
    messages = [{"type": "http.request", "body": envelope("LAB.HOLD", trail.folder, stoppable=stoppable)}]
    headers = [(name.encode(), value.encode()) for name, value in HEADERS.items()]
    scope = {"type": "http", "method": "POST", "path": "/ditto/invoke", "headers": headers}
    hung_up = anyio.Event()

    async def receive():
        if messages:
            return messages.pop()
        await trail.wait("started")
        hung_up.set()
        return {"type": "http.disconnect"}

    async def send(message):
        pass

    runtime = Runtime(workers={"lab": remote.workers["lab"]}, host_id="far", process_id="p")
    async with runtime, anyio.create_task_group() as group:
        group.start_soon(create_worker_http_handler(runtime, token=TOKEN), scope, receive, send)
        await hung_up.wait()
        await anyio.wait_all_tasks_blocked()
        trail.mark("go")
    assert (trail.has("cleaned"), trail.has("finished")) == (stoppable, not stoppable)


@pytest.mark.anyio
async def test_a_wrong_token_is_named_at_once_and_never_shown(server):
    async with server.transport(token="wrong-token") as transport, Runtime(transports=[transport]) as runtime:
        with pytest.raises(TransportError, match="another token"):
            await transport.register_workers(runtime)
        address = WorkerAddress(worker_id="lab", worker_type="LAB", host_id="far", process_id="p")
        runtime.register_remote(address=address, capabilities=["LAB.ECHO"], transport_id="far")
        with pytest.raises(TransportError) as caught:
            await runtime.invoke("LAB.ECHO", 1, wait_for_worker=600)
    assert (caught.value.code, caught.value.status) == ("UNAUTHORIZED", "not_sent")
    assert "wrong-token" not in f"{caught.value} {transport!r}"


@pytest.mark.anyio
async def test_a_refused_connection_moves_on_to_a_replica_unless_the_call_is_pinned(server):
    dead = create_http_transport(id="dead", url=f"http://127.0.0.1:{free_port()}", token=TOKEN)
    async with dead as transport, calling(server, runtime=Runtime(transports=[transport])) as runtime:
        address = WorkerAddress(worker_id="dead", worker_type="LAB", host_id="local", process_id="nearer")
        runtime.register_remote(address=address, capabilities=["LAB.ECHO"], transport_id="dead")
        record = RunRecord()
        assert await runtime.invoke("LAB.ECHO", 1, record=record) == 1
        assert (record.steps["LAB.ECHO"].worker.worker_id, record.steps["LAB.ECHO"].attempts) == ("lab", 1)
        with pytest.raises(TransportError, match="did not run: the connection was refused"):
            await runtime.invoke("LAB.ECHO", 1, worker_id="dead")


@pytest.mark.anyio
async def test_a_second_replica_of_one_program_gets_ids_of_its_own(server):
    async with calling(server, server) as runtime:
        assert await runtime.invoke("LAB.ECHO", 1, worker_id="lab@far1") == 1


@pytest.mark.anyio
async def test_tls_works_with_the_servers_authority_and_not_without(tmp_path):
    authority, trust = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trust)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "both.pem")
    with Server("http", f"--tls-cert={tmp_path / 'both.pem'}") as server:
        async with server.transport() as transport, Runtime() as runtime:
            with pytest.raises(TransportError, match="TLS failed"):
                await transport.register_workers(runtime)
        async with calling(server, tls=trust) as runtime:
            assert await runtime.invoke("LAB.ECHO", 1) == 1


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(("mount", "path"), [("/api", "/api/ditto/invoke"), ("/ditto", "")])
async def test_the_handler_can_be_mounted_in_starlette_under_uvicorn(mount, path, trail, anyio_backend):
    async with Runtime(workers=remote.workers) as workers, anyio.create_task_group() as group:
        app = Starlette(routes=[Mount(mount, create_worker_http_handler(workers, token=TOKEN))])
        web = uvicorn.Server(uvicorn.Config(app, port=(port := free_port()), log_config=None, ws="none"))
        group.start_soon(web.serve)
        await until(lambda: web.started)
        opening = create_http_transport(id="far", url=f"http://127.0.0.1:{port}{path}", token=TOKEN)
        async with opening as transport, Runtime() as runtime:
            await transport.register_workers(runtime)
            record = RunRecord()
            call = partial(runtime.invoke, "LAB.COUNT", {"to": 1, "folder": trail.folder}, record=record)
            async with runtime.stream(call) as events:
                assert [(await anext(events)).kind for _ in range(2)] == ["started", "report"]
        web.should_exit = True
    assert record.steps["LAB.COUNT"].status == "cancelled"


def reply(body, status=200, *more):
    head = [f"HTTP/1.1 {status} X", "x-ditto-protocol: 1", "connection: close", *more]
    return "\r\n".join([*head, "", ""]).encode() + body


LINES = "content-type: application/x-ndjson"
RESULT = b'{"invocationId":"ID","payload":{"kind":"inline","value":1}}'


@asynccontextmanager
async def scripted(text, endless=b""):
    """Give a runtime whose only worker answers with `text`, and then `endless` for ever."""

    async def answer(stream):
        with suppress(anyio.BrokenResourceError):
            async with stream:
                request = b""
                while not request.endswith(b"}"):
                    request += await stream.receive()
                requests.append(json.loads(request.partition(b"\r\n\r\n")[2]))
                await stream.send(text.replace(b'"ID"', json.dumps(requests[-1]["id"]).encode()))
                while endless:
                    await stream.send(endless)

    requests, listener = [], await anyio.create_tcp_listener(local_host="127.0.0.1")
    url = f"http://127.0.0.1:{listener.extra(anyio.abc.SocketAttribute.local_port)}"
    async with listener, anyio.create_task_group() as group:
        group.start_soon(listener.serve, answer)
        opening = create_http_transport(id="far", url=url, token=TOKEN, max_body_bytes=100_000)
        async with opening as transport, Runtime(transports=[transport]) as runtime:
            address = WorkerAddress(worker_id="w", worker_type="LAB", host_id="far", process_id="p")
            runtime.register_remote(address=address, capabilities=[remote.ORDER], transport_id="far")
            yield runtime
        group.cancel_scope.cancel()
    assert len(requests) == 1


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("text", "endless", "code"),
    [
        (b"", b"", "COMMUNICATION_ERROR"),
        (b"not HTTP\r\n\r\n", b"", "COMMUNICATION_ERROR"),
        (reply(b"{", 200, "content-length: 50"), b"", "COMMUNICATION_ERROR"),
        (reply(b"<html>"), b"", "INVALID_RESPONSE"),
        (reply(b"[" * 50_000), b"", "INVALID_RESPONSE"),
        (reply(RESULT), b"", "INVALID_RESPONSE"),  # not of the node's output type
        (reply(RESULT.replace(b"ID", b"another")), b"", "INVALID_RESPONSE"),
        (reply(RESULT).replace(b"x-ditto", b"x-other"), b"", "INVALID_RESPONSE"),
        (reply(b'"'), b"x" * 9999, "INVALID_RESPONSE"),
        (reply(gzip.compress(b" " * 10**7, mtime=0), 200, "content-encoding: gzip"), b"", "INVALID_RESPONSE"),
        (reply(b'{"report":1}\n', 200, LINES), b"", "INVALID_RESPONSE"),
        (reply(b'{"report":"', 200, LINES), b"x" * 9999, "INVALID_RESPONSE"),
        (reply(b"", 307, "location: /elsewhere"), b"", "REMOTE_ERROR"),
        (reply(b"<html>", 502), b"", "REMOTE_ERROR"),
        (reply(b'{"error":"Response too large"}', 413), b"", "REMOTE_ERROR"),
        (reply(b'{"error":1,"outcome":[],"code":"<b>a b</b>"}', 500), b"", "REMOTE_ERROR"),
    ],
    ids=lambda value: value if isinstance(value, str) else len(value),
)
async def test_a_bad_reply_leaves_the_outcome_unknown(text, endless, code):
    record = RunRecord()
    async with scripted(text, endless) as runtime:
        with pytest.raises(TransportError) as caught:
            await runtime.invoke(remote.ORDER, remote.Order("a", ()), record=record, wait_for_worker=60)
    assert (caught.value.code, record.steps["LAB.ORDER"].status) == (code, "unknown")


@pytest.mark.anyio
@pytest.mark.parametrize(
    "wrong",
    [
        {"id": " "},
        {"url": "127.0.0.1:80"},
        {"url": "http://me:hunter2@127.0.0.1/"},
        {"url": "http://127.0.0.1:http/"},
        {"token": " "},
        {"token": "hunter2\n"},
        {"timeout": 0},
        {"stop_timeout": -1},
        {"max_body_bytes": 0},
    ],
)
async def test_a_wrong_option_is_named_without_quoting_a_secret(wrong):
    with pytest.raises(ConfigError, match=next(iter(wrong))) as caught:
        async with create_http_transport(**{"id": "a", "url": "http://127.0.0.1:1", "token": "t"} | wrong):
            pass
    assert "hunter2" not in str(caught.value)
