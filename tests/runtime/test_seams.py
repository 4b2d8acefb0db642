"""What flows and transports are built on, and what a record says of doubt."""

import asyncio
import time

import anyio
import pytest

from ditto_trio import (
    Graph,
    GraphError,
    NodeResult,
    NoWorkerAvailableError,
    Retry,
    RunRecord,
    Runtime,
    TransportError,
    WorkerAddress,
    define_worker,
    extend_worker,
    to_json,
)
from tests.support.lab import (
    DO,
    Gate,
    asyncio_only,
    background,
    do,
    gives,
    graph_of,
    lab,
    lab_worker,
    raises,
    settle,
    step,
)

pytestmark = pytest.mark.anyio


async def reports(ctx):
    await ctx.report("half")


async def test_a_listener_hears_its_plans_graphs_and_branches_but_no_inner_plan():
    heard, error = [], KeyError()

    async def outer(plan):
        plan.listen(lambda event: heard.append((event.step_id, event.kind, event.error)))
        await plan.plan(lambda inner: inner.run(graph_of(hidden=reports), None))
        await plan.gather(lambda branch: branch.run(graph_of(a=reports, b=step(raises(error), "a")), None))

    async with lab() as runtime:
        with pytest.raises(KeyError):
            await runtime.plan(outer)
    kinds = [("a", "started"), ("a", "report"), ("a", "ended"), ("b", "started")]
    assert heard == [(*each, None) for each in kinds] + [("b", "ended", error)]


async def test_a_plans_report_reaches_a_stream_and_a_failed_steps_event_is_still_json():
    async def talks(plan):
        await plan.report("hello")
        await plan.invoke(DO, raises(KeyError()))

    seen = []
    async with lab() as runtime:
        with pytest.raises(KeyError):
            async with runtime.stream(runtime.plan, talks) as events:
                async for event in events:
                    seen.append(to_json(event))
    assert (seen[0]["graphId"], seen[0]["payload"], seen[-1]["status"]) == ("talks", "hello", "failed")


async def test_a_step_with_its_own_handler_needs_no_worker_and_its_record_names_its_plans():
    async def double(number, ctx):
        return await ctx.plan(lambda plan: plan.invoke(DO, gives(number * 2)), name="inside")

    graph, record = (
        Graph().node("a", "ANY.NODE", [], lambda n, _: n, handler=double, label="twice"),
        RunRecord(),
    )
    async with lab() as runtime:
        results = await runtime.plan(
            lambda plan: plan.plan(lambda plan: plan.run(graph, 4), name="inner"), name="outer", record=record
        )
    outer, inside = record.graphs
    assert (results["a"], outer.steps["a"].label) == (8, "twice")
    assert (outer.plan.name, outer.plan.parent.name) == ("inner", "outer")
    assert (inside.plan.name, inside.parent) == ("inside", outer.steps["a"])


async def test_wait_while_busy_waits_for_a_full_worker_and_not_for_a_missing_one():
    gate = Gate()
    async with lab(concurrency=1) as runtime:
        with pytest.raises(NoWorkerAvailableError):
            await runtime.invoke("NO.WORKER", None, wait_while_busy=3600)
        async with background(runtime.invoke, DO, gate):
            await gate.started.wait()
            async with background(runtime.invoke, DO, gives(2), wait_while_busy=3600) as second:
                await settle()
                gate.open()
    assert second.result == 2


async def test_a_runtime_says_how_far_it_is_in_its_life():
    runtime, gate = lab(), Gate()
    states = [runtime.state]
    async with runtime, background(runtime.invoke, DO, gate):
        await gate.started.wait()
        states.append(runtime.state)
        runtime.request_close()
        states.append(runtime.state)
        runtime.request_close(0)
        await runtime.wait_closed()
    assert ([*states, runtime.state], gate.outcome) == (["new", "open", "draining", "closed"], "cancelled")


