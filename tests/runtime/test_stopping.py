"""Each row and rule of docs/stopping.md, except those about closing."""

import asyncio
import logging
import math
import threading
import time

import anyio
import pytest
import trio

from ditto_trio import DittoError, Event, Graph, GraphError, Loop, RunRecord, RunStoppedError, StopSignal
from ditto_trio.runtime._core.lifecycle import Engine
from ditto_trio.runtime._events.inbox import Inbox
from tests.support.lab import (
    DO,
    Gate,
    asyncio_only,
    background,
    gives,
    graph_of,
    lab,
    lab_worker,
    raises,
    settle,
    statuses,
    step,
)

both = pytest.mark.anyio


def sleeps(seconds):
    return lambda ctx: anyio.sleep(seconds)


def end_time_of(ends, name):
    async def action(ctx):
        try:
            await anyio.sleep_forever()
        finally:
            ends[name] = trio.current_time()

    return action


@both
async def test_failed_step_lets_started_sibling_finish():
    sibling, error, record = Gate(), ValueError("boom"), RunRecord()
    graph = graph_of(
        sibling=sibling,
        bad=raises(error, after=sibling.started),
        after_bad=step(gives(1), "bad"),
        after_sibling=step(gives(1), "sibling"),
    )
    async with lab() as runtime, background(runtime.run, graph, None, record=record) as job:
        await settle()
        assert not job.done
        assert sibling.ctx.signal.stopped and not sibling.ctx.cancelled
        sibling.open()
    assert job.error is error
    assert list(statuses(record).values()) == ["succeeded", "failed", "not_started", "not_started"]
    assert (record.stop_reason, record.steps["bad"].error) == ("error", error)


@both
async def test_later_errors_are_in_the_notes_of_the_first_and_in_the_record():
    first, second = anyio.Event(), anyio.Event()
    graph = graph_of(a=raises(KeyError("second"), after=second), b=raises(ValueError("first"), after=first))
    record = RunRecord()
    async with lab() as runtime, background(runtime.run, graph, None, record=record) as job:
        for event in (first, second):
            await settle()
            event.set()
    assert isinstance(job.error, ValueError)
    assert "Step 'a'" in job.error.__notes__[0] and "KeyError('second')" in job.error.__notes__[0]
    assert isinstance(record.steps["a"].error, KeyError)


@both
async def test_bind_that_raises_fails_its_step_without_calling_a_worker():
    record = RunRecord()
    async with lab() as runtime:
        with pytest.raises(ZeroDivisionError):
            await runtime.run(Graph().node("a", DO, [], lambda *_: 1 / 0), None, record=record)
    assert (record.steps["a"].status, record.steps["a"].attempts) == ("failed", 0)


@both
async def test_error_grace_of_zero_cancels_siblings():
    sibling, record = Gate(), RunRecord()
    graph = graph_of(sibling=sibling, bad=raises(ValueError(), after=sibling.started))
    async with lab() as runtime:
        with pytest.raises(ValueError):
            await runtime.run(graph, None, error_grace=0, record=record)
    assert (sibling.outcome, record.steps["sibling"].status) == ("cancelled", "cancelled")


@both
async def test_cancelling_the_caller_cancels_and_awaits_running_steps(native):
    cleanup, record = Gate(), RunRecord()

    async def tidy(ctx):
        try:
            await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=True):
                await cleanup(ctx)

    graph = graph_of(done=gives(1), a=tidy, b=step(gives(1), "a"))
    async with lab() as runtime, background(runtime.run, graph, None, record=record, native=native) as job:
        for _ in range(3):
            await settle()
            job.cancel()
        await settle()
        assert not job.done and cleanup.ctx.cancelled
        cleanup.open()
    assert job.cancelled and cleanup.outcome == "finished"
    assert statuses(record) == {"done": "succeeded", "a": "cancelled", "b": "not_started"}
    assert record.stop_reason == "cancelled"


@both
async def test_call_that_is_already_cancelled_starts_nothing():
    gate, record = Gate(), RunRecord()
    async with lab() as runtime:
        with anyio.CancelScope() as scope:
            scope.cancel()
            await runtime.run(graph_of(a=gate), None, record=record, cancel_grace=10)
    assert scope.cancelled_caught and gate.outcome is None
    assert (statuses(record), record.stop_reason) == ({"a": "not_started"}, "cancelled")


