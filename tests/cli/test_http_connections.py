"""The connections of `ditto-trio serve --http`, as raw callers use and leave them."""

import json
import os
import re
import resource
from contextlib import AsyncExitStack
from urllib.parse import urlsplit

import anyio
import pytest

from ditto_trio import Runtime, define_worker
from tests.support import remote
from tests.support.both_ends import TOKEN, http_server
from tests.support.placements import Server, until

pytestmark = pytest.mark.anyio

HEALTH = b"GET /ditto/health HTTP/1.1\r\nhost: x\r\n\r\n"


def invoke(node, value, *headers):
    target = {"workerId": "w", "workerType": "*", "hostId": "*", "processId": "*"}
    payload = {"kind": "inline", "value": value}
    envelope = {
        "id": os.urandom(8).hex(),
        "node": node,
        "target": target,
        "payload": payload,
        "stoppable": True,
    }
    body = json.dumps(envelope).encode()
    lines = [
        "POST /ditto/invoke HTTP/1.1",
        "Host: x",
        f"Authorization: Bearer {TOKEN}",
        "X-Ditto-Protocol: 1",
    ]
    return "\r\n".join([*lines, f"Content-Length: {len(body)}", *headers, "", ""]).encode(), body


@pytest.fixture
async def port():
    worker = define_worker("W", nodes={"W.ECHO": remote.echo, "W.HOLD": remote.hold})
    async with Runtime(workers=[worker]) as runtime, http_server(runtime) as port:
        yield port


async def statuses(caller):
    """Read until the server hangs up."""
    with anyio.fail_after(60):
        text = b"".join([piece async for piece in caller])
    return [int(status) for status in re.findall(rb"HTTP/1.1 (\d+)", text)]


@pytest.mark.parametrize("moment", ["at once", "in a head", "in a body", "in a call", "after a reply"])
async def test_a_connection_is_let_go_when_its_caller_hangs_up(port, tmp_path, moment):
    trail = remote.Trail(tmp_path)
    head, body = invoke("W.HOLD", trail.folder)
    sent = {
        "in a head": head[:30],
        "in a body": head + body[:9],
        "in a call": head + body,
        "after a reply": HEALTH,
    }
    async with await anyio.connect_tcp("127.0.0.1", port) as witness:
        await witness.send(HEALTH)
        await witness.receive()
        before = len(os.listdir("/dev/fd"))
        async with await anyio.connect_tcp("127.0.0.1", port) as caller:
            await until(lambda: len(os.listdir("/dev/fd")) == before + 2)
            await caller.send(sent.get(moment, b""))
            if moment == "in a call":
                await trail.wait("started")
            elif moment == "after a reply":
                await caller.receive()
        await until(lambda: len(os.listdir("/dev/fd")) <= before)
    assert trail.has("cleaned") == (moment == "in a call")


async def test_requests_that_are_sent_together_are_answered_in_turn(port):
    last = b"".join(invoke("W.ECHO", 2, "Connection: close"))
    async with await anyio.connect_tcp("127.0.0.1", port) as caller:
        await caller.send(b"".join(invoke("W.ECHO", 1)) + HEALTH + HEALTH.replace(b"GET", b"HEAD") + last)
        assert await statuses(caller) == [200, 200, 404, 200]


async def test_a_caller_that_expects_it_is_told_to_go_on(port):
    head, body = invoke("W.ECHO", 1, "Expect: 100-continue", "Connection: close")
    async with await anyio.connect_tcp("127.0.0.1", port) as caller:
        await caller.send(head)
        assert (await caller.receive()).startswith(b"HTTP/1.1 100")
        await caller.send(body)
        assert await statuses(caller) == [200]


@pytest.mark.parametrize("nonsense", [b"hello\r\n\r\n", b"GET /\xff HTTP/1.1\r\nhost: x\r\n\r\n"])
async def test_what_is_not_http_is_refused_quietly(port, caplog, nonsense):
    async with await anyio.connect_tcp("127.0.0.1", port) as caller:
        await caller.send(nonsense)
        assert await statuses(caller) == [400]
    assert not caplog.records


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="limits another process")
async def test_a_server_that_runs_out_of_descriptors_goes_on_when_some_are_free(anyio_backend):
    with Server("http", f"--backend={anyio_backend}") as server:
        pid, port = server.process.pid, urlsplit(server.url).port

        async def ask():
            async with await anyio.connect_tcp("127.0.0.1", port) as caller:
                await caller.send(HEALTH)
                return await caller.receive()

        await ask()  # so that it has imported all that it needs
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (30, 30))
        async with AsyncExitStack() as crowd:
            for _ in range(40):
                await crowd.enter_async_context(await anyio.connect_tcp("127.0.0.1", port))
            await until(lambda: len(os.listdir(f"/proc/{pid}/fd")) == 30)
        assert (await ask()).startswith(b"HTTP/1.1 200")