@pytest.mark.parametrize(
    ("second", "status"), [("raises", "unknown"), ("hangs", "unknown"), ("returns", "succeeded")]
)
async def test_a_later_attempt_does_not_erase_an_earlier_ones_doubt(second, status):
    scope, record = anyio.CancelScope(), RunRecord()

    async def hangs(ctx):
        scope.cancel()
        await anyio.sleep_forever()

    later = {"raises": raises(KeyError()), "hangs": hangs, "returns": gives(1)}[second]
    attempts = [later, raises(TransportError("The reply was lost."))]
    graph = graph_of(a=step(lambda ctx: attempts.pop()(ctx), idempotent=True, retry=Retry(attempts=2)))
    async with lab() as runtime:
        with scope, pytest.raises(KeyError) if second == "raises" else anyio.CancelScope():
            await runtime.run(graph, None, record=record)
    assert (record.steps["a"].status, record.steps["a"].unknown_attempts) == (status, 1)


async def test_a_step_that_marks_itself_unknown_is_so_even_if_it_returns():
    async def doubts(ctx):
        ctx.mark_unknown()
        return "perhaps"

    record = RunRecord()
    async with lab() as runtime:
        assert await runtime.invoke(DO, doubts, record=record) == "perhaps"
    assert record.steps[DO].status == "unknown"


class Remote:
    """A transport to a worker that takes `room` calls at a time, and counts what it is sent."""

    id, available = "remote", True

    def __init__(self, room, output=None):
        self.room, self.output, self.requests = room, output, 0

    async def invoke(self, invocation):
        self.requests += 1
        if not self.room:
            raise TransportError("Busy.", code="NO_WORKER_AVAILABLE", status="not_sent")
        self.room -= 1
        await anyio.sleep(0.002)
        self.room += 1
        return self.output

    def register(self, runtime):
        runtime.add_transport(self)
        address = WorkerAddress(worker_id="far", worker_type="FAR", host_id="far", process_id="far")
        runtime.register_remote(address=address, capabilities=["FAR.WORK"], transport_id=self.id)


async def test_a_failed_result_that_comes_as_plain_json_is_recorded_as_failed():
    record = RunRecord()
    async with Runtime() as runtime:
        Remote(1, to_json(NodeResult(node="FAR.WORK", status="failed"))).register(runtime)
        await runtime.invoke("FAR.WORK", None, record=record)
    assert record.steps["FAR.WORK"].status == "failed"


async def test_calls_that_wait_for_a_full_remote_worker_do_not_each_keep_asking():
    remote, began = Remote(2), time.monotonic()
    async with Runtime() as runtime, anyio.create_task_group() as group:
        remote.register(runtime)
        for _ in range(200):
            group.start_soon(lambda: runtime.invoke("FAR.WORK", None, wait_for_worker=100))
    probes = (time.monotonic() - began) / 0.05
    assert remote.requests <= 2 * 200 + 2 * probes


@asyncio_only
async def test_a_handlers_own_timeout_that_fires_with_the_steps_is_a_timeout():
    async def both_fire(ctx):
        async with asyncio.timeout(0.02):
            asyncio.get_running_loop().call_later(0.005, time.sleep, 0.06)  # both are then due in one turn
            await asyncio.gather(asyncio.sleep(60))

    async with lab() as runtime:
        with pytest.raises(TimeoutError):
            await runtime.run(graph_of(a=step(both_fire, timeout=0.04)), None)


async def test_a_call_that_a_remote_worker_refuses_gets_the_local_slot_that_came_free_meanwhile():
    gate = Gate()

    class SlowToRefuse(Remote):
        async def invoke(self, invocation):
            gate.open()
            await settle()
            return await super().invoke(invocation)

    async with Runtime(workers=[define_worker("FAR", nodes={"FAR.WORK": do}, concurrency=1)]) as runtime:
        async with background(runtime.invoke, "FAR.WORK", gate):
            await gate.started.wait()
            SlowToRefuse(0).register(runtime)
            assert await runtime.invoke("FAR.WORK", gives(2), wait_for_worker=30) == 2


async def test_a_call_that_waits_only_while_workers_are_busy_fails_when_the_last_one_goes():
    gate = Gate()
    async with Runtime() as runtime:
        handle = await runtime.register(lab_worker(concurrency=1))
        async with background(runtime.invoke, DO, gate):
            await gate.started.wait()
            async with background(runtime.invoke, DO, gives(2), wait_while_busy=3600) as second:
                await settle()
                handle.unregister()
            gate.open()
    assert isinstance(second.error, NoWorkerAvailableError)


def test_extend_worker_says_that_it_takes_a_definition():
    with pytest.raises(GraphError, match="takes a worker's definition"):
        extend_worker("MEMORY", nodes={})