@both
@pytest.mark.parametrize("in_plan", [False, True])
async def test_no_step_starts_after_a_cancel_even_if_the_event_loop_had_no_turn(native, in_plan):
    later = Gate()

    async def cancel(ctx):
        job.cancel()

    graph = graph_of(a=cancel, b=step(later, "a"))
    async with lab() as runtime:
        call = (runtime.plan, lambda plan: plan.run(graph, None)) if in_plan else (runtime.run, graph, None)
        async with background(*call, native=native) as job:
            pass
    assert job.cancelled and later.outcome is None


@both
async def test_step_in_its_grace_finishes_and_the_caller_still_gets_its_cancellation(native):
    paying, other, record = Gate("paid"), Gate(), RunRecord()
    graph = graph_of(pay=step(paying, cancel_grace=math.inf), other=other, later=step(gives(1), "pay"))
    async with lab() as runtime, background(runtime.run, graph, None, record=record, native=native) as job:
        await settle()
        job.cancel()
        await settle()
        assert not paying.ctx.cancelled and paying.ctx.signal.stopped
        paying.open()
    assert job.cancelled and record.steps["pay"].output == "paid"
    assert statuses(record) == {"pay": "succeeded", "other": "cancelled", "later": "not_started"}


@pytest.mark.trio
async def test_step_grace_overrides_the_run_grace_in_both_directions(autojump_clock):
    ends = {}
    graph = graph_of(
        default=end_time_of(ends, "default"),
        shorter=step(end_time_of(ends, "shorter"), cancel_grace=0),
        longer=step(end_time_of(ends, "longer"), cancel_grace=4),
    )
    async with lab() as runtime:
        with trio.move_on_after(1):
            await runtime.run(graph, None, cancel_grace=2)
    assert ends == {"shorter": 1, "default": 3, "longer": 5}


@pytest.mark.trio
async def test_step_grace_also_holds_against_error_grace(autojump_clock):
    async def fail(ctx):
        await trio.sleep(1)
        raise ValueError

    ends = {}
    graph = graph_of(
        bad=fail,
        default=end_time_of(ends, "default"),
        shorter=step(end_time_of(ends, "shorter"), cancel_grace=0),
        longer=step(end_time_of(ends, "longer"), cancel_grace=4),
    )
    async with lab() as runtime:
        with pytest.raises(ValueError):
            await runtime.run(graph, None, error_grace=2)
    assert ends == {"shorter": 3, "default": 3, "longer": 5}


@pytest.mark.trio
@pytest.mark.parametrize("trigger", ["cancel", "stop"])
async def test_one_grace_clock_covers_a_whole_plan(autojump_clock, trigger):
    ends, signal = {}, StopSignal()

    async def inner(plan):
        await plan.run(graph_of(a=end_time_of(ends, "a")), None)

    async def outer(plan):
        await plan.plan(inner)

    async with lab() as runtime, background(runtime.plan, outer, signal=signal, cancel_grace=2) as job:
        await trio.sleep(1)
        job.cancel() if trigger == "cancel" else signal.stop(grace=2)
    assert ends == {"a": 3}


@both
async def test_error_during_cleanup_is_recorded_and_logged_and_cancellation_wins(native, caplog):
    async def messy(ctx):
        try:
            await anyio.sleep_forever()
        finally:
            raise OSError("cleanup failed")

    record = RunRecord()
    async with (
        lab() as runtime,
        background(runtime.run, graph_of(a=messy), None, record=record, native=native) as job,
    ):
        await settle()
        job.cancel()
    assert job.cancelled and job.error is None
    assert (record.stop_reason, record.steps["a"].status) == ("cancelled", "failed")
    assert "cleanup failed" in caplog.text


@both
async def test_cancel_during_the_drain_after_an_error_cancels_the_siblings(native):
    sibling, record = Gate(), RunRecord()
    graph = graph_of(sibling=sibling, bad=raises(ValueError(), after=sibling.started))
    async with lab() as runtime, background(runtime.run, graph, None, record=record, native=native) as job:
        await settle()
        job.cancel()
    assert (job.cancelled, sibling.outcome, record.stop_reason) == (True, "cancelled", "cancelled")


