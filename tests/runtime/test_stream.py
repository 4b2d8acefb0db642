import anyio
import pytest

from ditto_trio import GraphError, RunRecord, RunStoppedError, RuntimeClosedError, StopSignal
from tests.support.lab import DO, Gate, background, gives, graph_of, lab, raises, settle, step

pytestmark = pytest.mark.anyio


def chatter(count, sent):
    async def action(ctx):
        for number in range(count):
            await ctx.report(number)
            sent.append(number)
        return "said"

    return action


async def test_stream_yields_starts_reports_and_ends_of_nested_steps_and_then_the_result():
    async def outer(ctx):
        return (await ctx.run(graph_of("inner", i=chatter(1, [])), None))["i"]

    graph = graph_of(a=outer, b=step(gives(1), "a", when=lambda *_: False))
    async with lab() as runtime, runtime.stream(runtime.run, graph, None) as events:
        with pytest.raises(GraphError, match="no result yet"):
            _ = events.result
        seen = [(e.graph_id, e.step_id, e.kind, e.status, e.worker_id, e.payload) async for e in events]
    assert seen == [
        ("g", "a", "started", "running", "lab", None),
        ("inner", "i", "started", "running", "lab", None),
        ("inner", "i", "report", "running", "lab", 0),
        ("inner", "i", "ended", "succeeded", "lab", "said"),
        ("g", "a", "ended", "succeeded", "lab", "said"),
        ("g", "b", "ended", "skipped", None, None),
    ]
    assert events.result == {"a": "said"}


async def test_stream_sees_no_steps_of_other_calls():
    gate = Gate()
    async with lab() as runtime, runtime.stream(runtime.run, graph_of(mine=gate), None) as events:
        await runtime.run(graph_of(other=gives(1)), None)
        gate.open()
        assert {event.step_id async for event in events} == {"mine"}


@pytest.mark.parametrize("read", [True, False])
async def test_error_of_the_work_is_raised_once_after_its_events(read):
    seen = []
    async with lab() as runtime:
        with pytest.raises(OSError):
            async with runtime.stream(runtime.invoke, DO, raises(OSError())) as events:
                await settle()
                if read:
                    async for event in events:
                        seen.append(event.status)
    assert seen == (["running", "failed"] if read else [])


async def test_leaving_early_cancels_the_work_quietly_and_waits_for_it(caplog):
    gate, record = Gate(), RunRecord()
    async with lab() as runtime:
        async with runtime.stream(lambda: runtime.invoke(DO, gate, record=record)) as events:
            await anext(events)
        assert (gate.outcome, record.stop_reason, caplog.text) == ("cancelled", "cancelled", "")
        with pytest.raises(RunStoppedError):
            _ = events.result


async def test_reader_that_is_cancelled_again_and_again_still_waits_for_the_work(native):
    gate = Gate()

    async def read():
        async with runtime.stream(lambda: runtime.invoke(DO, gate, cancel_grace=100)) as events:
            [event async for event in events]

    async with lab() as runtime, background(read, native=native) as job:
        for _ in range(3):
            await settle()
            job.cancel()
        await settle()
        assert not job.done
        gate.open()
    assert job.cancelled and gate.outcome == "finished"


async def test_slow_reader_holds_the_work_back_and_loses_nothing():
    sent = []
    async with lab() as runtime, runtime.stream(runtime.invoke, DO, chatter(100, sent), buffer=4) as events:
        await settle()
        assert len(sent) <= 4
        assert [event.payload async for event in events if event.kind == "report"] == list(range(100))
    assert events.dropped == 0


async def test_slow_reader_holds_back_new_steps_too():
    record = RunRecord()
    graph = graph_of(**{f"s{i}": gives(i) for i in range(100)})
    async with (
        lab() as runtime,
        runtime.stream(lambda: runtime.run(graph, None, record=record), buffer=4) as events,
    ):
        await settle()
        assert sum(step.status != "not_started" for step in record.steps.values()) <= 3
        assert len([event async for event in events]) == 200


