"""A Node program that knows only the plain protocol can call us, and be called."""

import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from ditto_trio import Runtime, TransportError, WorkerAddress
from ditto_trio.transports import create_http_transport, create_ipc_transport
from tests.support.docs import ROOT
from tests.support.placements import TOKEN, Server
from tests.support.programs import require_program

ECHOED = {
    "invocationId": "call-0",
    "payload": {"kind": "inline", "value": {"text": "é\u2028😀", "none": None}},
}
COUNTED = {"invocationId": "call-2", "payload": {"kind": "inline", "value": 3}}
ADDRESS = ("--host-id=far", "--process-id=p")


@contextmanager
def node(*args, env=(), **options):
    command = [require_program("node"), Path(__file__).with_name("peer.mjs"), *args]
    env = {**os.environ, "DITTO_TRANSPORT_HTTP_WORKER_TOKEN": TOKEN, **dict(env)}
    with subprocess.Popen(command, cwd=ROOT, env=env, stdout=subprocess.PIPE, **options) as process:
        try:
            yield process
        finally:
            process.kill()


async def call_node(opening):
    async with opening as transport, Runtime(transports=[transport]) as runtime:
        address = WorkerAddress(worker_id="js", worker_type="JS", host_id="far", process_id="js")
        runtime.register_remote(address=address, capabilities=["JS.DOUBLE", "JS.FAIL"], transport_id="js")
        assert await runtime.invoke("JS.DOUBLE", "é\n😀") == ["é\n😀", "é\n😀"]
        async with runtime.stream(runtime.invoke, "JS.DOUBLE", None) as events:
            assert [event.kind async for event in events] == ["started", "ended"]
        assert events.result == [None, None]
        with pytest.raises(TransportError) as caught:
            await runtime.invoke("JS.FAIL", 1)
        assert (caught.value.code, caught.value.status) == ("REMOTE_ERROR", "outcome_unknown")


@pytest.mark.anyio
async def test_we_call_a_node_child():
    ours, theirs = socket.socketpair()
    env = {"NODE_CHANNEL_FD": str(theirs.fileno()), "NODE_CHANNEL_SERIALIZATION_MODE": "json"}
    with ours, theirs, node("serve-ipc", env=env, pass_fds=[theirs.fileno()]):
        await call_node(create_ipc_transport(id="js", channel=ours))


@pytest.mark.anyio
async def test_we_call_a_node_server():
    with node("serve-http") as server:
        url = f"http://127.0.0.1:{int(server.stdout.readline())}/ditto/invoke"
        await call_node(create_http_transport(id="js", url=url, token=TOKEN))


def test_node_calls_our_server():
    with Server("http", *ADDRESS) as server, node("call-http", server.url) as caller:
        echoed, failed, counted = json.load(caller.stdout)
    assert (echoed, counted) == ([200, "1", ECHOED], [200, "1", COUNTED])
    assert (failed[0], failed[2]["error"]) == (500, "Worker invocation failed")


def test_node_calls_our_child_which_exits_when_it_disconnects():
    command = [
        sys.executable,
        "-m",
        "ditto_trio.cli",
        "serve",
        "tests.support.remote:workers",
        "--ipc",
        *ADDRESS,
    ]
    with node("call-ipc", *command) as caller:
        outcome = json.load(caller.stdout)
    echoed, failed, counted = outcome["seen"]
    assert echoed == {"protocol": "ditto:invoke:1", "kind": "response", "id": "call-0", "result": ECHOED}
    assert (failed["error"], counted["result"], outcome["status"]) == ("Worker invocation failed", COUNTED, 0)
