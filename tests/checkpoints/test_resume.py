"""What runs again when a graph resumes, and what does not."""

import asyncio
import datetime
from dataclasses import dataclass

import anyio
import pytest

from ditto_trio import (
    DittoError,
    Graph,
    Message,
    NodeResult,
    NodeType,
    Retry,
    RunRecord,
    RunStoppedError,
    Runtime,
    StepTimeoutError,
    StopSignal,
    define_worker,
)
from ditto_trio.checkpoints import Checkpoint, CheckpointError, UnknownOutcomeError
from tests.support.durable import CHAIN, DONE, WORK, cancels, hangs, result, steps
from tests.support.lab import asyncio_only, gives, raises

pytestmark = pytest.mark.anyio


async def unknown_steps(call):
    with pytest.raises(UnknownOutcomeError) as raised:
        await call
    return raised.value.steps


async def test_a_finished_run_gives_its_result_again_and_runs_nothing(job):
    record = RunRecord()
    assert await job.run(CHAIN) == await job.run(CHAIN, record=record) == DONE
    assert (job.ran, await job.status()) == ({"a": 1, "b": 1, "c": 1}, "finished")
    assert {(step.status, step.attempts) for step in record.steps.values()} == {("succeeded", 0)}


async def test_a_single_call_is_durable_too(job):
    assert [await job.call("invoke", WORK, "a") for _ in range(2)] == ["A", "A"]
    assert job.ran == {"a": 1}


async def test_a_step_that_raised_runs_again_with_the_same_key(job):
    job.script("b", *[raises(OSError("down"))] * 2)
    graph = steps("a", "b:a", "c:b", b={"retry": Retry(attempts=2, backoff=0)})
    with pytest.raises(OSError, match="down"):
        await job.run(graph)
    assert (await job.status(), await job.statuses()) == ("failed", {"a": "succeeded", "b": "failed"})
    assert await job.run(graph) == DONE
    assert job.ran == {"a": 1, "b": 3, "c": 1}
    assert [len(keys) for keys in job.keys.values()] == [1, 1, 1]
    assert len(set.union(*job.keys.values())) == 3


async def test_intent_and_earlier_outputs_are_stored_before_a_step_starts(job):
    async def looks(ctx):
        return [await job.status(), await job.statuses()]

    job.script("b", looks)
    assert (await job.run(CHAIN))["b"] == ["running", {"a": "succeeded", "b": "running"}]


async def test_a_branch_is_stored_while_its_sibling_still_runs(job):
    async def waits_for_the_other_branch(ctx):
        await job.until(lambda state: "B" in [step.output for step in state.steps])

    job.script("slow", waits_for_the_other_branch)
    assert await job.run(steps("slow", "a", "b:a")) == {"slow": None, "a": "A", "b": "B"}


async def test_a_skipped_step_stays_skipped(job):
    graph = steps("a", "b:a", "c:b", b={"when": lambda _, out: out["a"] != "A"})
    assert await job.run(graph) == await job.run(graph) == {"a": "A"}


@dataclass(frozen=True)
class Receipt:
    paid_on: datetime.date
    lines: tuple[Message, ...]


async def test_restored_outputs_have_their_declared_types(store):
    receipt = Receipt(datetime.date(2026, 1, 2), (Message(role="user", content="tea"),))
    outputs = [NodeResult(node="SHOP.PAY", status="success", output=receipt)]

    async def pay(_, ctx):
        return outputs[0] if len(outputs) == 1 else None

    shop = define_worker("SHOP", nodes={NodeType("SHOP.PAY", object, NodeResult[Receipt]): pay})
    graph = Graph("g").node("pay", "SHOP.PAY", [], lambda *_: None)  # the worker alone declares the type
    async with Runtime(workers=[shop]) as runtime:
        for _ in range(2):
            outputs.append((await runtime.run(graph, None, checkpoint=Checkpoint(store, "r")))["pay"])
    assert outputs[0] == outputs[1] == outputs[2]


async def test_a_dependant_that_changes_an_output_does_not_change_what_is_stored(job):
    graph = steps("a").node("b", WORK, ["a"], lambda _, out: out["a"].pop())
    job.script("a", gives(["x", "y"]))
    await job.run(graph)
    assert (await job.checkpoint.inspect()).steps[0].output == ["x", "y"]


# Failed results


async def test_a_failed_result_that_nothing_used_runs_again(job):
    graph = steps("a", "b:a", tries=["b"])
    job.script("b", result("failed"), result("success"))
    assert (await job.run(graph))["b"].status == await job.status() == "failed"
    assert [(await job.run(graph))["b"].output for _ in range(2)] == ["fine", "fine"]
    assert (job.ran, await job.status()) == ({"a": 1, "b": 2}, "finished")


async def test_a_failed_result_that_a_dependant_used_stands(job):
    graph = steps("a", "b:a", "c:b", tries=["a"])
    job.script("a", result("failed"))
    job.script("c", raises(OSError()))
    with pytest.raises(OSError):
        await job.run(graph)
    assert (await job.run(graph))["a"].status == "failed"
    assert (job.ran, await job.status()) == ({"a": 1, "b": 1, "c": 2}, "finished")


