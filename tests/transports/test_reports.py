"""Every report that a remote handler made reaches the reader, or is counted in `dropped`."""

from contextlib import asynccontextmanager, suppress
from functools import partial

import anyio
import pytest

from ditto_trio import DittoError, Graph, Runtime, StopSignal, define_worker
from tests.support.both_ends import transport_to
from tests.support.placements import until

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("kind", ["ipc", "http", "nats"])]


class Reporter:
    def __init__(self):
        self.made, self.ended = 0, anyio.Event()

    async def count(self, job, ctx):
        try:
            await self._report(ctx, job["first"])
            if "at_the_end" in job:
                await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=True):
                await self._report(ctx, job.get("at_the_end", 0))
            self.ended.set()

    async def _report(self, ctx, times):
        for _ in range(times):
            await ctx.report(self.made)
            self.made += 1


@pytest.fixture
async def reporter():
    return Reporter()


@asynccontextmanager
async def behind(kind, broker, node, handler, **options):
    async with (
        Runtime(workers=[define_worker(node.partition(".")[0], nodes={node: handler})]) as far,
        transport_to(far, kind, broker, stop_timeout=30, **options) as transport,
        Runtime() as near,
    ):
        await transport.register_workers(near, [node])
        yield near, transport, far


async def read_to_the_end(events):
    heard = []
    with suppress(DittoError):
        async for event in events:
            heard += [event.payload] if event.kind == "report" else []
    return heard


async def test_a_reader_that_stalls_past_the_timeout_still_gets_a_finished_calls_reports(
    kind, broker, reporter
):
    async with behind(kind, broker, "W.DO", reporter.count, timeout=1000) as (runtime, transport, _):
        async with runtime.stream(runtime.invoke, "W.DO", {"first": 40}, buffer=2) as events:
            await until(lambda: any(call.ended for call in transport.calls.values()))
            (call,) = transport.calls.values()
            call.timer.deadline -= 1000  # as if that long had gone by
            heard = await read_to_the_end(events)
    assert (heard, events.dropped, events.result) == (list(range(40)), 0, None)


@pytest.mark.parametrize(
    ("ending", "first"),
    [("the transport's timeout", 50), ("the step's timeout", 50), ("a stop", 50), ("a stop", 0)],
)
async def test_the_reports_of_a_stopped_call_arrive_or_are_counted(kind, broker, reporter, ending, first):
    signal, job = StopSignal(), {"first": first, "at_the_end": 40}
    graph = Graph("g").node("s", "W.DO", [], lambda *_: job, timeout=0.1 if "step" in ending else None)
    timeout = 0.1 if "transport" in ending else 60
    async with behind(kind, broker, "W.DO", reporter.count, timeout=timeout) as (runtime, _, far):
        async with runtime.stream(partial(runtime.run, graph, None, signal=signal), buffer=4) as events:
            await anext(events)
            if ending == "a stop":
                await until(lambda: reporter.made == first and far.workers()[0].active)
                signal.stop(grace=0)
            await until(lambda: not runtime.workers()[0].active)
            heard = await read_to_the_end(events)
    assert heard == sorted(set(heard))
    assert len(heard) + events.dropped - reporter.made in (0, 1)  # the "ended" event may be dropped too


async def test_the_count_travels_over_two_hops(kind, broker, reporter):
    async def relay(job, ctx):
        await ctx.invoke("W.DO", job)

    signal, job = StopSignal(), {"first": 1, "at_the_end": 30}
    async with (
        behind(kind, broker, "MID.DO", relay) as (runtime, _, middle),
        behind(kind, broker, "W.DO", reporter.count) as (_, onward, _),
    ):
        await onward.register_workers(middle, ["W.DO"])
        async with runtime.stream(partial(runtime.invoke, "MID.DO", job, signal=signal)) as events:
            while (await anext(events)).kind != "report":
                pass
            signal.stop(grace=0)
            heard = await read_to_the_end(events)
    assert 1 + len(heard) + events.dropped == reporter.made == 31
