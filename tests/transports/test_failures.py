"""Remote calls that go wrong: lost workers, lost brokers, stops that nobody confirms, and restarts."""

import collections
import socket
import uuid
from contextlib import ExitStack
from functools import partial

import anyio
import pytest

from ditto_trio import (
    Graph,
    NoWorkerAvailableError,
    RunRecord,
    Runtime,
    TransportError,
    WorkerAddress,
    define_worker,
)
from ditto_trio.adapters.nats import _transport as nats_transport
from ditto_trio.transports import create_ipc_transport, serve_worker_ipc
from tests.support import remote
from tests.support.nats import NatsServer
from tests.support.placements import Server, calling, cancel_when, until
from tests.support.programs import free_port

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["ipc", "http", "nats"])
def kind(request):
    return request.param


@pytest.fixture
def start(request, kind):
    return partial(Server, kind, nats=request.getfixturevalue("broker") if kind == "nats" else None)


@pytest.fixture
def server(kind, start, shared_servers):
    stack, servers = shared_servers
    if kind not in servers:
        servers[kind] = stack.enter_context(start("--host-id=far", "--process-id=p"))
    return servers[kind]


async def failure_of(call):
    with pytest.raises(TransportError) as caught:
        await call
    return caught.value.code, caught.value.status


async def test_a_killed_worker_leaves_its_call_unknown_and_only_an_idempotent_step_moves_on(
    start, tmp_path, monkeypatch
):
    monkeypatch.setattr(nats_transport, "_SILENCE", 1.5)
    trails = {name: remote.Trail(tmp_path / name) for name in ("once", "again")}
    records, ran_here = {name: RunRecord() for name in trails}, []

    async def spare(folder, ctx):
        ran_here.append(folder)

    async def run(name):
        (tmp_path / name).mkdir()
        graph = Graph(name).node(
            "s", "LAB.HOLD", [], lambda *_: trails[name].folder, idempotent=name == "again"
        )
        try:
            await runtime.run(graph, None, record=records[name])
        except TransportError as error:
            assert error.status == "outcome_unknown"

    with start() as server:
        async with calling(server) as runtime, anyio.create_task_group() as group:
            for name, trail in trails.items():
                group.start_soon(run, name)
                await trail.wait("started")
            await runtime.register(define_worker("LAB", nodes={"LAB.HOLD": spare}))
            server.process.kill()
    assert {name: record.steps["s"].status for name, record in records.items()} == {
        "once": "unknown",
        "again": "succeeded",
    }
    assert ran_here == [trails["again"].folder]


async def test_a_stop_that_is_not_confirmed_in_time_is_unknown(server, trail):
    record = RunRecord()
    async with calling(server, stop_timeout=0.05) as runtime:
        await cancel_when(trail, "started", partial(runtime.invoke, "LAB.BLOCK", trail.folder, record=record))
        trail.mark("go")
        assert (
            await runtime.invoke("LAB.ECHO", "the late reply does no harm") == "the late reply does no harm"
        )
    assert record.steps["LAB.BLOCK"].status == "unknown"


async def test_without_remote_cancel_the_handler_goes_on(server, trail):
    record = RunRecord()
    async with calling(server, remote_cancel=False) as runtime:
        await cancel_when(trail, "started", partial(runtime.invoke, "LAB.HOLD", trail.folder, record=record))
        await runtime.invoke("LAB.ECHO", "a cancel would have arrived by now")
        trail.mark("go")
        await trail.wait("finished")
    assert record.steps["LAB.HOLD"].status == "unknown"


async def test_the_transports_own_timeout_stops_the_handler(server, trail):
    async with calling(server) as runtime:
        runtime._registry.transports["far"]._timeout = 0.2  # only now, as listing the workers may take longer
        assert await failure_of(runtime.invoke("LAB.HOLD", trail.folder)) == ("TIMEOUT", "outcome_unknown")
        assert trail.has("cleaned") == trail.has("started")


async def test_a_cancel_that_overtakes_its_request_keeps_it_from_running(server, trail):
    record = RunRecord()
    async with calling(server) as runtime:
        transport = runtime._registry.transports["far"]
        send, cancel, held = transport.send_request, transport.send_cancel, []

        def cancel_first(call):
            cancel(call)
            group.start_soon(send_later, call)

        async def send_later(call):
            with anyio.CancelScope(shield=True):
                await anyio.sleep(0.3)
                assert call.reply is None, "the worker's ignorance of the call was taken for a confirmation"
                send(call)

        transport.send_request, transport.send_cancel = held.append, cancel_first
        async with anyio.create_task_group() as group:
            group.start_soon(partial(runtime.invoke, "LAB.HOLD", trail.folder, record=record))
            await until(lambda: held)
            group.cancel_scope.cancel()
    assert record.steps["LAB.HOLD"].status == "cancelled"
    assert not trail.has("started")


@pytest.mark.parametrize(("node", "status"), [("LAB.HOLD", "cancelled"), ("LAB.BLOCK", "unknown")])
async def test_a_worker_passes_the_stop_on_to_its_own_remote_calls(server, trail, node, status):
    record, (ours, theirs) = RunRecord(), socket.socketpair()
    relay = Runtime(workers=[define_worker("MID", nodes={"MID.RELAY": remote.relay})])
    with ours, theirs:
        patience = 30 if status == "cancelled" else 0.05
        async with calling(server, runtime=relay, stop_timeout=patience), anyio.create_task_group() as group:
            await group.start(serve_worker_ipc, relay, theirs)
            async with (
                create_ipc_transport(id="mid", channel=ours, stop_timeout=60) as ipc,
                Runtime() as runtime,
            ):
                assert [each.address.worker_type for each in await ipc.register_workers(runtime)] == ["MID"]
                call = partial(runtime.invoke, "MID.RELAY", [node, trail.folder], record=record)
                await cancel_when(trail, "started", call)
                assert trail.has("cleaned") == (status == "cancelled")
                trail.mark("go")
            group.cancel_scope.cancel()
    assert record.steps["MID.RELAY"].status == status