@both
async def test_swallowed_cancellation_is_delivered_again_at_the_next_await(native):
    second = Gate()

    async def swallow(ctx):
        try:
            await anyio.sleep_forever()
        except anyio.get_cancelled_exc_class():
            await second(ctx)

    async with lab() as runtime, background(runtime.invoke, DO, swallow, native=native) as job:
        await settle()
        job.cancel()
    assert job.cancelled and second.outcome == "cancelled"


@pytest.mark.trio
async def test_step_that_hangs_after_a_cancel_is_named_in_the_log(autojump_clock, caplog):
    async def stubborn(ctx):
        with trio.CancelScope(shield=True):
            await trio.sleep(8)

    async with lab() as runtime:
        with trio.move_on_after(1):
            await runtime.run(graph_of(stubborn=stubborn, polite=sleeps(100)), None)
    (entry,) = caplog.records
    assert entry.levelno == logging.WARNING
    assert "'stubborn'" in entry.getMessage() and "polite" not in entry.getMessage()


@both
async def test_cancellation_that_nobody_asked_for_is_a_failed_step():
    record = RunRecord()
    async with lab() as runtime:
        with pytest.raises(DittoError) as caught:
            await runtime.run(graph_of(a=raises(asyncio.CancelledError())), None, record=record)
    assert caught.value.code == "UNEXPECTED_CANCELLATION"
    assert (record.stop_reason, record.steps["a"].status) == ("error", "failed")


@both
@asyncio_only
async def test_asyncio_timeout_becomes_timeout_error_and_leaves_the_task_uncancelled():
    gate = Gate()
    async with lab() as runtime:
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.01):
                await runtime.run(graph_of(a=gate), None, cancel_grace=0.01)
        assert asyncio.current_task().cancelling() == 0
        assert await runtime.invoke(DO, gives(1)) == 1
    assert gate.outcome != "running"


@both
async def test_nothing_runs_after_a_deadline_unwinds_nested_loops():
    running = 0

    async def tick(ctx):
        nonlocal running
        running += 1
        try:
            await anyio.sleep(0.001)
        finally:
            running -= 1

    async def nested(ctx):
        while True:
            await ctx.run(graph_of(x=tick, y=tick), None)

    async with lab() as runtime:
        tasks = len(anyio.get_running_tasks())
        with pytest.raises(TimeoutError), anyio.fail_after(0.02):
            await runtime.run(graph_of(a=nested, b=sleeps(100)), None)
        assert (running, len(anyio.get_running_tasks())) == (0, tasks)


@both
async def test_deadline_fires_in_a_loop_whose_steps_never_block():
    forever = Loop(
        graph=graph_of(a=gives(1)),
        bind=lambda n: n,
        update=lambda n, _: n + 1,
        done=lambda *_: False,
        max_iterations=math.inf,
    )
    async with lab() as runtime:
        with pytest.raises(TimeoutError), anyio.fail_after(0.01):
            await runtime.loop(forever, 0)


@both
async def test_step_does_not_start_after_a_blocking_one_has_outlasted_the_deadline():
    async def block(ctx):
        scope.deadline = anyio.current_time() + 0.001
        time.sleep(0.005)  # noqa: ASYNC251

    later = Gate()
    async with lab() as runtime:
        with anyio.CancelScope() as scope:
            await runtime.run(graph_of(a=block, b=step(later, "a")), None)
    assert scope.cancelled_caught and later.outcome is None


@both
async def test_stop_lets_running_steps_finish_and_starts_no_more():
    gate, signal, record = Gate(), StopSignal(), RunRecord()
    graph = graph_of(a=gate, b=step(gives(1), "a"))
    async with lab() as runtime, background(runtime.run, graph, None, signal=signal, record=record) as job:
        await gate.started.wait()
        assert not gate.ctx.signal.stopped
        signal.stop()
        assert gate.ctx.signal.stopped and not gate.ctx.cancelled
        gate.open()
    assert isinstance(job.error, RunStoppedError) and job.error.reason == "stopped"
    assert (statuses(record), record.stop_reason) == ({"a": "succeeded", "b": "not_started"}, "stopped")


