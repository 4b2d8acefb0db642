import asyncio
import contextlib
import itertools
import math

import anyio
import pytest

from ditto_trio import (
    ConfigError,
    DittoError,
    Graph,
    GraphError,
    NoWorkerAvailableError,
    PermissionDeniedError,
    Runtime,
    RuntimeClosedError,
    SandboxPolicy,
    create_runtime_services,
    define_node,
    define_worker,
    extend_worker,
)
from tests.support.lab import DO, Gate, background, do, gives, graph_of, lab, lab_worker, settle

pytestmark = pytest.mark.anyio


async def echo(input, ctx):
    return input


async def resources_of(ctx):
    return ctx.resources


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"nodes": {"A.X": define_node("B", "A.X", echo)}}, GraphError, "type 'B', not 'A'"),
        ({"nodes": {"A.Y": define_node("A", "A.X", echo)}}, GraphError, "definition of A.X under A.Y"),
        ({"nodes": {"A.X": echo}, "expose": ["A.Y"]}, GraphError, "exposes A.Y"),
        ({"nodes": {"A.X": echo}, "expose": "A.X"}, GraphError, "must be a list"),
        ({"nodes": {"A.X": echo}, "resources": {}}, GraphError, "must be a function"),
        ({"nodes": {"A.X": echo}, "concurrency": 0}, ConfigError, "concurrency"),
        ({"nodes": {"A.X": None}}, GraphError, "async function"),
        ({"nodes": {}}, GraphError, "no nodes"),
    ],
)
def test_wrong_definition_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        define_worker("A", **options)


async def test_definition_is_a_copy_and_may_hold_nodes_of_any_domain():
    nodes, config = {"OTHER.X": define_node("A", "OTHER.X", do)}, {"size": 1}
    worker = define_worker("A", nodes=nodes, config=config)
    nodes.clear()
    config["size"] = 2

    async def look(ctx):
        with pytest.raises(TypeError):
            ctx.config["size"] = 3
        return ctx.config["size"]

    async with Runtime(workers=[worker]) as runtime:
        assert await runtime.invoke("OTHER.X", look) == 1


async def test_extended_worker_adds_and_replaces_nodes_and_keeps_private_ones_private():
    base = define_worker("A", nodes={"A.OLD": echo, "A.HIDDEN": echo}, expose=["A.OLD"], resources=lambda: 7)
    extended = extend_worker(base, nodes={"A.OLD": do, "A.HIDDEN": do, "A.NEW": echo})
    async with Runtime(workers=[extended]) as runtime:
        assert runtime.workers()[0].capabilities == ("A.OLD", "A.NEW")
        assert await runtime.invoke("A.OLD", resources_of) == 7
    assert base.expose == ("A.OLD",)


async def test_handler_that_is_not_async_gets_a_clear_error():
    async with Runtime(workers=[define_worker("A", nodes={"A.X": lambda input, ctx: input})]) as runtime:
        with pytest.raises(GraphError, match="async def"):
            await runtime.invoke("A.X", "text")


async def test_ctx_run_sees_private_nodes_stays_on_its_replica_and_takes_no_second_slot():
    async def who(_, ctx):
        return ctx.worker.worker_id

    inner = Graph("inner").node("a", "A.WHO", [], lambda *_: None).node("b", "A.WHO", [], lambda *_: None)
    worker = define_worker("A", nodes={DO: do, "A.WHO": who}, expose=[DO], concurrency=1)
    async with Runtime(workers={"one": worker, "two": worker}) as runtime:
        results = await runtime.invoke(DO, lambda ctx: ctx.run(inner, None), worker_id="two")
        assert results == {"a": "two", "b": "two"}
        with pytest.raises(NoWorkerAvailableError):
            await runtime.invoke("A.WHO", None)
        with pytest.raises(NoWorkerAvailableError):
            await runtime.invoke(DO, lambda ctx: ctx.invoke("A.WHO", None))


async def test_ctx_run_checks_every_step_first_and_never_routes_elsewhere():
    first = Gate()
    inner = graph_of(first=first).node("other", "B.X", ["first"], lambda *_: None)
    async with lab() as runtime:
        await runtime.register(define_worker("B", nodes={"B.X": echo}))
        with pytest.raises(GraphError, match=r"has no node B\.X"):
            await runtime.invoke(DO, lambda ctx: ctx.run(inner, None))
    assert first.outcome is None


