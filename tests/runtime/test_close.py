import asyncio
import contextlib
import contextvars
import gc
import itertools
import math
import signal
import subprocess
import sys
import threading

import anyio
import pytest
import trio

from ditto_trio import (
    Event,
    GraphError,
    LocalEventFabric,
    Loop,
    RunRecord,
    RunStoppedError,
    Runtime,
    RuntimeClosedError,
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
    settle,
    statuses,
    step,
)

both = pytest.mark.anyio


@both
async def test_runtime_takes_work_only_inside_its_async_with():
    runtime = lab()
    with pytest.raises(RuntimeClosedError, match="async with"):
        await runtime.invoke(DO, gives(1))
    async with runtime:
        pass
    with pytest.raises(RuntimeClosedError, match="closed"):
        await runtime.invoke(DO, gives(1))
    with pytest.raises(RuntimeClosedError, match="only once"):
        await runtime.__aenter__()
    await runtime.close()


@both
@pytest.mark.parametrize("kind", ["run", "loop", "plan"])
async def test_close_refuses_new_work_and_lets_accepted_work_reach_its_end(kind):
    gate, record = Gate(), RunRecord()
    graph = graph_of(a=gate, b=step(lambda ctx: ctx.invoke(DO, gives(2)), "a"))

    async def twice(plan):
        return [await plan.run(graph, None) for _ in range(2)]

    async with lab() as runtime:
        call = {
            "run": (runtime.run, graph, None),
            "loop": (
                runtime.loop,
                Loop(graph=graph, bind=str, update=lambda n, _: n + 1, done=lambda n, _: n > 1),
                0,
            ),
            "plan": (runtime.plan, twice),
        }[kind]
        async with background(*call, record=record) as job:
            await gate.started.wait()
            async with background(runtime.close) as one, background(runtime.close) as two:
                await settle()
                for refused in (runtime.invoke(DO, gives(1)), runtime.register(lab_worker())):
                    with pytest.raises(RuntimeClosedError):
                        await refused
                assert not (one.done or two.done or gate.ctx.signal.stopped or gate.ctx.cancelled)
                gate.open()
    assert (job.error, record.stop_reason) == (None, None)
    assert statuses(record) == {"a": "succeeded", "b": "succeeded"}


@both
async def test_exception_from_the_body_comes_out_unwrapped_after_the_drain():
    gate = Gate()

    async def open_later():
        await settle()
        gate.open()

    async with anyio.create_task_group() as group:
        with pytest.raises(ValueError):
            async with lab() as runtime:
                group.start_soon(runtime.invoke, DO, gate)
                await gate.started.wait()
                group.start_soon(open_later)
                raise ValueError
        assert gate.outcome == "finished"


@pytest.mark.trio
@pytest.mark.parametrize("cancelled_first", [False, True])
async def test_close_deadline_overrides_every_grace(autojump_clock, cancelled_first):
    inner, record = Gate(), RunRecord()
    nested = graph_of(i=step(inner, cancel_grace=math.inf))
    graph = graph_of(a=step(lambda ctx: ctx.run(nested, None), cancel_grace=math.inf), b=step(gives(1), "a"))
    async with lab(drain_timeout=3) as runtime, background(runtime.run, graph, None, record=record) as job:
        await inner.started.wait()
        if cancelled_first:
            job.cancel()
        await runtime.close()
    assert (trio.current_time(), statuses(record)) == (3, {"a": "cancelled", "b": "not_started"})
    if cancelled_first:
        assert job.cancelled
    else:
        assert isinstance(job.error, RunStoppedError) and job.error.reason == record.stop_reason == "shutdown"


@pytest.mark.trio
async def test_earliest_close_deadline_wins_and_a_slow_drain_names_its_steps(autojump_clock, caplog):
    async with lab() as runtime, background(runtime.run, graph_of(slow=Gate()), None):
        await settle()
        async with background(runtime.close, 100):
            await trio.sleep(6)
            await runtime.close(1)
    assert trio.current_time() == 7 and "Step 'slow'" in caplog.text


@both
@pytest.mark.parametrize("when", ["in the body", "while leaving"])
async def test_cancelled_body_cancels_all_work_and_resources_outlive_it(native, when):
    log, tidy, opened, record = [], Gate(), anyio.Event(), RunRecord()

    @contextlib.asynccontextmanager
    async def connect():
        yield
        await anyio.lowlevel.checkpoint()
        log.append("closed")

    async def work(ctx):
        try:
            await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=True):
                await tidy(ctx)
                log.append("tidied")

    runtime, leave = Runtime(workers=[lab_worker(resources=connect)]), anyio.Event()

    async def owner():
        async with runtime:
            opened.set()
            await leave.wait()

    async with background(owner, native=native) as body:
        await opened.wait()
        async with background(runtime.invoke, DO, work, record=record, cancel_grace=1000) as job:
            await settle()
            if when == "while leaving":
                leave.set()
            for _ in range(3):
                await settle()
                body.cancel()
            await settle()
            assert (body.done, log) == (False, [])
            tidy.open()
    assert (body.cancelled, log, record.stop_reason) == (True, ["tidied", "closed"], "shutdown")
    assert isinstance(job.error, RunStoppedError)


