"""Both ends of a transport in this process, for what needs a handler or a store of its own."""

import socket
from contextlib import asynccontextmanager
from functools import partial

import anyio
import pytest

from ditto_trio import (
    ContractError,
    ErrorInfo,
    Graph,
    Invocation,
    NodeResult,
    NodeType,
    NoWorkerAvailableError,
    Retry,
    RunRecord,
    Runtime,
    TransportError,
    WorkerAddress,
    define_worker,
)
from ditto_trio._support.kept import kept
from ditto_trio.adapters.nats import create_nats_transport, serve_worker_nats
from ditto_trio.transports import (
    InMemoryArtifactStore,
    create_ipc_transport,
    create_worker_http_handler,
    serve_worker_ipc,
)
from ditto_trio.transports._wire import REPORT_WINDOW
from tests.support.placements import until

pytestmark = pytest.mark.anyio


@asynccontextmanager
async def served(handler, *, nats=None, artifacts=None, **options):
    """Give a runtime whose node W.DO is `handler`, over IPC or NATS."""
    workers = Runtime(workers=[define_worker("W", nodes={"W.DO": handler})], artifacts=artifacts)
    ours, theirs = socket.socketpair()
    if nats is None:
        serve, connect = (
            partial(serve_worker_ipc, workers, theirs),
            partial(create_ipc_transport, channel=ours),
        )
    else:
        serve, connect = (
            partial(serve_worker_nats, workers, nats.url),
            partial(create_nats_transport, url=nats.url),
        )
    with ours, theirs, anyio.fail_after(60):
        async with anyio.create_task_group() as group, workers:
            await group.start(serve)
            async with connect(id="far", **options) as transport, Runtime(artifacts=artifacts) as runtime:
                await transport.register_workers(runtime, ["W.DO"])
                yield runtime


async def test_a_failed_result_of_an_untyped_node_fails_its_step():
    result, record = (
        NodeResult(node="W.DO", status="failed", error=ErrorInfo(code="NO", message="no")),
        RunRecord(),
    )

    async def fail(_, ctx):
        return result

    async with served(fail) as runtime:
        assert await runtime.invoke("W.DO", None, record=record) == result
    assert record.steps["W.DO"].status == "failed"


@pytest.mark.parametrize(("kind", "remote_cancel"), [("ipc", True), ("ipc", False), ("nats", False)])
async def test_a_handler_that_waits_to_report_goes_on_once_its_stream_is_left(broker, kind, remote_cancel):
    reported, finished = [], anyio.Event()

    async def insist(_, ctx):
        with anyio.CancelScope(shield=True, deadline=anyio.current_time() + 60):
            for number in range(4 * REPORT_WINDOW):
                await ctx.report(number)
                reported.append(number)
            finished.set()

    async with served(
        insist, nats=broker if kind == "nats" else None, remote_cancel=remote_cancel
    ) as runtime:
        async with runtime.stream(runtime.invoke, "W.DO", None, buffer=1):
            await until(lambda: len(reported) == REPORT_WINDOW)
        await finished.wait()


async def test_a_report_that_cannot_be_passed_on_does_not_cost_the_result(caplog):
    async def report(_, ctx):
        await ctx.report("too large for the next hop")
        return "done"

    async def refuse(payload):
        raise ContractError("It is too large.")

    async with served(report) as runtime:
        target = runtime.workers()[0].address
        invocation = Invocation(id="a", node=NodeType("W.DO"), input=None, target=target, report=refuse)
        assert await runtime._registry.transports["far"].invoke(invocation) == "done"
    assert "was dropped" in caplog.text


async def test_a_result_that_the_store_cannot_give_back_is_unknown():
    class Failing(InMemoryArtifactStore):
        async def get(self, reference):
            raise ConnectionError("hunter2")

    async def inflate(_, ctx):
        return "x" * 100_000

    store, record = Failing(), RunRecord()
    async with served(inflate, artifacts=store) as runtime:
        with pytest.raises(TransportError, match="it ran") as caught:
            await runtime.invoke("W.DO", None, record=record)
    assert (record.steps["W.DO"].status, store._texts) == ("unknown", {})
    assert "hunter2" not in str(caught.value)


async def test_a_rejected_body_is_read_to_its_end_after_the_answer():
    pieces, order = [True, True, False], []

    async def receive():
        order.append("read")
        return {"type": "http.request", "body": b"x", "more_body": pieces.pop(0)}

    async def send(message):
        order.append(message.get("status") or ("answer" if message.get("more_body") else "end"))

    async with Runtime() as runtime:
        scope = {"type": "http", "method": "POST", "path": "/ditto/invoke", "headers": []}
        await create_worker_http_handler(runtime, token="t")(scope, receive, send)
    assert order == [401, "answer", "read", "read", "read", "end"]


class Scripted:
    """A transport whose calls end as `endings` say, the last of them for ever."""

    available = True

    def __init__(self, id, *endings):
        self.id, self.endings = id, list(endings)

    async def invoke(self, invocation):
        ending = self.endings.pop(0) if len(self.endings) > 1 else self.endings[0]
        if ending == "done":
            return self.id
        raise TransportError("No.", code=NoWorkerAvailableError.code, status=ending)


@asynccontextmanager
async def scripted(*transports):
    async with Runtime(transports=transports, host_id="near") as runtime:
        for each in transports:
            address = WorkerAddress(worker_id=each.id, worker_type="W", host_id=each.id, process_id="p")
            runtime.register_remote(address=address, capabilities=["W.DO"], transport_id=each.id)
        yield runtime


async def test_a_waiting_call_asks_the_farther_replicas_again_too():
    async with scripted(Scripted("near", "not_sent"), Scripted("far", "not_sent", "done")) as runtime:
        assert await runtime.invoke("W.DO", None, wait_for_worker=30) == "far"


async def test_a_lost_attempt_stays_unknown_when_no_worker_takes_its_retry():
    retry, record = Retry(attempts=2, backoff=0), RunRecord()
    graph = Graph("g").node("s", "W.DO", [], lambda *_: None, idempotent=True, retry=retry)
    async with scripted(Scripted("far", "outcome_unknown", "not_sent")) as runtime:
        with pytest.raises(NoWorkerAvailableError):
            await runtime.run(graph, None, record=record)
    assert record.steps["s"].status == "unknown"


async def test_a_kept_manager_that_fails_ends_its_block_with_its_own_error():
    inside = anyio.Event()

    async def crash():
        await inside.wait()
        raise KeyError

    @asynccontextmanager
    async def manager():
        async with anyio.create_task_group() as group:
            group.start_soon(crash)
            yield

    with anyio.fail_after(60) as scope, pytest.raises(KeyError):
        async with kept(manager()):
            inside.set()
            await anyio.sleep_forever()
    assert not scope.cancel_called


async def test_a_handlers_doubt_reaches_the_callers_record_with_its_output():
    async def unsure(_, ctx):
        ctx.mark_unknown()
        return "perhaps"

    record = RunRecord()
    async with served(unsure) as runtime:
        assert await runtime.invoke("W.DO", None, record=record) == "perhaps"
    assert record.steps["W.DO"].status == "unknown"
