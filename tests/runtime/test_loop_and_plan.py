import asyncio
import contextlib

import anyio
import pytest
import trio

from ditto_trio import (
    ConfigError,
    GraphError,
    Loop,
    LoopLimitError,
    RunRecord,
    RunStoppedError,
    RuntimeConfig,
    StepTimeoutError,
    StopSignal,
)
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

ONE = graph_of("one", a=gives(1))


def counting(graph=ONE, until=3, **options):
    return Loop(
        graph=graph, bind=lambda n: n, update=lambda n, _: n + 1, done=lambda n, _: n >= until, **options
    )


@both
async def test_round_selects_binds_runs_updates_and_then_asks_if_done():
    log = []

    async def run(ctx):
        log.append("run")
        return 10

    loop = Loop(
        graph=lambda state: log.append(("select", state)) or graph_of(a=run),
        bind=lambda state: log.append(("bind", state)),
        update=lambda state, out: log.append(("update", state)) or state + out["a"],
        done=lambda state, out: log.append(("done", state, out["a"])) or True,
    )
    async with lab() as runtime:
        assert await runtime.loop(loop, 1) == 11
    assert log == [("select", 1), ("bind", 1), "run", ("update", 1), ("done", 11, 10)]


@both
async def test_loop_pins_by_graph_id_and_gives_each_round_its_own_run_id():
    async def who(ctx):
        await anyio.lowlevel.checkpoint()
        return ctx.worker.worker_id

    graphs, record = [graph_of("even", a=who, b=who), graph_of("odd", a=who), graph_of("empty")], RunRecord()
    async with lab() as runtime:
        await runtime.register(lab_worker(), "other")
        pins = {"even": {"a": "lab", "b": "lab"}, "odd": {"a": "other"}}
        assert await runtime.loop(counting(lambda n: graphs[n % 3], 5), 0, workers=pins, record=record) == 5
        for wrong in ({"a": "lab"}, {"elsewhere": {"a": "lab"}}, {"one": {"a": "nobody"}}):
            with pytest.raises(GraphError, match="workers="):
                await runtime.loop(counting(), 0, workers=wrong)
    outputs = [[step.output for step in graph.steps.values()] for graph in record.graphs]
    assert outputs == [["lab", "lab"], ["other"], [], ["lab", "lab"], ["other"]]
    assert len({graph.run_id for graph in record.graphs}) == 5 and record.steps is record.graphs[-1].steps


@both
@pytest.mark.parametrize(
    ("configured", "given", "expected"),
    [({}, None, 32), ({"loop_max_iterations": 5}, None, 5), ({"loop_max_iterations": 5}, 7, 7)],
)
async def test_exhausted_loop_raises_with_its_last_state(configured, given, expected):
    async with lab(config=RuntimeConfig(**configured)) as runtime:
        assert await runtime.loop(counting(until=expected, max_iterations=given), 0) == expected
        with pytest.raises(LoopLimitError) as caught:
            await runtime.loop(counting(until=1000, max_iterations=given), 0)
    assert caught.value.state == expected


def test_wrong_loop_is_refused():
    with pytest.raises(ConfigError, match="max_iterations"):
        counting(max_iterations=0)
    with pytest.raises(GraphError, match="use a plan"):
        Loop(graph=ONE, bind=anyio.sleep, update=print, done=print)


@both
async def test_error_in_a_round_or_in_update_ends_the_loop():
    record = RunRecord()
    async with lab() as runtime:
        with pytest.raises(OSError):
            await runtime.loop(counting(graph_of(a=raises(OSError()))), 0)
        with pytest.raises(ZeroDivisionError):
            await runtime.loop(
                Loop(graph=ONE, bind=str, update=lambda *_: 1 / 0, done=print), 0, record=record
            )
    assert (len(record.graphs), record.stop_reason) == (1, "error")


@both
async def test_stopped_loop_raises_unless_that_round_was_its_last():
    def stopping(signal):
        async def stop(ctx):
            signal.stop()

        return graph_of(a=stop)

    async with lab() as runtime:
        assert await runtime.loop(counting(stopping(signal := StopSignal()), 1), 0, signal=signal) == 1
        with pytest.raises(RunStoppedError):
            await runtime.loop(counting(stopping(signal := StopSignal()), 2), 0, signal=signal)


