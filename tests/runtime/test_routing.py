from dataclasses import dataclass, replace

import anyio
import pytest
import trio

from ditto_trio import (
    ContractError,
    GraphError,
    Invocation,
    NodeType,
    NoWorkerAvailableError,
    RunRecord,
    RunStoppedError,
    Runtime,
    StopSignal,
    TransportError,
    WorkerAddress,
    define_worker,
)
from tests.support.lab import (
    DO,
    Gate,
    background,
    do,
    gives,
    graph_of,
    lab,
    lab_worker,
    settle,
    statuses,
    step,
)

both = pytest.mark.anyio


async def who(ctx):
    return ctx.worker.worker_id


class FakeTransport:
    """Answers with the target's id, unless `behaviour` has an error or an async function for that target."""

    id = "fake"
    available = True

    def __init__(self, **behaviour):
        self.behaviour = behaviour
        self.calls = []

    async def invoke(self, invocation):
        self.calls.append(invocation)
        behaviour = self.behaviour.get(invocation.target.worker_id)
        if isinstance(behaviour, Exception):
            raise behaviour
        return await behaviour(invocation) if behaviour else invocation.target.worker_id


def add_remote(runtime, id, host="far", **options):
    address = WorkerAddress(worker_id=id, worker_type="LAB", host_id=host, process_id=id)
    return runtime.register_remote(address=address, capabilities=[DO], transport_id="fake", **options)


def refusal(code="NO_WORKER_AVAILABLE"):
    return TransportError("refused", code=code, status="not_sent")


@both
async def test_routing_prefers_this_process_then_this_host_and_rotates_among_equals():
    transport = FakeTransport()
    async with Runtime(transports=[transport], host_id="here") as runtime:
        add_remote(runtime, "far")
        near = [add_remote(runtime, id, "here") for id in ("near1", "near2")]
        local = [await runtime.register(lab_worker(), id) for id in ("a", "b")]
        for group, expected in (
            (local, ["a", "b", "a"]),
            (near, ["near1", "near2", "near1"]),
            ([], ["far"] * 3),
        ):
            assert [await runtime.invoke(DO, who) for _ in range(3)] == expected
            for handle in group:
                handle.set_available(False)
        transport.available = False
        assert not runtime.workers()[0].available
        with pytest.raises(NoWorkerAvailableError):
            await runtime.invoke(DO, who)


@both
async def test_full_replica_overflows_to_another_and_then_calls_fail_at_once():
    local, remote = Gate(), Gate()
    async with lab(concurrency=1, transports=[FakeTransport(far=remote)]) as runtime:
        add_remote(runtime, "far", concurrency=1)
        async with background(runtime.invoke, DO, local), background(runtime.invoke, DO, local):
            await settle()
            with pytest.raises(NoWorkerAvailableError, match=r"at capacity.*wait_for_worker") as caught:
                await runtime.invoke(DO, who)
            local.open()
            remote.open()
    assert (caught.value.node, remote.outcome) == (DO, "finished")


@both
@pytest.mark.parametrize(
    ("pins", "message"),
    [
        ({"nope": "lab"}, "not a step"),
        ({"b": "nobody"}, "not registered"),
        ({"b": "other"}, "does not expose"),
    ],
)
async def test_wrong_pin_is_refused_before_anything_runs(pins, message):
    first = Gate()
    async with lab() as runtime:
        await runtime.register(define_worker("B", nodes={"B.X": do}), "other")
        with pytest.raises(GraphError, match=message):
            await runtime.run(graph_of(a=first, b=step(who, "a")), None, workers=pins)
    assert first.outcome is None


@both
async def test_pin_is_strict():
    async with lab() as runtime:
        other = await runtime.register(lab_worker(), "other")
        graph = graph_of(a=who, b=step(who, "a"))
        assert await runtime.run(graph, None, workers={"a": "other", "b": "other"}) == {
            "a": "other",
            "b": "other",
        }
        other.set_available(False)
        with pytest.raises(NoWorkerAvailableError, match="pinned worker 'other'"):
            await runtime.run(graph, None, workers={"a": "other"})


@both
async def test_waiting_calls_get_the_slot_in_order_of_arrival():
    gate, order = Gate(), []

    async def call(number):
        async def note(ctx):
            order.append(number)

        await runtime.invoke(DO, note, wait_for_worker=100)

    async with lab(concurrency=1) as runtime, anyio.create_task_group() as group:
        group.start_soon(runtime.invoke, DO, gate)
        for number in range(5):
            await settle()
            group.start_soon(call, number)
        await settle()
        gate.open()
    assert order == [0, 1, 2, 3, 4]


@both
async def test_waiting_call_takes_a_worker_that_registers_later():
    async with Runtime() as runtime, background(runtime.invoke, DO, who, wait_for_worker=100) as job:
        await settle()
        await runtime.register(lab_worker(), "late")
    assert job.result == "late"


@pytest.mark.trio
async def test_wait_for_a_worker_is_bounded_and_is_not_part_of_the_step_timeout(autojump_clock):
    async with lab(concurrency=1) as runtime, background(runtime.invoke, DO, lambda ctx: anyio.sleep(10)):
        await settle()
        with pytest.raises(NoWorkerAvailableError):
            await runtime.invoke(DO, who, wait_for_worker=3)
        assert trio.current_time() == 3
        assert await runtime.run(graph_of(a=step(who, timeout=1)), None, wait_for_worker=30) == {"a": "lab"}


