import contextvars

import anyio
import pytest

from ditto_trio import Event, GraphError, LocalEventFabric, RunStoppedError, Runtime, RuntimeClosedError
from ditto_trio.runtime._events.inbox import QUEUE_LIMIT
from tests.support.lab import DO, Gate, background, gives, lab, settle

pytestmark = pytest.mark.anyio

PING = Event(type="ping")


async def test_emit_only_accepts_and_drain_waits_for_the_handlers():
    gate = Gate()
    async with Runtime() as runtime:
        runtime.subscribe("ping", gate)
        await runtime.emit(PING)
        async with background(runtime.drain_events) as drain:
            await settle()
            assert not drain.done
            gate.open()
    assert (gate.ctx, drain.result) == (PING, [])


async def test_each_subscription_gets_its_type_in_order_until_it_is_removed():
    seen = []
    async with Runtime() as runtime:
        remove = runtime.subscribe("n", seen.append)
        runtime.subscribe("n", seen.append)
        await runtime.emit(Event(type="n", payload=0))
        await runtime.drain_events()
        remove()
        remove()
        for number in range(1, 20):
            await runtime.emit(Event(type="n", payload=number))
        await runtime.emit(PING)
    assert [event.payload for event in seen] == [0, *range(20)]


async def test_failures_are_handed_over_once_and_do_not_stop_other_handlers():
    seen = []
    async with Runtime() as runtime:
        runtime.subscribe("ping", lambda event: 1 / 0)
        runtime.subscribe("ping", seen.append)
        await runtime.emit(PING)
        (failure,) = await runtime.drain_events()
        assert await runtime.drain_events() == []
    assert (failure.event, type(failure.error), seen) == (PING, ZeroDivisionError, [PING])


async def test_handler_belongs_to_the_runtime_not_to_the_call_that_emitted(native):
    gate, variable, seen = Gate(), contextvars.ContextVar("variable", default="runtime"), []

    async def emit(ctx):
        variable.set("step")
        await ctx.emit(PING)
        await anyio.sleep_forever()

    async with lab() as runtime:
        runtime.subscribe("ping", gate)
        runtime.subscribe("ping", lambda event: seen.append(variable.get()))
        async with background(runtime.invoke, DO, emit, native=native) as job:
            await settle()
            job.cancel()
        assert (gate.outcome, seen) == ("running", ["runtime"])
        gate.open()


async def test_full_queue_makes_the_emitter_wait():
    gate, sent = Gate(), []

    async def flood():
        for number in range(QUEUE_LIMIT + 5):
            await runtime.emit(PING)
            sent.append(number)

    async with Runtime() as runtime:
        runtime.subscribe("ping", gate)
        async with background(flood):
            while len(sent) < QUEUE_LIMIT:
                await anyio.lowlevel.checkpoint()
            await settle()
            assert len(sent) == QUEUE_LIMIT
            gate.open()


async def test_handler_that_overfills_the_queue_fails_instead_of_waiting_for_itself():
    first = [True]

    async def flood(event):
        for _ in range(QUEUE_LIMIT if first and first.pop() else 0):
            await runtime.emit(PING)

    async with Runtime() as runtime:
        runtime.subscribe("ping", flood)
        await runtime.emit(PING)
        (failure,) = await runtime.drain_events()
    assert failure.error.code == "EVENT_QUEUE_FULL"


async def test_handler_cannot_wait_for_a_drain_or_a_close():
    async with Runtime() as runtime:
        runtime.subscribe("ping", lambda event: runtime.drain_events())
        runtime.subscribe("ping", lambda event: runtime.close())
        await runtime.emit(PING)
        assert [type(failure.error) for failure in await runtime.drain_events()] == [GraphError, GraphError]


async def test_events_of_draining_work_are_delivered_and_their_handlers_may_make_calls():
    results = []

    async def late(ctx):
        runtime.request_close()
        await settle()
        await ctx.emit(PING)

    async def on_ping(event):
        await settle()
        results.append(await runtime.invoke(DO, gives("called")))
        await runtime.emit(Event(type="pong"))

    async with lab() as runtime:
        runtime.subscribe("ping", on_ping)
        runtime.subscribe("pong", lambda event: results.append("pong"))
        await runtime.invoke(DO, late)
        with pytest.raises(RuntimeClosedError):
            await runtime.emit(PING)
    assert results == ["called", "pong"]


async def test_close_deadline_cancels_handlers_and_reports_the_events_they_missed():
    gate = Gate()
    async with Runtime(drain_timeout=0.01) as runtime:
        runtime.subscribe("ping", gate)
        for _ in range(3):
            await runtime.emit(PING)
        await gate.started.wait()
    assert gate.outcome == "cancelled"
    assert [type(failure.error) for failure in await runtime.drain_events()] == [RunStoppedError] * 3


async def test_shared_fabric_drains_all_its_runtimes_and_outlives_each():
    fabric, gate, seen = LocalEventFabric(), Gate(), []
    async with Runtime(events=fabric) as one:
        one.subscribe("ping", seen.append)
        async with Runtime(events=fabric) as two:
            two.subscribe("ping", gate)
            two.subscribe("ping", lambda event: 1 / 0)
            await one.emit(PING)
            async with background(one.drain_events) as drain:
                await settle()
                assert not drain.done
                gate.open()
        await one.emit(PING)
        assert (len(drain.result), await one.drain_events(), seen) == (1, [], [PING, PING])