@both
async def test_stop_that_leaves_nothing_undone_returns_the_result():
    signal, record = StopSignal(), RunRecord()

    async def last(ctx):
        signal.stop()
        await settle()
        return 1

    async with lab() as runtime:
        assert await runtime.run(graph_of(a=last), None, signal=signal, record=record) == {"a": 1}
        with pytest.raises(RunStoppedError):
            await runtime.invoke(DO, gives(1), signal=signal)
    assert record.stop_reason is None


@both
async def test_second_stop_from_a_thread_shortens_the_grace():
    gate, signal = Gate(), StopSignal()
    async with lab() as runtime, background(runtime.invoke, DO, gate, signal=signal) as job:
        await gate.started.wait()
        signal.stop()
        await settle()
        assert gate.outcome == "running"
        thread = threading.Thread(target=signal.stop, args=[0])
        thread.start()
    thread.join()
    assert isinstance(job.error, RunStoppedError) and gate.outcome == "cancelled"


@both
@pytest.mark.parametrize("trigger", ["cancel", "stop", "timeout"])
async def test_ctx_cancelled_ends_a_loop_in_a_thread(trigger):
    signal, spinning = StopSignal(), threading.Event()

    def spin(ctx):
        spinning.set()
        while not ctx.cancelled:
            time.sleep(0.001)
        return "noticed"

    record = RunRecord()
    action = step(
        lambda ctx: anyio.to_thread.run_sync(spin, ctx), timeout=0.2 if trigger == "timeout" else None
    )
    async with (
        lab() as runtime,
        background(runtime.run, graph_of(a=action), None, signal=signal, record=record) as job,
    ):
        await anyio.to_thread.run_sync(spinning.wait, 5)
        {"cancel": job.cancel, "stop": lambda: signal.stop(0), "timeout": lambda: None}[trigger]()
    assert record.steps["a"].output == "noticed"


@both
async def test_ctx_cancelled_ends_a_loop_that_blocks_the_event_loop():
    async def spin(ctx):
        scope.deadline = anyio.current_time() + 0.005
        while not ctx.cancelled:
            pass
        return "noticed"

    record = RunRecord()
    async with lab() as runtime:
        with anyio.CancelScope() as scope:
            await runtime.invoke(DO, spin, record=record)
    assert record.steps[DO].output == "noticed"


@both
@pytest.mark.parametrize("trigger", ["error", "stop", "close"])
async def test_nested_calls_go_on_through_a_sibling_error_a_stop_and_a_drain(trigger):
    gate, fail, signal = Gate(), anyio.Event(), StopSignal()

    async def outer(ctx):
        await ctx.invoke(DO, gate)
        return dict(await ctx.run(graph_of(x=gives(1), y=step(gives(2), "x")), None))

    steps = {"bad": raises(ValueError(), after=fail)} if trigger == "error" else {}
    record = RunRecord()
    async with (
        lab() as runtime,
        background(runtime.run, graph_of(outer=outer, **steps), None, signal=signal, record=record),
    ):
        await settle()
        {"error": fail.set, "stop": signal.stop, "close": runtime.request_close}[trigger]()
        await settle()
        gate.open()
    assert record.steps["outer"].output == {"x": 1, "y": 2}


@both
async def test_shielded_handler_can_still_make_calls_after_it_was_cancelled(native):
    undone = []

    async def compensate(ctx):
        try:
            await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=True):
                undone.append(await ctx.invoke(DO, gives("undone")))

    async with lab() as runtime, background(runtime.invoke, DO, compensate, native=native) as job:
        await settle()
        job.cancel()
    assert undone == ["undone"]


@both
@asyncio_only
async def test_nested_call_that_a_handler_left_behind_ends_with_its_step():
    gate, tasks = Gate(), []

    async def careless(ctx):
        tasks.append(asyncio.create_task(ctx.invoke(DO, gate)))
        await gate.started.wait()

    async with lab() as runtime:
        await runtime.invoke(DO, careless)
        assert gate.outcome == "cancelled"
        with pytest.raises(RunStoppedError):
            await tasks[0]