@both
async def test_step_that_waits_for_a_worker_never_starts_after_a_stop():
    first, signal, record = Gate(), StopSignal(), RunRecord()
    options = {"signal": signal, "record": record, "wait_for_worker": 100}
    async with lab(concurrency=1) as runtime:
        async with background(runtime.run, graph_of(a=first, b=gives(1)), None, **options) as job:
            await settle()
            first.open()
            signal.stop()
        assert runtime.workers()[0].active == 0
    assert isinstance(job.error, RunStoppedError)
    assert statuses(record) == {"a": "succeeded", "b": "not_started"}


@both
async def test_remote_registration_is_checked():
    async with Runtime(transports=[FakeTransport()], host_id="h", process_id="me") as runtime:
        with pytest.raises(GraphError, match="not remote"):
            add_remote(runtime, "me", "h")
    async with Runtime() as runtime:
        with pytest.raises(GraphError, match="No transport has the id 'fake'"):
            add_remote(runtime, "far")


@both
async def test_call_that_was_refused_moves_on_unless_it_is_pinned():
    transport, record = FakeTransport(busy=refusal(), locked=refusal("UNAUTHORIZED")), RunRecord()
    async with Runtime(transports=[transport]) as runtime:
        for id in ("busy", "locked", "fine"):
            add_remote(runtime, id)
        assert await runtime.invoke(DO, None, record=record) == "fine"
        with pytest.raises(NoWorkerAvailableError):
            await runtime.invoke(DO, None, worker_id="busy")
        with pytest.raises(TransportError) as caught:
            await runtime.invoke(DO, None, worker_id="locked")
    assert (record.steps[DO].attempts, caught.value.code) == (1, "UNAUTHORIZED")
    tried = transport.calls[:3]
    assert len({call.id for call in tried}) == 3 and len({call.idempotency_key for call in tried}) == 1


@pytest.mark.trio
async def test_waiting_step_asks_a_busy_remote_worker_again(autojump_clock):
    transport = FakeTransport(far=refusal())
    async with Runtime(transports=[transport]) as runtime:
        add_remote(runtime, "far")
        async with background(runtime.invoke, DO, None, wait_for_worker=5) as job:
            await trio.sleep(1)
            transport.behaviour.clear()
    assert job.result == "far" and len(transport.calls) < 50


@both
@pytest.mark.parametrize(("idempotent", "status", "calls"), [(None, "unknown", 1), (True, "succeeded", 2)])
async def test_call_whose_outcome_is_unknown_moves_on_only_if_marked_idempotent(idempotent, status, calls):
    transport, record = FakeTransport(lost=TransportError("lost")), RunRecord()
    async with Runtime(transports=[transport]) as runtime:
        add_remote(runtime, "lost")
        add_remote(runtime, "fine")
        async with background(
            runtime.run, graph_of(a=step(None, idempotent=idempotent)), None, record=record
        ):
            pass
    assert (record.steps["a"].status, len(transport.calls)) == (status, calls)


@both
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(("confirmed", "status"), [(True, "cancelled"), (False, "unknown")])
async def test_cancelled_remote_step_is_unknown_unless_its_stop_was_confirmed(confirmed, status, nested):
    async def hang(invocation):
        try:
            await anyio.sleep_forever()
        finally:
            invocation.stop_confirmed = confirmed

    record, transport = RunRecord(), FakeTransport(far=hang)
    async with lab(transports=[transport]) as runtime:
        add_remote(runtime, "far")
        graph = graph_of(a=lambda ctx: ctx.invoke(DO, None, worker_id="far"))
        pins = {"a": "lab" if nested else "far"}
        async with background(runtime.run, graph, None, workers=pins, record=record) as job:
            await settle()
            job.cancel()
    assert record.steps["a"].status == status
    assert (transport.calls[0].source is not None, transport.calls[0].execution.node_id) == (nested, "a")


@dataclass
class Point:
    x: int


@both
async def test_receive_decodes_the_input_and_admits_only_the_exact_public_target():
    async def handle(point, ctx):
        return point, ctx.idempotency_key

    node = NodeType("A.PUBLIC", Point, tuple)
    worker = define_worker("A", nodes={node: handle, "A.PRIVATE": handle}, expose=[node])
    async with Runtime(workers=[worker]) as runtime:
        target = runtime.workers()[0].address
        good = Invocation(
            id="1", node=NodeType("A.PUBLIC"), input={"x": 1}, target=target, idempotency_key="k"
        )
        assert await runtime.receive(good) == (Point(1), "k")
        with pytest.raises(ContractError, match="x: input should be a valid integer"):
            await runtime.receive(replace(good, input={"x": "1"}))
        wrong = [replace(good, node=NodeType("A.PRIVATE"))]
        for field in ("worker_id", "worker_type", "host_id", "process_id"):
            wrong.append(replace(good, target=replace(target, **{field: "other"})))
        for invocation in wrong:
            with pytest.raises(NoWorkerAvailableError, match="No worker at that address"):
                await runtime.receive(invocation)
