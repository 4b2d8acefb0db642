"""What holds wherever a worker is. A remote worker runs on the backend that its caller does not."""

import asyncio
import os
from contextlib import ExitStack, asynccontextmanager
from functools import partial

import anyio
import pytest

from ditto_trio import (
    DittoError,
    Graph,
    Message,
    NoWorkerAvailableError,
    PermissionDeniedError,
    Retry,
    RunRecord,
    Runtime,
    RuntimeClosedError,
    StepTimeoutError,
    TransportError,
    define_worker,
)
from ditto_trio.adapters.redis import RedisArtifactStore
from ditto_trio.workers import context
from tests.support import remote
from tests.support.placements import OTHER_BACKEND, Server, calling, cancel_when, until
from tests.support.redis import RedisServer
from tests.support.remote import ORDER, Order

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["direct", "ipc", "http", "nats"])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def redis(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture
def start(request, kind, anyio_backend):
    """Give a function that starts a server of this placement."""
    nats = request.getfixturevalue("broker") if kind == "nats" else None
    return partial(Server, kind, "--backend", OTHER_BACKEND[anyio_backend], nats=nats)


@pytest.fixture
def server(kind, start, shared_servers, anyio_backend):
    stack, servers = shared_servers
    if kind != "direct" and (kind, anyio_backend) not in servers:
        servers[kind, anyio_backend] = stack.enter_context(start())
    return servers.get((kind, anyio_backend))


@asynccontextmanager
async def placed(server, **options):
    if server is None:
        async with Runtime(workers={**remote.workers, **options.pop("workers", {})}, **options) as runtime:
            yield runtime
    else:
        async with calling(server, runtime=Runtime(**options)) as runtime:
            yield runtime


async def test_a_graph_gives_the_same_typed_results(server):
    graph = (
        Graph("shop")
        .node("order", "LAB.ORDER", [], lambda name, _: Order(name, (1, 2)))
        .node("empty", ORDER, [], lambda name, _: Order(name, ()))
        .node("echo", "LAB.ECHO", ["order"], lambda _, out: {"n": out["order"].output.name, "none": None})
        .node("load", "CONTEXT.LOAD", [], lambda name, _: {"sources": [Message(role="user", content=name)]})
    )
    record = RunRecord()
    async with placed(server) as runtime:
        results = await runtime.run(graph, "thé 😀", record=record)
    assert results["order"].unwrap() == Order("THÉ 😀", (2, 1))
    assert results["empty"].error.code == "EMPTY"
    assert results["echo"] == {"n": "THÉ 😀", "none": None}
    assert isinstance(results["load"], context.Context)
    assert results["load"].items[0].content == "thé 😀"
    assert [step.status for step in record.steps.values()] == [
        "succeeded",
        "failed",
        "succeeded",
        "succeeded",
    ]


async def test_a_handler_knows_its_step_its_key_and_its_deadline(server, anyio_backend):
    keys = []

    async def twice(_, ctx):
        about = await ctx.invoke("LAB.ABOUT", None)
        keys.append(about["key"])
        if len(keys) == 1:
            raise ConnectionError
        return about

    graph = Graph("g").node(
        "s", "HERE.TWICE", [], lambda *_: None, timeout=20, retry=Retry(attempts=2, backoff=0)
    )
    async with placed(
        server, workers={"here": define_worker("HERE", nodes={"HERE.TWICE": twice})}
    ) as runtime:
        about = (await runtime.run(graph, None))["s"]
    assert about["step"] == ["g", "s"]
    assert keys[0] == keys[1]
    assert 0 < about["seconds_left"] <= 20.001
    assert (about["pid"] == os.getpid()) == (about["backend"] == anyio_backend) == (server is None)


@pytest.mark.parametrize(
    ("which", "expected", "code"),
    [("denied", PermissionDeniedError, "PERMISSION_DENIED"), ("coded", DittoError, "OUT_OF_STOCK")],
)
async def test_an_error_keeps_its_class_and_code(server, which, expected, code):
    record = RunRecord()
    async with placed(server) as runtime:
        with pytest.raises(DittoError) as caught:
            await runtime.invoke("LAB.FAIL", which, record=record)
    assert (type(caught.value), caught.value.code) == (expected, code)
    assert record.steps["LAB.FAIL"].status == "failed"


async def test_any_other_error_fails_the_step_and_its_text_stays_in_its_process(server):
    record = RunRecord()
    async with placed(server) as runtime:
        with pytest.raises((ValueError, DittoError)) as caught:
            await runtime.invoke("LAB.FAIL", "plain", record=record)
    assert record.steps["LAB.FAIL"].status == "failed"
    assert (remote.SECRET in str(caught.value)) == (server is None)


async def test_a_full_worker_refuses_and_a_patient_call_gets_its_turn(server, trail):
    record, waited = RunRecord(), []

    async def wait_for_a_turn():
        waited.append(await runtime.invoke("ONE.ECHO", "next", wait_for_worker=60))
        assert trail.has("finished"), "it ran while the worker was full"

    async with placed(server) as runtime:
        async with anyio.create_task_group() as group:
            group.start_soon(runtime.invoke, "ONE.HOLD", trail.folder)
            await trail.wait("started")
            group.start_soon(wait_for_a_turn)
            await anyio.wait_all_tasks_blocked()
            # This call sets out after the patient one, so by its refusal that one has met the full worker.
            with pytest.raises(NoWorkerAvailableError):
                await runtime.invoke("ONE.ECHO", "now", record=record)
            trail.mark("go")
        assert [await runtime.invoke("ONE.ECHO", n) for n in range(20)] == list(range(20))
    assert waited == ["next"]
    assert (record.steps["ONE.ECHO"].status, record.steps["ONE.ECHO"].attempts) == ("failed", 0)


async def test_a_cancelled_call_ends_only_after_its_handler_has_cleaned_up(server, trail):
    record = RunRecord()
    async with placed(server) as runtime:
        await cancel_when(trail, "started", partial(runtime.invoke, "ONE.HOLD", trail.folder, record=record))
        assert trail.has("cleaned")
        assert await runtime.invoke("ONE.ECHO", "the slot is free") == "the slot is free"
    assert record.steps["ONE.HOLD"].status == "cancelled"


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_native_cancellation_twice_still_waits_for_the_handler(server, trail, anyio_backend):
    record = RunRecord()
    async with placed(server) as runtime:
        task = asyncio.ensure_future(runtime.invoke("LAB.HOLD", trail.folder, record=record))
        await trail.wait("started")
        for _ in range(2):
            task.cancel()
            await anyio.sleep(0.01)
        await asyncio.wait([task])
        assert task.cancelled() and trail.has("cleaned")
    assert record.steps["LAB.HOLD"].status == "cancelled"


async def test_a_steps_timeout_stops_the_handler(server, trail):
    graph, record = Graph("g").node("s", "LAB.HOLD", [], lambda *_: trail.folder, timeout=0.2), RunRecord()
    async with placed(server) as runtime:
        with pytest.raises(StepTimeoutError):
            await runtime.run(graph, None, record=record)
        assert trail.has("cleaned") == trail.has("started")
    assert record.steps["s"].status == "failed"


async def test_a_handler_that_finishes_despite_the_cancel_is_recorded_as_succeeded(server, trail):
    record = RunRecord()
    async with placed(server) as runtime:
        call = partial(runtime.invoke, "LAB.INSIST", trail.folder, record=record)
        await cancel_when(trail, "started", call, then=lambda: trail.mark("go"))
    assert (record.steps["LAB.INSIST"].status, record.steps["LAB.INSIST"].output) == ("succeeded", "insisted")


async def test_reports_arrive_in_order_while_the_handler_runs(server, trail):
    heard = []
    async with placed(server) as runtime:
        async with runtime.stream(runtime.invoke, "LAB.COUNT", {"to": 300, "folder": trail.folder}) as events:
            async for event in events:
                heard += [event.payload] if event.kind == "report" else []
                if len(heard) == 300:
                    trail.mark("go")
    assert heard == [{"n": n, "text": "é\u2028\n"} for n in range(300)]
    assert events.result == 300


async def test_an_unread_stream_holds_the_handler_back_and_can_be_left(server, trail):
    job, record = {"to": 2000, "progress": trail.folder, "padding": {"p": "x" * 50_000}}, RunRecord()
    async with (
        placed(server) as runtime,
        runtime.stream(partial(runtime.invoke, "LAB.COUNT", job, record=record), buffer=2) as events,
    ):
        while (await anext(events)).kind != "report":
            pass
        # The worker's own work is the clock: a handler that is free to go on does so between two echoes.
        before = None
        while before != (before := len(os.listdir(trail.folder))):
            for number in range(10):
                await runtime.invoke("LAB.ECHO", number)
        assert 0 < before < job["to"] / 2
    assert record.steps["LAB.COUNT"].status == "cancelled"


async def test_a_stream_that_is_left_lets_the_handler_report_while_it_cleans_up(server, trail):
    async with placed(server) as runtime:
        async with runtime.stream(runtime.invoke, "LAB.HOLD", trail.folder, buffer=1):
            await trail.wait("started")
        assert trail.has("cleaned")


async def test_many_calls_in_flight_each_get_their_own_result(server):
    graph = Graph("wide")
    for n in range(100):
        graph = graph.node(str(n), "LAB.ECHO", [], lambda *_, n=n: "é" * n * 100)
    async with placed(server) as runtime:
        results = await runtime.run(graph, None, concurrency=100)
    assert dict(results) == {str(n): "é" * n * 100 for n in range(100)}


async def test_a_drain_finishes_accepted_calls_and_refuses_new_ones(kind, start, trail):
    results = []

    async def hold():
        results.append(await runtime.invoke("LAB.HOLD", trail.folder))

    with ExitStack() as stack:
        server = None if kind == "direct" else stack.enter_context(start())
        async with placed(server) as runtime, anyio.create_task_group() as group:
            group.start_soon(hold)
            await trail.wait("started")
            server.terminate() if server else runtime.request_close()
            with pytest.raises((NoWorkerAvailableError, RuntimeClosedError)), anyio.fail_after(60):
                while True:
                    await runtime.invoke("LAB.ECHO", "until the signal has arrived")
            trail.mark("go")
            await until(lambda: results)
            assert server is None or await server.exit_status() == 0
    assert results == ["held"]


async def test_large_payloads_go_through_the_store_and_leave_nothing_there(kind, start, redis, trail):
    large = {"text": "é" * 9_000_000}  # past the size limit of every transport
    with ExitStack() as stack:
        server = None if kind == "direct" else stack.enter_context(start("--artifacts", redis.url))
        async with RedisArtifactStore(redis.url) as store, placed(server, artifacts=store) as runtime:
            assert await runtime.invoke("LAB.ECHO", large) == large
            with pytest.raises(TypeError if server is None else DittoError) as caught:
                await runtime.invoke("LAB.FAIL", ["x" * 100_000])
            assert not isinstance(caught.value, TransportError)
            job = {"to": 0, "folder": trail.folder, "unused": "x" * 100_000}
            await cancel_when(trail, "reported", partial(runtime.invoke, "LAB.COUNT", job))
    assert redis.run("DBSIZE") == "0"