async def test_what_cannot_be_sent_is_refused_and_what_cannot_come_back_is_unknown(server):
    async with calling(server) as runtime:
        for input in (object(), float("nan"), "x" * 2**24):
            call = runtime.invoke("LAB.ECHO", input, wait_for_worker=600)
            assert await failure_of(call) == ("INVALID_REQUEST", "not_sent")
        deep = []
        for _ in range(200):
            deep = [deep]
        assert await failure_of(runtime.invoke("LAB.ECHO", deep)) == ("INVALID_REQUEST", "not_sent")
        assert await failure_of(runtime.invoke("LAB.ORDER", {"name": 1})) == ("INVALID_INPUT", "not_sent")
        assert await failure_of(runtime.invoke("LAB.INFLATE", 2**24)) == (
            "RESPONSE_TOO_LARGE",
            "outcome_unknown",
        )
        assert await failure_of(runtime.invoke("LAB.INFLATE", 0)) == ("INVALID_OUTPUT", "outcome_unknown")
        assert await runtime.invoke("LAB.ECHO", "\ud800 still works") == "\ud800 still works"


async def test_an_address_reaches_only_the_public_nodes_of_exactly_that_worker(server):
    async with server.transport() as transport, Runtime(transports=[transport]) as runtime:
        for worker_id, worker_type in (("lab", "LAB"), ("one", "LAB"), ("nobody", "LAB")):
            address = WorkerAddress(
                worker_id=worker_id, worker_type=worker_type, host_id="far", process_id="p"
            )
            runtime.register_remote(
                address=address, capabilities=["LAB.ECHO", "LAB.PRIVATE"], transport_id="far"
            )
        assert await runtime.invoke("LAB.ECHO", 1, worker_id="lab") == 1
        for node, worker_id in (("LAB.PRIVATE", "lab"), ("LAB.ECHO", "one"), ("LAB.ECHO", "nobody")):
            with pytest.raises(NoWorkerAvailableError):
                await runtime.invoke(node, 1, worker_id=worker_id)
        assert [await runtime.invoke("LAB.ECHO", n) for n in range(3)] == [0, 1, 2]  # unpinned calls move on


async def test_a_drain_that_runs_out_cancels_the_handler_and_exits_cleanly(start, trail):
    async def terminate():
        await trail.wait("started")
        server.terminate()

    with start("--drain-timeout=0.05") as server:
        async with calling(server) as runtime, anyio.create_task_group() as group:
            group.start_soon(terminate)
            failure = await failure_of(runtime.invoke("LAB.HOLD", trail.folder))
        assert (failure, await server.exit_status()) == (("REMOTE_CANCELLED", "outcome_unknown"), 0)
    assert trail.has("cleaned")


async def test_a_closed_transport_refuses_calls(server):
    async with Runtime() as runtime:
        async with server.transport() as transport:
            await transport.register_workers(runtime, ["LAB.ECHO"])
        assert not transport.available
        with pytest.raises(NoWorkerAvailableError):
            await runtime.invoke("LAB.ECHO", 1)


async def test_an_error_in_the_transports_block_comes_out_as_itself(server):
    with pytest.raises(KeyError):
        async with server.transport():
            raise KeyError


async def test_a_broker_restart_ends_calls_in_flight_and_both_ends_recover(trail):
    async def restart():
        await trail.wait("started")
        broker.stop()
        await until(lambda: not runtime.workers()[0].available)
        await anyio.to_thread.run_sync(broker.start)

    with NatsServer() as broker, Server("nats", nats=broker) as server:
        async with calling(server) as runtime, anyio.create_task_group() as group:
            group.start_soon(restart)
            failure = await failure_of(runtime.invoke("ONE.HOLD", trail.folder))
            assert failure == ("COMMUNICATION_ERROR", "outcome_unknown")
            await trail.wait("cleaned")
            assert await runtime.invoke("ONE.ECHO", "back", wait_for_worker=60) == "back"


@pytest.mark.parametrize("kind", ["http", "nats"])
async def test_a_rolling_restart_under_load_loses_and_repeats_no_call(start, tmp_path, anyio_backend):
    log, served_by, made, done = tmp_path / "log", collections.Counter(), 0, False

    async def keep_calling():
        nonlocal made
        while not done:
            made += 1
            served_by[
                await runtime.invoke("TWO.EFFECT", {"log": str(log), "n": made}, wait_for_worker=60)
            ] += 1

    prefix = uuid.uuid4().hex
    replicas = [
        partial(start, f"--backend={anyio_backend}", prefix=prefix, port=free_port()) for _ in range(3)
    ]
    with ExitStack() as stack:
        servers = [stack.enter_context(each) for each in [replica() for replica in replicas]]
        called = servers if servers[0].kind == "http" else servers[:1]
        async with calling(*called) as runtime, anyio.create_task_group() as group:
            for _ in range(8):
                group.start_soon(keep_calling)
            for old, replica in zip(servers, replicas, strict=True):
                await until(lambda old=old: served_by[old.process.pid])
                old.terminate()
                assert await old.exit_status() == 0
                new = await anyio.to_thread.run_sync(stack.enter_context, replica())
                await until(lambda new=new: served_by[new.process.pid])
            done = True
    assert sorted(map(int, log.read_text().split())) == list(range(1, made + 1))
    assert len(served_by) == 6