@both
async def test_plan_runs_graphs_in_turn_and_side_by_side_and_may_catch_their_errors():
    left, right, record = Gate(), Gate(), RunRecord()

    async def fn(plan, number):
        with pytest.raises(OSError):
            await plan.invoke(DO, raises(OSError()))
        async with anyio.create_task_group() as group:
            for gate in (left, right):
                group.start_soon(plan.run, graph_of(a=gate), None)
                await gate.started.wait()
            left.open()
            right.open()
        return number + (await plan.run(ONE, None))["a"]

    async with lab() as runtime:
        assert await runtime.plan(fn, 41, record=record) == 42
    assert (len(record.graphs), record.stop_reason, statuses(record)) == (4, None, {"a": "succeeded"})


@both
async def test_budget_counts_failed_graphs_and_latches():
    async def fn(plan, graphs):
        for _ in range(graphs):
            with contextlib.suppress(Exception):
                await plan.invoke(DO, raises(OSError()))
        return "swallowed"

    record = RunRecord()
    async with lab() as runtime:
        assert await runtime.plan(fn, 2, max_graphs=2) == await runtime.plan(fn, 0, max_graphs=2)
        with pytest.raises(LoopLimitError, match="max_graphs"):
            await runtime.plan(fn, 4, max_graphs=2, record=record)
    assert len(record.graphs) == 2


@both
async def test_nested_plan_has_its_own_budget_and_counts_once():
    async def inner(plan, graphs):
        return [await plan.run(ONE, None) for _ in range(graphs)]

    async def outer(plan):
        with pytest.raises(LoopLimitError):
            await plan.plan(inner, 3, max_graphs=2)
        return len(await plan.plan(inner, 10))

    async with lab() as runtime:
        assert await runtime.plan(outer, max_graphs=2) == 10


@both
async def test_stop_latches_even_if_the_plan_swallows_it():
    signal, caught, record = StopSignal(), [], RunRecord()

    async def fn(plan):
        signal.stop()
        for _ in range(2):
            try:
                await plan.run(ONE, None)
            except RunStoppedError as error:
                caught.append(error)
        return "swallowed"

    async with lab() as runtime:
        with pytest.raises(RunStoppedError):
            await runtime.plan(fn, signal=signal, record=record)
    assert (len(caught), record.stop_reason, statuses(record)) == (2, "stopped", {"a": "not_started"})


@both
async def test_signal_of_one_graph_does_not_stop_its_plan():
    async def fn(plan):
        (signal := StopSignal()).stop()
        with pytest.raises(RunStoppedError):
            await plan.run(ONE, None, signal=signal)
        return await plan.run(ONE, None)

    async with lab() as runtime:
        assert await runtime.plan(fn) == {"a": 1}


@both
@pytest.mark.parametrize("trigger", ["cancelled", "stopped", "shutdown"])
async def test_cleanup_runs_after_any_stop_and_outside_the_budget(trigger, native):
    work, undo, signal, record, seen = Gate(), Gate(), StopSignal(), RunRecord(), []

    async def fn(plan):
        try:
            await plan.run(graph_of(work=work), None)
        except RunStoppedError as error:
            seen.append(error.reason)
            raise
        finally:
            await plan.cleanup(graph_of("undo", a=undo, b=step(gives(1), "a")), None, timeout=100)

    options = {"signal": signal, "record": record, "max_graphs": 1, "native": native}
    async with lab() as runtime, background(runtime.plan, fn, **options) as job:
        await work.started.wait()
        async with anyio.create_task_group() as group:
            if trigger == "shutdown":
                group.start_soon(runtime.close, 0)
            elif trigger == "stopped":
                signal.stop(0)
            for _ in range(2):
                if trigger == "cancelled":
                    job.cancel()
                await settle()
            assert not undo.ctx.signal.stopped and not undo.ctx.cancelled
            undo.open()
    assert (record.stop_reason, statuses(record)) == (trigger, {"a": "succeeded", "b": "succeeded"})
    assert (job.cancelled, seen) == ((True, []) if trigger == "cancelled" else (False, [trigger]))


@pytest.mark.trio
async def test_cleanup_is_bounded_by_its_timeout_whatever_the_graces(autojump_clock):
    async def fn(plan):
        await plan.cleanup(graph_of(a=step(Gate(), cancel_grace=100)), None, timeout=2)

    async with lab() as runtime:
        with pytest.raises(StepTimeoutError):
            await runtime.plan(fn, cancel_grace=50)
    assert trio.current_time() == 2