@pytest.mark.parametrize("trigger", ["close", "stop"])
async def test_unread_stream_cannot_block_a_drain_or_a_stop(trigger):
    sent, signal = [], StopSignal()
    async with (
        lab() as runtime,
        runtime.stream(lambda: runtime.invoke(DO, chatter(100, sent), signal=signal), buffer=4) as events,
    ):
        await settle()
        await runtime.close() if trigger == "close" else signal.stop()
        while len(sent) < 100:  # noqa: ASYNC110
            await anyio.sleep(0.001)
        assert (len([event async for event in events]), events.dropped, events.result) == (4, 98, "said")


async def test_reader_that_keeps_up_loses_nothing_during_a_drain():
    async def talk(ctx):
        runtime.request_close()
        await chatter(100, [])(ctx)

    async with lab() as runtime, runtime.stream(runtime.invoke, DO, talk, buffer=4) as events:
        assert len([event async for event in events]) == 102


async def test_streamed_function_is_one_piece_of_accepted_work():
    gate = Gate()

    async def two_calls():
        return await runtime.invoke(DO, gate), await runtime.invoke(DO, gives(2))

    async with lab() as runtime, runtime.stream(two_calls) as events:
        runtime.request_close()
        with pytest.raises(RuntimeClosedError):
            await runtime.stream(two_calls).__aenter__()
        gate.open()
        [event async for event in events]
    assert events.result == ("done", 2)


async def test_shutdown_reaches_the_reader_as_run_stopped():
    record = RunRecord()
    async with lab() as runtime, runtime.stream(lambda: runtime.invoke(DO, Gate(), record=record)) as events:
        await anext(events)
        await runtime.close(0)
        assert (await anext(events)).status == "cancelled"
        with pytest.raises(RunStoppedError, match="shutdown"):
            await anext(events)
    assert record.stop_reason == "shutdown"


async def test_generator_may_yield_inside_a_stream_and_be_closed_by_another_task():
    gate = Gate()

    async def body():
        async with runtime.stream(runtime.invoke, DO, gate) as events:
            async for event in events:
                yield event

    async with lab() as runtime:
        generator = body()
        with anyio.fail_after(100):
            await anext(generator)
        async with background(generator.aclose) as job:
            pass
        assert (job.error, gate.outcome) == (None, "cancelled")


async def test_deadline_of_the_reader_reaches_handlers():
    async def look(ctx):
        return ctx.deadline

    async with lab() as runtime:
        with anyio.fail_after(100) as scope:
            async with runtime.stream(runtime.invoke, DO, look) as events:
                [event async for event in events]
    assert events.result == scope.deadline


@pytest.mark.parametrize("watched", [False, True])
async def test_handler_that_only_reports_can_be_cancelled(watched):
    signal, sent = StopSignal(), []

    async def babble(ctx):
        signal.stop(0)
        await chatter(10_000, sent)(ctx)

    async with lab() as runtime:
        with pytest.raises(RunStoppedError):
            if watched:
                async with runtime.stream(lambda: runtime.invoke(DO, babble, signal=signal)) as events:
                    [event async for event in events]
            else:
                await runtime.invoke(DO, babble, signal=signal)
    assert len(sent) < 10_000


async def test_two_readers_share_the_events_and_both_reach_the_end():
    gate, seen = Gate(), []

    async def read(events):
        seen.extend([event.kind async for event in events])

    async with lab() as runtime, runtime.stream(runtime.invoke, DO, gate) as events:
        async with background(read, events), background(read, events), background(read, events) as quitter:
            await settle()
            quitter.cancel()
            await settle()
            gate.open()
    assert seen.count("ended") == 1


async def test_a_deadline_inside_the_work_does_not_stop_the_stream():
    async def work():
        with anyio.move_on_after(0):
            await runtime.invoke(DO, Gate())
        return await runtime.invoke(DO, gives(1))

    async with lab() as runtime, runtime.stream(work) as events:
        [event async for event in events]
    assert events.result == 1


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_work_that_leaves_a_cancel_scope_open_breaks_only_its_own_stream():
    async def work():
        anyio.CancelScope().__enter__()  # as an async generator does that is left at a `yield` inside one

    async with lab() as runtime:
        with pytest.RaisesGroup(pytest.RaisesExc(RuntimeError, match="cancel scope")):
            async with runtime.stream(work) as events:
                [event async for event in events]
        assert await runtime.invoke(DO, gives(1)) == 1