@both
async def test_ctx_cannot_be_used_after_its_handler_has_returned():
    async def leak(ctx):
        return ctx

    async with lab() as runtime:
        ctx = await runtime.invoke(DO, leak)
        for use in (lambda: ctx.invoke(DO, gives(1)), lambda: ctx.report(1), lambda: ctx.resources):
            with pytest.raises(GraphError, match="has returned"):
                await use()


@pytest.mark.parametrize("backend", ["trio", "asyncio"])
@pytest.mark.parametrize("interrupt", [KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize("how", ["run", "plan", "nested", "stream"])
def test_interrupt_in_a_handler_cancels_the_rest_and_comes_out_bare(backend, interrupt, how):
    record, seen = RunRecord(), {}

    async def main():
        seen["sibling"] = sibling = Gate()
        graph = graph_of(a=step(sibling, cancel_grace=1000), b=raises(interrupt(), after=sibling.started))

        async def in_group(plan):
            async with anyio.create_task_group() as group:
                group.start_soon(plan.run, graph, None)

        async def call():
            if how == "plan":
                await runtime.plan(in_group, record=record)
            elif how == "nested":
                await runtime.invoke(DO, lambda ctx: ctx.run(graph, None), record=record)
            else:
                await runtime.run(graph, None, record=record)

        try:
            async with lab() as runtime:
                if how == "stream":
                    async with runtime.stream(call) as events:
                        [event async for event in events]
                await call()
        except BaseException as error:
            seen["error"] = error

    anyio.run(main, backend=backend)
    assert type(seen["error"]) is interrupt
    assert (seen["sibling"].outcome, record.stop_reason) == ("cancelled", "cancelled")


@both
@pytest.mark.parametrize("grace", [0, math.inf])
async def test_error_that_came_before_a_stop_is_what_a_plan_raises(grace):
    sibling, signal, record = Gate(), StopSignal(), RunRecord()
    graph = graph_of(a=sibling, b=raises(ValueError("first"), after=sibling.started))

    async def body(plan):
        await plan.run(graph, None)

    async with lab() as runtime, background(runtime.plan, body, signal=signal, record=record) as job:
        await sibling.started.wait()
        await settle()
        signal.stop(grace)
        await settle()
        sibling.open()
    assert (type(job.error), record.stop_reason) == (ValueError, "error")


@pytest.mark.trio
async def test_trio_lets_ctrl_c_into_handlers_and_bodies_but_not_into_the_scheduler():
    protected = {}

    def note(place):
        protected[place] = trio.lowlevel.currently_ki_protected()

    async def handler(ctx):
        note("handler")

    async def body(plan):
        note("body")
        await plan.run(Graph().node("a", DO, [], lambda *_: note("scheduler") or handler), None)

    async with lab() as runtime:
        await runtime.plan(body)
    assert protected == {"body": False, "scheduler": True, "handler": False}


@pytest.mark.trio
async def test_trio_keeps_ctrl_c_out_of_the_event_queue_but_not_out_of_subscribers_or_resources(monkeypatch):
    protected, start = [], Inbox._start

    def note(place):
        protected.append((place, trio.lowlevel.currently_ki_protected()))

    monkeypatch.setattr(Inbox, "_start", lambda *args: note("queue") or start(*args))
    async with lab() as runtime:
        await runtime.register(lab_worker(resources=lambda: note("user"), dispose=lambda _: note("user")))
        runtime.subscribe("ping", lambda _: note("user"))
        for _ in range(2):
            await runtime.emit(Event(type="ping"))
    assert sorted(protected) == [("queue", True)] * 2 + [("user", False)] * 4


@pytest.mark.trio
async def test_ctrl_c_that_kills_a_task_of_the_runtime_before_it_begins_comes_out_bare(monkeypatch):
    async def dies(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        async with lab() as runtime:
            runtime.subscribe("ping", print)
            monkeypatch.setattr(Engine, "run_job", dies)
            await runtime.emit(Event(type="ping"))
            await anyio.sleep_forever()