async def test_ctx_invoke_routes_again_with_the_same_execution_and_the_services_of_its_target(tmp_path):
    async def look(ctx):
        return ctx.worker.worker_id, ctx.execution, ctx.services.sandbox.allows("tools", "inspect")

    async def outer(ctx):
        with pytest.raises(PermissionDeniedError):
            ctx.services.sandbox.require("tools", "inspect")
        return ctx.execution, await ctx.invoke(DO, look)

    async with lab(concurrency=1) as runtime:
        await runtime.register(
            lab_worker(), "other", create_runtime_services(sandbox=SandboxPolicy(tools=["inspect"]))
        )
        execution, inner = (await runtime.run(graph_of(a=outer), None, workers={"a": "lab"}))["a"]
        assert (await runtime.invoke(DO, look))[1] is None
    assert (execution.graph_id, execution.node_id) == ("g", "a")
    assert inner == ("other", execution, True)


async def test_each_replica_has_its_own_resources_disposed_once_newest_first():
    numbers, disposed = itertools.count(), []

    async def create():
        return next(numbers)

    async def dispose(number):
        disposed.append(number)

    worker = lab_worker(resources=create, dispose=dispose)
    async with Runtime(workers=[worker] * 3) as runtime:
        assert [await runtime.invoke(DO, resources_of) for _ in range(4)] == [0, 1, 2, 0]
        await runtime.close()
    assert disposed == [2, 1, 0]


def connection(log, name):
    @contextlib.asynccontextmanager
    async def connect():
        async with anyio.create_task_group():
            log.append(f"open {name}")
            yield name
            await anyio.lowlevel.checkpoint()
            log.append(f"close {name}")

    return connect


async def test_any_task_may_close_the_older_of_two_workers_that_hold_cancel_scopes():
    log = []
    async with Runtime() as runtime:
        first = await runtime.register(lab_worker(resources=connection(log, "a")))
        await runtime.register(lab_worker(resources=connection(log, "b")))
        async with background(first.close) as job:
            pass
        assert job.error is None
        assert await runtime.invoke(DO, resources_of) == "b"
    assert log == ["open a", "open b", "close a", "close b"]


async def test_handle_close_stops_routing_waits_for_calls_and_disposes_once():
    gate, log = Gate(), []
    async with Runtime() as runtime:
        handle = await runtime.register(lab_worker(resources=connection(log, "a")))
        async with background(runtime.invoke, DO, gate) as call:
            await gate.started.wait()
            async with background(handle.close) as one, background(handle.close) as two:
                await settle()
                assert (one.done, two.done, log, runtime.workers()) == (False, False, ["open a"], [])
                gate.open()
        await handle.close()
    assert (call.result, log) == ("done", ["open a", "close a"])


async def test_unregister_keeps_resources_until_the_runtime_closes():
    log = []
    async with Runtime() as runtime:
        handle = await runtime.register(lab_worker(resources=connection(log, "a")), "a")
        assert (handle.unregister(), handle.unregister()) == (True, False)
        await runtime.register(lab_worker(), "a")
        assert (handle.unregister(), len(runtime.workers()), log) == (False, 1, ["open a"])
    assert log == ["open a", "close a"]


async def test_unavailable_worker_takes_no_new_calls_and_finishes_accepted_ones():
    gate = Gate()
    async with Runtime(host_id="h", process_id="p") as runtime:
        handle = await runtime.register(lab_worker(), "a")
        async with background(runtime.invoke, DO, gate) as job:
            await gate.started.wait()
            handle.set_available(False)
            (info,) = runtime.workers()
            with pytest.raises(NoWorkerAvailableError, match="unavailable"):
                await runtime.invoke(DO, gives(1))
            gate.open()
        handle.set_available(True)
        assert (job.result, await runtime.invoke(DO, gives(1))) == ("done", 1)
    assert (info.available, info.active, info.concurrency, info.capabilities) == (False, 1, math.inf, (DO,))
    assert (info.address.worker_type, info.address.host_id, info.address.process_id) == ("LAB", "h", "p")


