"""What only NATS does. tests/transports holds what it shares with the other transports."""

import socket
from contextlib import AsyncExitStack
from functools import partial

import anyio
import pytest

from ditto_trio import (
    ConfigError,
    ContractError,
    Event,
    NoWorkerAvailableError,
    Runtime,
    TransportError,
    define_worker,
)
from ditto_trio.adapters.nats import (
    _transport,
    create_nats_event_fabric,
    create_nats_transport,
    serve_worker_nats,
)
from tests.support.nats import PASSWORD, NatsServer
from tests.support.placements import Server, calling, until
from tests.support.programs import free_port
from tests.support.remote import Trail

pytestmark = pytest.mark.anyio


async def test_calls_fill_every_replica_before_one_is_refused(broker):
    release, running = anyio.Event(), []

    async def hold(_, ctx):
        running.append(ctx.worker.process_id)
        await release.wait()

    async with AsyncExitStack() as stack:
        transport = await stack.enter_async_context(create_nats_transport(id="far", url=broker.url))
        runtime = await stack.enter_async_context(Runtime())
        await transport.register_workers(runtime, ["W.HOLD"])
        with pytest.raises(NoWorkerAvailableError):
            await runtime.invoke("W.HOLD", None)

        servers = await stack.enter_async_context(anyio.create_task_group())
        for name in "abc":
            worker = define_worker("W", nodes={"W.HOLD": hold}, concurrency=2)
            replica = await stack.enter_async_context(Runtime(workers=[worker, worker], process_id=name))
            await servers.start(serve_worker_nats, replica, broker.url)
        for _ in range(2):  # the second time, the replicas have had to join their group again
            release, running = anyio.Event(), []
            async with anyio.create_task_group() as calls:
                for _ in range(12):
                    calls.start_soon(runtime.invoke, "W.HOLD", None)
                await until(lambda running=running: len(running) == 12)
                with pytest.raises(NoWorkerAvailableError):
                    await runtime.invoke("W.HOLD", None)
                release.set()
            assert sorted(running) == sorted("abc" * 4)


@pytest.mark.parametrize("name", ["W.*", "W.>", "W.a b\r\n", "W..é", "W." + "x" * 5000], ids=len)
async def test_a_nodes_name_is_only_a_name_and_prefixes_keep_deployments_apart(broker, name):
    async def echo(value, ctx):
        return value

    async with anyio.create_task_group() as group, Runtime() as runtime:
        async with Runtime(workers=[define_worker("W", nodes={name: echo})]) as replica:
            await group.start(partial(serve_worker_nats, replica, broker.url, prefix="acme.test"))
            async with create_nats_transport(id="other", url=broker.url) as transport:
                await transport.register_workers(runtime, [name])
                with pytest.raises(NoWorkerAvailableError):
                    await runtime.invoke(name, 1)
            async with create_nats_transport(id="far", url=broker.url, prefix="acme.test") as transport:
                await transport.register_workers(runtime, [name, "W.OTHER"])
                assert await runtime.invoke(name, 1) == 1
                with pytest.raises(NoWorkerAvailableError):
                    await runtime.invoke("W.OTHER", 1)


async def test_a_handler_that_blocks_its_loop_is_not_taken_for_dead(broker, tmp_path, monkeypatch):
    monkeypatch.setattr(_transport, "_SILENCE", 2.5)

    async def release():
        await anyio.sleep(3)
        Trail(tmp_path).mark("go")

    with Server("nats", nats=broker) as server:
        async with calling(server) as runtime, anyio.create_task_group() as group:
            group.start_soon(release)
            assert await runtime.invoke("LAB.BLOCK", str(tmp_path)) == "blocked"


async def test_two_replicas_with_one_address_never_both_run_a_call(broker):
    ran = []

    async def note(number, ctx):
        ran.append(number)

    workers = {"w": define_worker("W", nodes={"W.NOTE": note})}
    async with (
        anyio.create_task_group() as servers,
        Runtime(workers=workers, process_id="p") as old,
        Runtime(workers=workers, process_id="p") as new,
        create_nats_transport(id="far", url=broker.url) as transport,
        Runtime(transports=[transport]) as runtime,
    ):
        for replica in (old, new):
            await servers.start(serve_worker_nats, replica, broker.url)
        runtime.register_remote(address=old.workers()[0].address, capabilities=["W.NOTE"], transport_id="far")
        for number in range(20):
            await runtime.invoke("W.NOTE", number)
    assert ran == list(range(20))


