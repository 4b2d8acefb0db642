"""Built-in nodes, and values, as other peers send them."""

import json
import socket

import anyio
import pytest
from anyio.abc import UNIXSocketStream
from anyio.streams.buffered import BufferedByteReceiveStream

from ditto_trio import (
    DittoError,
    NodeResult,
    RunRecord,
    Runtime,
    WorkerAddress,
    create_context_worker,
    create_memory_worker,
    define_worker,
)
from ditto_trio.transports import create_ipc_transport, serve_worker_ipc
from ditto_trio.workers import context, memory
from tests.support.both_ends import transport_to
from tests.support.remote import echo

pytestmark = pytest.mark.anyio

ANY_WORKER = {"workerId": "w", "workerType": "*", "hostId": "*", "processId": "*"}


@pytest.fixture
async def runtime(tmp_path):
    """A runtime that knows the far workers' nodes only by their names."""
    own = define_worker("MEMORY", nodes={"MEMORY.DELETE": echo})
    async with (
        memory.SqliteMemoryStore(tmp_path / "memory.db") as store,
        Runtime(workers=[create_context_worker(), create_memory_worker(store=store), own]) as far,
        transport_to(far, "ipc") as transport,
        Runtime(transports=[transport]) as near,
    ):
        for worker, name in zip(far.workers(), ["CONTEXT.LOAD", "MEMORY.GET", "MEMORY.DELETE"], strict=True):
            near.register_remote(address=worker.address, capabilities=[name], transport_id="ipc")
        yield near


async def test_a_plain_name_gives_the_built_in_type_and_a_failure_fails_the_step(runtime):
    record = RunRecord()
    result = await runtime.invoke("MEMORY.GET", {"ids": 7}, record=record)
    assert isinstance(result, NodeResult)
    assert (result.status, record.steps["MEMORY.GET"].status) == ("failed", "failed")


async def test_a_node_of_ones_own_under_a_built_in_name_keeps_its_values(runtime):
    assert await runtime.invoke("MEMORY.DELETE", {"mine": 1}) == {"mine": 1}


async def test_unknown_keys_are_ignored_at_any_depth_and_wrong_values_are_not(runtime):
    source = {"id": "m1", "content": "tea", "key": "drink"}
    loaded = await runtime.invoke("CONTEXT.LOAD", {"sources": [source], "later": True})
    assert isinstance(loaded, context.Context)
    assert [item.content for item in loaded.items] == ["tea"]
    assert (await runtime.invoke("MEMORY.GET", {"ids": ["m1"], "later": True})).status == "success"
    with pytest.raises(DittoError):
        await runtime.invoke("CONTEXT.LOAD", {"sources": 7})


async def say(peer, kind, id, **fields):
    await peer.send(
        json.dumps({"protocol": "ditto:invoke:1", "kind": kind, "id": id, **fields}).encode() + b"\n"
    )


async def hear(peer):
    return json.loads(await BufferedByteReceiveStream(peer).receive_until(b"\n", 2**16))


async def test_over_ipc_a_missing_input_is_null():
    ours, theirs = socket.socketpair()
    envelope = {"id": "a", "node": "W.ECHO", "target": ANY_WORKER, "payload": {"kind": "inline"}}
    with theirs:
        async with (
            await UNIXSocketStream.from_socket(ours) as peer,
            anyio.create_task_group() as group,
            Runtime(workers=[define_worker("W", nodes={"W.ECHO": echo})]) as runtime,
        ):
            await group.start(serve_worker_ipc, runtime, theirs)
            await say(peer, "request", "a", envelope=envelope)
            assert (await hear(peer))["result"]["payload"] == {"kind": "inline", "value": None}


async def test_over_ipc_a_missing_output_is_null():
    async def answer():
        id = (await hear(peer))["id"]
        await say(peer, "response", id, result={"invocationId": id, "payload": {"kind": "inline"}})

    ours, theirs = socket.socketpair()
    address = WorkerAddress(worker_id="w", worker_type="W", host_id="h", process_id="p")
    with theirs:
        async with (
            await UNIXSocketStream.from_socket(ours) as peer,
            create_ipc_transport(id="t", channel=theirs) as transport,
            Runtime(transports=[transport]) as runtime,
            anyio.create_task_group() as group,
        ):
            runtime.register_remote(address=address, capabilities=["W.DO"], transport_id="t")
            group.start_soon(answer)
            assert await runtime.invoke("W.DO", 1) is None