async def test_handler_cannot_wait_for_its_own_worker_to_close():
    async with Runtime() as runtime:
        handle = await runtime.register(lab_worker(), "a")
        await runtime.register(lab_worker(), "b")
        nested = lambda ctx: ctx.invoke(DO, lambda ctx: handle.close(), worker_id="b")  # noqa: E731
        with pytest.raises(GraphError, match="unregister"):
            await runtime.invoke(DO, nested, worker_id="a")
        await runtime.invoke(DO, lambda ctx: handle.close(), worker_id="b")


async def test_worker_ids_are_unique():
    async with lab() as runtime:
        with pytest.raises(GraphError, match="registered already"):
            await runtime.register(lab_worker(), "lab")


async def test_failure_to_start_one_worker_disposes_of_the_earlier_ones():
    log = []
    workers = [
        lab_worker(resources=connection(log, "a")),
        lab_worker(resources=lambda: 1 / 0, dispose=log.append),
    ]
    with pytest.raises(ZeroDivisionError):
        async with Runtime(workers=workers):
            log.append("body")
    assert log == ["open a", "close a"]


async def test_cancelled_registration_leaves_nothing_running(native):
    gate = Gate()
    async with Runtime() as runtime:
        async with background(
            runtime.register, lab_worker(resources=lambda: gate(None)), native=native
        ) as job:
            await gate.started.wait()
            job.cancel()
        assert (job.cancelled, gate.outcome, runtime.workers()) == (True, "cancelled", [])


async def test_closing_ends_a_registration_that_is_still_starting():
    gate = Gate()
    async with (
        Runtime() as runtime,
        background(runtime.register, lab_worker(resources=lambda: gate(None))) as job,
    ):
        await gate.started.wait()
        await runtime.close()
    assert isinstance(job.error, RuntimeClosedError) and gate.outcome == "cancelled"


async def test_resources_that_crash_take_their_worker_out_of_routing_and_are_reported():
    crash = anyio.Event()

    async def heartbeat():
        await crash.wait()
        raise OSError("lost")

    @contextlib.asynccontextmanager
    async def connect():
        async with anyio.create_task_group() as group:
            group.start_soon(heartbeat)
            yield

    async with Runtime(workers=[lab_worker(resources=connect)]) as runtime:
        crash.set()
        await settle()
        with pytest.raises(NoWorkerAvailableError):
            await runtime.invoke(DO, gives(1))
        with pytest.RaisesGroup(OSError, flatten_subgroups=True):
            await runtime.close()


@pytest.mark.parametrize("hook", ["resources", "dispose"])
async def test_stray_cancellation_from_resources_is_a_failure_and_cancels_nobody(hook):
    async def awaits_a_cancelled_task(*_):
        raise asyncio.CancelledError

    async with lab() as runtime:
        with pytest.raises(DittoError) as caught:
            handle = await runtime.register(lab_worker(**{hook: awaits_a_cancelled_task}))
            await handle.close()
        assert caught.value.code == "UNEXPECTED_CANCELLATION"
        assert await runtime.invoke(DO, gives(1)) == 1


@pytest.mark.parametrize("interrupt", [KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize("closed_by", ["runtime", "handle"])
async def test_interrupt_while_disposing_comes_out_bare_and_the_rest_is_disposed(interrupt, closed_by):
    disposed = []

    async def interrupted(_):
        raise interrupt

    with pytest.raises(interrupt):
        async with Runtime(workers=[lab_worker(dispose=disposed.append)]) as runtime:
            handle = await runtime.register(lab_worker(dispose=interrupted))
            if closed_by == "handle":
                await handle.close()
                await anyio.sleep_forever()
    assert len(disposed) == 1


async def test_endless_nesting_fails_cleanly():
    async def again(ctx):
        await ctx.invoke(DO, again)

    async with lab() as runtime:
        with pytest.raises(GraphError, match="calls deep"):
            await runtime.invoke(DO, again)
        assert runtime.workers()[0].active == 0


async def test_handler_gets_the_artifact_store_and_the_very_objects_that_were_bound():
    store, payload = object(), []

    async def look(input, ctx):
        return input, ctx.artifacts

    async with Runtime(workers=[define_worker("A", nodes={"A.LOOK": look})], artifacts=store) as runtime:
        results = await runtime.run(Graph().node("a", "A.LOOK", [], lambda input, _: input), payload)
    assert results["a"][0] is payload and results["a"][1] is store