async def test_a_caller_that_alone_loses_its_connection_has_its_handler_cancelled(broker):
    cancelled = anyio.Event()

    async def cut_the_caller_off(_, ctx):
        transport._link._client._transport._io_writer.get_extra_info("socket").shutdown(socket.SHUT_RDWR)
        try:
            await anyio.sleep_forever()
        finally:
            cancelled.set()

    with anyio.fail_after(60):
        async with (
            anyio.create_task_group() as servers,
            Runtime(workers=[define_worker("W", nodes={"W.CUT": cut_the_caller_off})]) as replica,
            create_nats_transport(id="far", url=broker.url, timeout=600) as transport,
            Runtime() as runtime,
        ):
            await servers.start(serve_worker_nats, replica, broker.url)
            await transport.register_workers(runtime, ["W.CUT"])
            with pytest.raises(TransportError, match="NATS is lost"):
                await runtime.invoke("W.CUT", None)
            await cancelled.wait()


async def test_a_connection_that_fails_says_why_without_the_password(broker):
    wrong_port = broker.url.replace(str(broker.port), str(free_port()))
    wrong_password, comma = (broker.url.replace(PASSWORD, PASSWORD + more) for more in ("x", ",x"))
    for url, why in ((wrong_port, "refused"), (wrong_password, "Authorization"), (comma, "invalid")):
        with pytest.raises(TransportError, match=why) as caught:
            async with create_nats_transport(id="far", url=url):
                pass
        assert PASSWORD not in str(caught.value)


async def test_wrong_options_are_named(broker):
    with pytest.raises(ConfigError, match="prefix"):
        create_nats_transport(id="far", url=broker.url, prefix="a.>")
    async with create_nats_transport(id="far", url=broker.url) as transport, Runtime() as runtime:
        with pytest.raises(ConfigError, match="Name the nodes"):
            await transport.register_workers(runtime)


async def test_events_reach_other_runtimes_in_order_until_they_unsubscribe(broker):
    heard, wild = [], []
    async with (
        create_nats_event_fabric(broker.url) as one,
        create_nats_event_fabric(broker.url) as other,
        Runtime(events=one) as sender,
        Runtime(events=other) as listener,
    ):
        unsubscribe = listener.subscribe("order.paid", lambda event: heard.append(event.payload))
        listener.subscribe("order.*", wild.append)
        await listener.drain_events()
        for n in range(3000):
            await sender.emit(Event(type="order.paid", payload={"n": n}))
        await sender.drain_events()
        assert await listener.drain_events() == []
        assert heard == [{"n": n} for n in range(3000)]

        unsubscribe()
        await sender.emit(Event(type="order.paid"))
        with pytest.raises(ContractError, match="over NATS's"):
            await sender.emit(Event(type="order.paid", payload="x" * 2**20))
        await sender.drain_events()
        await listener.drain_events()
    assert (len(heard), wild) == (3000, [])


async def test_draining_a_backlog_of_events_lets_their_handlers_emit(broker, monkeypatch):
    monkeypatch.setattr("ditto_trio.runtime._events.inbox.QUEUE_LIMIT", 4)
    monkeypatch.setattr("ditto_trio.adapters.nats._link._BACKLOG", 4)
    handled, draining = [], anyio.Event()

    async def pass_on(event):
        await draining.wait()
        await runtime.emit(Event(type="out"))
        handled.append(event.payload)

    with anyio.fail_after(60):
        async with create_nats_event_fabric(broker.url) as fabric, Runtime(events=fabric) as runtime:
            runtime.subscribe("in", pass_on)
            for number in range(40):
                await runtime.emit(Event(type="in", payload=number))
            draining.set()
            await runtime.drain_events()
            assert handled == list(range(40))


async def test_a_closing_runtime_still_handles_what_its_work_emitted(broker):
    heard = []
    async with create_nats_event_fabric(broker.url) as fabric, Runtime(events=fabric) as runtime:
        runtime.subscribe("bye", heard.append)
        await runtime.emit(Event(type="bye"))
    assert heard == [Event(type="bye")]


async def test_events_fail_loudly_while_the_broker_is_down_and_flow_again_afterwards():
    heard = []
    with NatsServer() as broker:
        async with create_nats_event_fabric(broker.url) as fabric, Runtime(events=fabric) as runtime:
            runtime.subscribe("e", heard.append)
            broker.stop()
            await until(lambda: not fabric._link.connected)
            with pytest.raises(TransportError, match="no connection"):
                await runtime.emit(Event(type="e", payload="lost"))
            await anyio.to_thread.run_sync(broker.start)
            await until(lambda: fabric._link.connected)
            await runtime.emit(Event(type="e", payload="back"))
    assert [event.payload for event in heard] == ["back"]