async def test_a_failed_result_whose_dependant_raised_runs_again(job):
    graph = steps("a", "b:a", tries=["a"])
    job.script("a", result("failed"), result("success"))
    job.script("b", raises(OSError()))
    with pytest.raises(OSError):
        await job.run(graph)
    assert (await job.run(graph))["a"].status == "success"


# Unknown outcomes


async def test_a_cancelled_step_is_unknown_until_it_is_settled(job):
    await job.cancelled_in("b", "run", CHAIN, None)
    assert (await job.status(), await job.statuses()) == ("interrupted", {"a": "succeeded", "b": "unknown"})
    for _ in range(2):
        record = RunRecord()
        with pytest.raises(UnknownOutcomeError, match="step 'b' of graph 'g'") as raised:
            await job.run(CHAIN, record=record)
    assert [step.status for step in record.steps.values()] == ["succeeded", "unknown", "not_started"]
    (step,) = raised.value.steps
    assert ({step.id}, await job.status()) == (job.keys["b"], "unknown")
    await job.checkpoint.settle(step.id, "by hand")
    assert await job.run(CHAIN) == DONE | {"b": "by hand"}
    assert job.ran == {"a": 1, "b": 1, "c": 1}


async def test_an_unknown_step_may_be_retried_once_for_each_decision(job):
    for _ in range(2):
        await job.cancelled_in("b", "run", CHAIN, None)
        (step,) = await unknown_steps(job.run(CHAIN))
        await job.checkpoint.retry(step.id)
    assert await job.run(CHAIN) == DONE
    assert (job.ran["b"], job.keys["b"]) == (3, {step.id})


async def test_an_idempotent_step_runs_again_unasked(job):
    graph = steps("a", "b:a", "c:b", b={"idempotent": True})
    await job.cancelled_in("b", "run", graph, None)
    assert await job.run(graph) == DONE
    assert job.ran == {"a": 1, "b": 2, "c": 1}


async def test_every_unknown_step_is_named_and_independent_steps_go_on(job):
    graph, started = steps("a", "b", "c", "d:c"), anyio.Event()
    with anyio.CancelScope() as scope:

        async def last_to_start(ctx):
            await started.wait()
            scope.cancel()
            return "C"

        async def holds(ctx):
            if job.ran["a"] and job.ran["b"]:
                started.set()
            await anyio.sleep_forever()

        job.script("a", holds)
        job.script("b", holds)
        job.script("c", last_to_start)
        await job.run(graph)
    assert sorted(step.step_id for step in await unknown_steps(job.run(graph))) == ["a", "b"]
    assert job.ran == {"a": 1, "b": 1, "c": 1, "d": 1}


async def test_a_step_that_timed_out_is_unknown(job):
    job.script("a", hangs)
    with pytest.raises(StepTimeoutError):
        await job.run(steps("a", a={"timeout": 0.01}))
    assert [step.step_id for step in await unknown_steps(job.run(steps("a")))] == ["a"]


@pytest.mark.parametrize("status", ["timeout", "cancelled"])
async def test_a_result_that_was_cut_short_is_unknown(job, status):
    graph = steps("a", tries=["a"])
    job.script("a", result(status))
    await job.run(graph)
    (step,) = await unknown_steps(job.run(graph))
    await job.checkpoint.settle(step.id, NodeResult(node="JOB.TRY", status="success", output="found"))
    assert ((await job.run(graph))["a"].output, job.ran) == ("found", {"a": 1})


async def test_a_step_whose_own_write_is_in_doubt_is_unknown(job):
    job.script("a", raises(DittoError("The reply was lost.", code="OUTCOME_UNKNOWN")))
    with pytest.raises(DittoError, match="reply was lost"):
        await job.run(CHAIN)
    assert await job.statuses() == {"a": "unknown"}


async def test_an_error_raised_while_being_cancelled_leaves_the_step_unknown(job):
    with anyio.CancelScope() as scope:

        async def fails_to_tidy_up(ctx):
            try:
                await cancels(scope)(ctx)
            finally:
                raise OSError

        job.script("a", fails_to_tidy_up)
        await job.run(CHAIN)
    assert await job.statuses() == {"a": "unknown"}


async def test_a_step_that_found_no_worker_is_not_unknown(job):
    async with Runtime() as runtime:
        with pytest.raises(DittoError) as raised:
            await runtime.run(CHAIN, None, checkpoint=job.checkpoint)
    assert (raised.value.code, await job.statuses()) == ("NO_WORKER_AVAILABLE", {})
    assert await job.run(CHAIN) == DONE