@both
async def test_cancelling_one_close_call_ends_only_its_wait():
    gate = Gate()
    async with lab() as runtime, background(runtime.invoke, DO, gate) as job:
        await gate.started.wait()
        with anyio.move_on_after(0.001):
            await runtime.close()
        gate.open()
    assert job.result == "done"


@both
async def test_close_from_a_handler_raises_instead_of_hanging():
    async with lab() as runtime:
        with pytest.raises(GraphError, match="request_close"):
            await runtime.invoke(DO, lambda ctx: runtime.close())
        assert await runtime.invoke(DO, gives(1)) == 1


@both
async def test_request_close_works_from_another_thread():
    disposed = anyio.Event()
    async with Runtime(workers=[lab_worker(dispose=lambda _: disposed.set())]) as runtime:
        thread = threading.Thread(target=runtime.request_close)
        thread.start()
        await disposed.wait()
        thread.join()
        assert runtime.workers() == []


def failing(error, log):
    async def dispose(_):
        log.append(error)
        raise error

    return lab_worker(dispose=dispose)


@both
async def test_disposal_failures_are_one_group_and_every_worker_is_still_disposed():
    log = []
    with pytest.RaisesGroup(OSError, KeyError):
        async with Runtime(workers=[failing(OSError(), log), failing(KeyError(), log)]):
            pass
    async with Runtime(workers=[failing(OSError(), log)]) as runtime:
        for _ in range(2):
            with pytest.RaisesGroup(OSError):
                await runtime.close()
    assert len(log) == 3


@both
async def test_disposal_failure_does_not_hide_the_error_of_the_body():
    with pytest.raises(ValueError, match=r"also failed.*OSError"):
        async with Runtime(workers=[failing(OSError(), [])]):
            raise ValueError


@both
async def test_workers_are_disposed_even_if_the_fabric_cannot_unsubscribe(caplog):
    class Broken(LocalEventFabric):
        def subscribe(self, type, receiver):
            return lambda: 1 / 0

    disposed = []
    async with Runtime(workers=[lab_worker(dispose=disposed.append)], events=Broken()) as runtime:
        runtime.subscribe("ping", print)
    assert disposed and "ZeroDivisionError" in caplog.text


@both
@asyncio_only
@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")  # of tasks that never got to begin
@pytest.mark.parametrize("kind", ["run", "stream", "event"])
async def test_cancelling_all_tasks_of_the_loop_at_any_moment_ends_the_runtime(kind):
    async def nap(_):
        for _ in range(3):
            await asyncio.sleep(0)

    graph = graph_of(a=nap, b=lambda ctx: ctx.invoke(DO, nap), c=step(nap, "a"), d=step(nap, "a"))

    async def application():
        async with Runtime(workers=[lab_worker(dispose=nap)]) as runtime:
            if kind == "run":
                await runtime.run(graph, None)
            elif kind == "stream":
                async with runtime.stream(runtime.run, graph, None) as events:
                    [event async for event in events]
            else:
                runtime.subscribe("ping", nap)
                await runtime.emit(Event(type="ping"))

    for turns in itertools.count():
        others = asyncio.all_tasks()
        task = asyncio.create_task(application(), context=contextvars.Context())  # as under asyncio.run
        for _ in range(turns):
            await asyncio.sleep(0)
        if task.done():
            break
        for each in asyncio.all_tasks() - others:
            each.cancel()
        await asyncio.wait([task])
        assert task.cancelled() and asyncio.all_tasks() == others
    gc.collect()  # so that those warnings come here, and not in a later test


SIGNALLED = """
import signal, sys, anyio
from ditto_trio import RunRecord, RunStoppedError, StopSignal
from tests.support.lab import gives, graph_of, lab, step

record, stop = RunRecord(), StopSignal()

async def work(ctx):
    print("ready", flush=True)
    await anyio.sleep_forever()

async def main():
    async with lab() as runtime:
        signal.signal(signal.SIGTERM, lambda *_: (runtime.request_close(), stop.stop(0)))
        await runtime.run(graph_of(a=work, b=step(gives(1), "a")), None, record=record, signal=stop)

try:
    anyio.run(main, backend=sys.argv[1])
except (KeyboardInterrupt, RunStoppedError) as error:
    print(type(error).__name__, record.stop_reason, *[step.status for step in record.steps.values()])
"""


@pytest.mark.parametrize("backend", ["trio", "asyncio"])
@pytest.mark.parametrize(
    ("number", "expected"),
    [(signal.SIGINT, "KeyboardInterrupt cancelled"), (signal.SIGTERM, "RunStoppedError stopped")],
)
def test_real_signal_ends_a_run_cleanly(backend, number, expected, pytestconfig):
    with subprocess.Popen(
        [sys.executable, "-c", SIGNALLED, backend],
        cwd=pytestconfig.rootpath,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    ) as child:
        try:
            assert child.stdout.readline() == "ready\n"
            child.send_signal(number)
            assert child.communicate(timeout=60) == (f"{expected} cancelled not_started\n", "")
        finally:
            child.kill()
