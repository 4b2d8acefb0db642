"""Whatever a peer sends, a receiver runs only valid requests and goes on serving."""

import json
import socket
import uuid
from contextlib import ExitStack, contextmanager

import anyio
import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ditto_trio import RunRecord, Runtime, TransportError, WorkerAddress
from ditto_trio.transports import create_ipc_transport
from tests.support.nats import PASSWORD
from tests.support.placements import TOKEN, Server

TARGET = {"workerId": "lab", "workerType": "LAB", "hostId": "far", "processId": "p"}
OPTIONAL = ["source", "execution", "operationId", "trace", "timeoutMs", "deadlineMs", "stoppable", "progress"]

values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["kind", "value", "reference", "uri", "id", *TARGET]), inner, max_size=4
        )
    ),
    max_leaves=6,
)
changes = st.dictionaries(st.sampled_from(["id", "node", "target", "payload", *OPTIONAL]), values, max_size=2)


def envelope(id, value, **changed):
    fields = {"id": id, "node": "LAB.ECHO", "target": TARGET, "payload": {"kind": "inline", "value": value}}
    return json.dumps(fields | changed).encode()


garbage = st.binary(max_size=40) | values.map(lambda value: json.dumps(value).encode())
garbage |= changes.map(
    lambda changed: envelope("garbage", "garbage", **changed) if "id" not in changed else b""
)
garbage |= st.integers(0, 150).map(lambda cut: envelope("garbage", "garbage")[:cut])


@contextmanager
def speaking_http(server):
    headers = {"authorization": f"Bearer {TOKEN}", "x-ditto-protocol": "1"}

    def exchange(bad, good, id):
        assert client.post(server.url.replace("invoke", "cancel"), content=bad).status_code in (202, 400)
        response = client.post(server.url, content=bad)
        assert response.headers["x-ditto-protocol"] == "1"  # our answer, and not the web server's to a crash
        return client.post(server.url, content=good).json()

    with httpx.Client(headers=headers, trust_env=False, timeout=60) as client:
        yield exchange


@contextmanager
def speaking_ipc(server):
    def exchange(bad, good, id):
        packet = b'{"protocol":"ditto:invoke:1","kind":"request","id":"%s","envelope":%s}\n'
        server.channel.sendall(bad + b"\n" + packet % (b"garbage", bad) + packet % (id.encode(), good))
        return next(reply["result"] for reply in map(json.loads, lines) if reply["id"] == id)

    with server.channel.makefile("rb") as lines:
        yield exchange


@contextmanager
def speaking_nats(server):
    def exchange(bad, good, id):
        own = "process.far.p"
        sent = [("node.LAB.ECHO", "bad", bad), ("cancel", "", bad), (own, "", bad), (own, id, good)]
        for subject, reply, data in sent:
            head = f"PUB {server.prefix}.{subject} {reply and 'in.' + reply} {len(data)}\r\n"
            connection.sendall(head.encode() + data + b"\r\n")
        for line in lines:
            if line == b"PING\r\n":
                connection.sendall(b"PONG\r\n")
            elif line.startswith(f"MSG in.{id} ".encode()) and (reply := json.loads(next(lines))):
                return reply["result"]

    with socket.create_connection(("127.0.0.1", server.nats.port)) as connection:
        hello = json.dumps({"user": "ditto", "pass": PASSWORD, "verbose": False})
        connection.sendall(f"CONNECT {hello}\r\nSUB in.* 1\r\n".encode())
        with connection.makefile("rb") as lines:
            yield exchange


@pytest.fixture(scope="module", params=["http", "ipc", "nats"])
def exchange(request):
    kind = request.param
    nats = request.getfixturevalue("broker") if kind == "nats" else None
    with ExitStack() as stack:
        server = stack.enter_context(Server(kind, "--host-id=far", "--process-id=p", nats=nats))
        yield stack.enter_context(
            {"http": speaking_http, "ipc": speaking_ipc, "nats": speaking_nats}[kind](server)
        )


@settings(max_examples=150)
@given(bad=garbage)
def test_a_receiver_answers_the_next_request_after_any_garbage(exchange, bad):
    id = uuid.uuid4().hex
    assert exchange(bad, envelope(id, id), id) == {
        "invocationId": id,
        "payload": {"kind": "inline", "value": id},
    }


@pytest.mark.anyio
@pytest.mark.parametrize(
    "rest",
    [
        b'"result":{"invocationId":"another","payload":{"kind":"inline","value":1}}}',
        b'"result":null}',
        b'"result":{"invocationId":',
        b'"result":"' + b"x" * 100_000 + b'"}',
    ],
    ids=["wrong id", "no result", "cut off", "oversized"],
)
async def test_a_bad_reply_over_ipc_ends_its_call_and_no_other(rest):
    async def answer():
        good = b'"result":{"invocationId":"ID","payload":{"kind":"inline","value":1}}}'
        for text in (rest, good):
            id = json.loads(await stream.receive())["id"].encode()
            head = b'not JSON\n[]\n{"protocol":"ditto:invoke:1","kind":"response","id":"ID",'
            await stream.send((head + text).replace(b"ID", id) + b"\n")

    record, (ours, theirs) = RunRecord(), socket.socketpair()
    with ours:
        async with (
            await anyio.abc.UNIXSocketStream.from_socket(theirs) as stream,
            create_ipc_transport(id="far", channel=ours, max_body_bytes=1000) as transport,
            Runtime(transports=[transport]) as runtime,
            anyio.create_task_group() as group,
        ):
            group.start_soon(answer)
            address = WorkerAddress(worker_id="w", worker_type="LAB", host_id="far", process_id="p")
            runtime.register_remote(address=address, capabilities=["LAB.ECHO"], transport_id="far")
            with pytest.raises(TransportError) as caught:
                await runtime.invoke("LAB.ECHO", 1, record=record)
            assert await runtime.invoke("LAB.ECHO", 1) == 1
    assert (caught.value.code, record.steps["LAB.ECHO"].status) == ("INVALID_RESPONSE", "unknown")