async def test_a_settled_output_of_the_wrong_type_leaves_the_step_unknown(job):
    graph = steps("a", tries=["a"])
    await job.cancelled_in("a", "run", graph, None)
    (step,) = await unknown_steps(job.run(graph))
    await job.checkpoint.settle(step.id, 7)
    with pytest.raises(UnknownOutcomeError, match="settled output of step 'a' is not what"):
        await job.run(graph)
    await job.checkpoint.settle(step.id, {"node": "JOB.TRY", "status": "success", "output": "found"})
    assert (await job.run(graph))["a"].output == "found"


async def test_only_an_unknown_step_can_be_settled(job, store):
    await job.run(CHAIN)
    for checkpoint, code in ((job.checkpoint, "STEP_NOT_UNKNOWN"), (Checkpoint(store, "x"), "RUN_NOT_FOUND")):
        with pytest.raises(CheckpointError) as raised:
            await checkpoint.retry(*job.keys["a"])
        assert raised.value.code == code
    assert [(run.id, run.status) for run in await store.list_runs()] == [("job", "finished")]


# Stopping


async def test_an_output_produced_during_a_cancellation_is_stored(job):
    with anyio.CancelScope() as scope:

        async def finishes_anyway(ctx):
            scope.cancel()
            with anyio.CancelScope(shield=True):
                await anyio.wait_all_tasks_blocked()
            return "late"

        job.script("b", finishes_anyway)
        await job.run(CHAIN)
    assert await job.statuses() == {"a": "succeeded", "b": "succeeded"}
    assert await job.run(CHAIN) == DONE | {"b": "late"}


@asyncio_only
async def test_an_output_is_stored_however_often_the_task_is_cancelled(job):
    async def nags():
        while task.cancel():
            await anyio.lowlevel.checkpoint()

    async def starts_nagging(ctx):
        group.start_soon(nags)
        return "late"

    job.script("b", starts_nagging)
    async with anyio.create_task_group() as group:
        task = asyncio.create_task(job.run(CHAIN))
        await asyncio.wait([task])
    assert (task.cancelled(), await job.status()) == (True, "interrupted")
    assert await job.run(CHAIN) == DONE | {"b": "late"}


async def test_a_stopped_run_goes_on_where_it_stopped(job):
    signal = StopSignal()

    async def stops(ctx):
        signal.stop()
        return "A"

    job.script("a", stops)
    with pytest.raises(RunStoppedError):
        await job.run(CHAIN, signal=signal)
    assert (await job.status(), await job.statuses()) == ("stopped", {"a": "succeeded"})
    assert await job.run(CHAIN) == DONE


async def test_a_shutdown_that_outlasts_the_drain_interrupts_the_run_and_does_not_stop_it(job):
    graph = steps("a", "b:a", "c:b", b={"idempotent": True})
    async with Runtime(workers=[job.worker]) as runtime, anyio.create_task_group() as group:
        running = anyio.Event()

        async def closes():
            await running.wait()
            await runtime.close(timeout=0)

        async def holds(ctx):
            running.set()
            await anyio.sleep_forever()

        job.script("b", holds)
        group.start_soon(closes)
        with pytest.raises(RunStoppedError) as raised:
            await runtime.run(graph, None, checkpoint=job.checkpoint)
    assert (raised.value.reason, await job.status()) == ("shutdown", "interrupted")
    assert await job.run(graph) == DONE


# Changes


@pytest.mark.parametrize(
    ("graph", "input", "version", "told"),
    [
        (steps("a", "b:a", "c:a"), 1, "1", "other steps, nodes or dependencies"),
        (steps("a", "b:a"), 1, "1", "other steps, nodes or dependencies"),
        (steps("a", "b:a", "c:b", tries=["c"]), 1, "1", "other steps, nodes or dependencies"),
        (steps("a", "b:a", "c:b", id="h"), 1, "1", "belongs to the run 'g', not to the run 'h'"),
        (CHAIN, 2, "1", "another input"),
        (CHAIN, 1, "2", "version='1', not '2'"),
    ],
)
async def test_a_changed_call_is_refused_and_harms_nothing(job, store, graph, input, version, told):
    job.checkpoint = Checkpoint(store, "job", version="1")
    job.script("b", raises(OSError()))
    with pytest.raises(OSError):
        await job.run(CHAIN, 1)
    with pytest.raises(CheckpointError, match=told) as raised:
        await job.run(graph, input, checkpoint=Checkpoint(store, "job", version=version))
    assert (raised.value.code, await job.status(), job.ran) == ("RUN_CHANGED", "failed", {"a": 1, "b": 1})
    assert await job.run(CHAIN, 1) == DONE


async def test_the_order_of_keys_and_of_independent_steps_is_no_change(job):
    await job.run(steps("a", "b"), {"x": 1, "y": {2, 3}})
    await job.run(steps("b", "a"), {"y": {3, 2}, "x": 1})
    assert job.ran == {"a": 1, "b": 1}


async def test_an_input_that_is_not_data_is_refused_before_anything_is_stored(job, store):
    with pytest.raises(CheckpointError, match="input of the run 'g' is not data"):
        await job.run(CHAIN, object())
    assert (job.ran, await store.list_runs()) == ({}, [])