@both
async def test_plan_that_waits_outside_any_graph_is_cancelled_by_a_stop_with_no_grace():
    gate, signal = Gate(), StopSignal()
    async with lab() as runtime, background(runtime.plan, gate, signal=signal) as job:
        await gate.started.wait()
        signal.stop(0)
    assert isinstance(job.error, RunStoppedError) and gate.outcome == "cancelled"


@both
async def test_race_in_a_plan_cancels_only_the_loser():
    loser, record = Gate(), RunRecord()

    async def fn(plan):
        async with anyio.create_task_group() as group:
            group.start_soon(plan.run, graph_of(a=loser), None)
            await loser.started.wait()
            group.cancel_scope.cancel()
        return await plan.run(ONE, None)

    async with lab() as runtime:
        assert await runtime.plan(fn, record=record) == {"a": 1}
    assert (record.graphs[0].steps["a"].status, record.stop_reason) == ("cancelled", None)


@both
@asyncio_only
async def test_graph_that_a_plan_left_behind_ends_with_the_plan():
    gate, left = Gate(), []

    async def careless(plan):
        left.append(asyncio.create_task(plan.run(graph_of(a=gate), None)))
        await gate.started.wait()
        return plan

    async with lab() as runtime:
        plan = await runtime.plan(careless)
        assert gate.outcome == "cancelled"
        await asyncio.gather(*left, return_exceptions=True)
        with pytest.raises(GraphError, match="has returned"):
            await plan.run(ONE, None)


async def side_by_side(plan, *calls):
    async with anyio.create_task_group() as group:
        for call in calls:
            group.start_soon(call, plan)


@both
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("then", ["finish", "end the grace", "cancel"])
async def test_stop_does_not_make_the_task_group_of_a_plan_cancel_its_other_graphs(nested, then):
    slow, quick, signal, heard = Gate(), Gate(), StopSignal(), []

    async def pay(plan):
        await plan.run(graph_of(pay=slow), None)

    async def browse(plan):
        try:
            await plan.run(graph_of(a=quick, b=step(gives(1), "a")), None)
        except RunStoppedError:
            heard.append(slow.outcome)
            raise

    calls = (lambda plan: plan.plan(pay)) if nested else pay, browse
    async with lab() as runtime, background(runtime.plan, side_by_side, *calls, signal=signal) as job:
        await slow.started.wait()
        await quick.started.wait()
        signal.stop()
        quick.open()
        await settle()
        assert (slow.outcome, heard) == ("running", [])
        {"finish": slow.open, "end the grace": lambda: signal.stop(0), "cancel": job.cancel}[then]()
    assert slow.outcome == ("finished" if then == "finish" else "cancelled")
    if then == "cancel":
        assert job.cancelled and not heard
    else:
        assert isinstance(job.error, RunStoppedError) and heard


@both
async def test_handler_that_uses_its_stopped_plan_does_not_wait_for_itself():
    signal = StopSignal()

    async def body(plan):
        await plan.invoke(DO, lambda ctx: signal.stop() or plan.invoke(DO, gives(1)))

    async with lab() as runtime:
        with pytest.raises(RunStoppedError):
            await runtime.plan(body, signal=signal)


@both
async def test_pins_of_a_plan_hold_for_its_single_calls():
    async def who(ctx):
        return ctx.worker.worker_id

    async def body(plan):
        return [await plan.invoke(DO, who) for _ in range(2)]

    async with lab() as runtime:
        await runtime.register(lab_worker(), "other")
        assert await runtime.plan(body, workers={DO: {DO: "other"}}) == ["other", "other"]


@both
@pytest.mark.parametrize("kind", ["loop", "plan"])
async def test_concurrency_covers_every_graph_of_a_loop_or_a_plan(kind):
    async def pause(ctx):
        await anyio.lowlevel.checkpoint()

    graph = graph_of(a=pause, b=pause)
    async with lab(concurrency=1) as runtime:  # a second step at once would find no worker
        if kind == "loop":
            await runtime.loop(counting(graph), 0, concurrency=1)
        else:
            await runtime.plan(lambda plan: plan.plan(lambda inner: inner.run(graph, None)), concurrency=1)
