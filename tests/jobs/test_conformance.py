"""What a job queue does, on every back end. Clients and workers share nothing but the servers."""

import datetime
import time
from contextlib import asynccontextmanager
from dataclasses import dataclass

import anyio
import pytest

from ditto_trio import Agent, RunStoppedError, ToolContext
from ditto_trio.checkpoints import Checkpoint, CheckpointError
from ditto_trio.contracts import ToolCall
from ditto_trio.jobs import Job, JobError
from ditto_trio.sandbox import SandboxPolicy
from ditto_trio.testing import ScriptedProvider
from ditto_trio.workers.interaction import tool
from tests.support.durable import asks
from tests.support.jobs import DO, READ, chain, raises
from tests.support.lab import Gate

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.parametrize(
        ("back_end", "anyio_backend"), [("sqlite", "asyncio"), ("postgres", "trio"), ("temporal", "trio")]
    ),
]


@dataclass
class Order:
    item: str
    due: datetime.date


async def test_a_run_gets_its_input_with_its_types_and_its_deps_and_starts_once(desk):
    @asynccontextmanager
    async def shop(context):
        yield f"the shop of {context['tenant']}"

    async def fulfil(plan, order: Order, *, deps):
        return Order(f"{await plan.invoke(DO, order.item)} from {deps}", order.due.replace(day=2))

    order = Order("tea", datetime.date(2030, 1, 1))
    async with desk.worker({"fulfil": Job(fulfil, deps=shop)}):
        for _ in range(2):
            assert await desk.jobs.start("fulfil", order, run_id="a", context={"tenant": "ann"}) == "a"
            result = await desk.jobs.result("a", type=Order)
    assert (result, desk.ran) == (Order("TEA from the shop of ann", datetime.date(2030, 1, 2)), {"tea": 1})


async def test_an_agent_waits_for_its_approval_and_gets_its_deps_on_each_attempt(desk):
    @tool(requires_approval=True)
    async def refund(order: int, ctx: ToolContext[list]) -> str:
        """Pay an order back."""
        ctx.deps.append(order)
        return "paid"

    @asynccontextmanager
    async def ledger(context):
        ledgers.append([])
        yield ledgers[-1]

    model, ledgers = ScriptedProvider(ToolCall(id="1", name="refund", arguments={"order": 7}), "Done."), []
    job = Job(Agent(model, tools=[refund], deps_type=list), deps=ledger)
    async with desk.worker({"support": job}, sandbox=SandboxPolicy(tools=["refund"])):
        id = await desk.jobs.start("support", "Refund order 7.")
        await desk.jobs.answer(id, (await desk.until(id, "paused")).questions[0].id, True)
        assert (await desk.jobs.result(id), ledgers) == ("Done.", [[], [7]])


async def test_two_workers_share_the_runs_and_repeat_none(desk):
    async with desk.worker({"chain": chain}, concurrency=2), desk.worker({"chain": chain}, concurrency=2):
        ids = [await desk.jobs.start("chain", f"a{n}", f"b{n}") for n in range(10)]
        assert [await desk.jobs.result(id) for id in ids] == [[f"A{n}", f"B{n}"] for n in range(10)]
    assert set(desk.ran.values()) == {1}
    assert [run.id for run in await desk.jobs.list_runs(status="finished")] == ids


async def test_a_run_that_waits_holds_no_slot_and_is_woken_by_an_answer_a_message_and_a_timer(desk):
    async def patient(plan):
        answer = await plan.invoke(DO, "ask")
        message = await plan.receive("news", type=int)
        await plan.sleep(0.3)
        return [answer, message]

    desk.script("ask", asks("May I?"), asks("May I?"))
    async with desk.worker({"patient": patient, "chain": chain}, concurrency=1):
        id = await desk.jobs.start("patient")
        (question,) = (await desk.until(id, "paused")).questions
        assert await desk.jobs.result(await desk.jobs.start("chain", "other")) == ["OTHER"]
        await Checkpoint(desk.store, id).answer(question.id, "yes")  # which knows nothing of the queue
        await desk.until(id, "paused")
        sent_at = time.time()
        await desk.jobs.send(id, "news", 7)
        assert await desk.jobs.result(id) == [["yes"], 7]
    assert time.time() - sent_at >= 0.3


async def test_a_wake_up_that_comes_just_before_a_run_is_parked_is_not_lost(desk):
    @asynccontextmanager
    async def sends_late(context):
        try:
            yield
        finally:
            await desk.jobs.send("late", "news", "in time")

    async def listen(plan):
        return await plan.receive("news")

    async with desk.worker({"listen": Job(listen, deps=sends_late)}):
        assert await desk.jobs.result(await desk.jobs.start("listen", run_id="late")) == "in time"


async def test_a_run_starts_no_sooner_than_it_is_asked_to_and_keeps_messages_sent_before(desk):
    async def listen(plan):
        return [await plan.receive("news"), time.time()]

    at = datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=0.4)
    id = await desk.jobs.start("listen", at=at)
    await desk.jobs.send(id, "news", "early")
    async with desk.worker({"listen": listen}):
        message, began = await desk.jobs.result(id)
    assert (message, began >= at.timestamp()) == ("early", True)


async def test_a_stop_returns_once_the_steps_have_drained_and_the_run_stays_stopped(desk):
    ended, started = [], anyio.Event()

    async def wraps_up(ctx):
        started.set()
        while not ctx.signal.stopped:  # noqa: ASYNC110
            await anyio.sleep(0.01)
        with pytest.raises(JobError, match="not confirmed within") as raised:
            await desk.jobs.stop(id, timeout=0.01)
        ended.append(raised.value.code)

    desk.script("a", wraps_up)
    id = await desk.jobs.start("chain", "a", "b")
    async with desk.worker({"chain": chain}):
        await started.wait()
        await desk.jobs.stop(id)
        assert ended == ["STOP_UNCONFIRMED"]
        await desk.jobs.send(id, "news", 1)
        await desk.jobs.start("chain", "a", "b", run_id=id)
        await desk.jobs.result(await desk.jobs.start("chain", "later"))
    with pytest.raises(RunStoppedError):
        await desk.jobs.result(id)
    assert [step.status for step in (await desk.jobs.inspect(id)).steps] == ["succeeded"]
    assert desk.ran == {"a": 1, "later": 1}


async def test_a_closing_worker_lets_its_step_end_and_hands_the_run_over(desk):
    async def closes(ctx):
        runtime.request_close()
        while not ctx.signal.stopped:  # noqa: ASYNC110
            await anyio.sleep(0.01)
        return "A"

    desk.script("a", closes)
    async with desk.worker({"chain": chain}, lease=600) as runtime:
        id = await desk.jobs.start("chain", "a", "b")
        await runtime.wait_closed()
    assert ((await desk.jobs.inspect(id)).info.status, desk.ran) == ("queued", {"a": 1})
    async with desk.worker({"chain": chain}):
        assert (await desk.jobs.result(id), desk.ran) == (["A", "B"], {"a": 1, "b": 1})


async def test_a_step_that_was_cut_short_waits_for_a_decision(desk):
    desk.script("b", gate := Gate("never"))
    id = await desk.jobs.start("chain", "a", "b", "c")
    with anyio.CancelScope() as scope:
        async with desk.worker({"chain": chain}, lease=600):
            await gate.started.wait()
            scope.cancel()
            await anyio.sleep_forever()
    async with desk.worker({"chain": chain}):
        (lost,) = [step for step in (await desk.until(id, "unknown")).steps if step.status == "unknown"]
        await desk.jobs.settle(id, lost.id, "settled")
        assert await desk.jobs.result(id) == ["A", "settled", "C"]
    assert set(desk.ran.values()) == {1}


async def test_only_idempotent_steps_are_tried_again_by_themselves(desk):
    async def careful(plan):
        return [await plan.invoke(READ, "read"), await plan.invoke(DO, "pay")]

    desk.script("read", raises(OSError()))
    desk.script("pay", raises(OSError("the bank hung up")))
    async with desk.worker({"careful": Job(careful, backoff=0.01)}):
        id = await desk.jobs.start("careful")
        state = await desk.until(id, "unknown")
        assert (desk.ran, state.info.error) == ({"read": 2, "pay": 1}, "OSError: the bank hung up")
        await desk.jobs.retry(id, state.steps[-1].id)
        assert (await desk.jobs.result(id), desk.ran) == (["READ", "PAY"], {"read": 2, "pay": 2})


async def test_a_run_stays_with_the_version_that_began_it_and_a_worker_takes_only_its_names(desk):
    def code(version):
        async def run(plan):
            return [version, await plan.receive("go")]

        return {"run": Job(run, version=version)}

    stranger = await desk.jobs.start("another name")
    async with desk.worker(code("old")):
        begun = await desk.jobs.start("run")
        await desk.until(begun, "paused")
    async with desk.worker(code("new")):
        await desk.jobs.send(begun, "go", 1)
        fresh, pinned = await desk.jobs.start("run"), await desk.jobs.start("run", version="old")
        for id in (pinned, fresh):
            await desk.jobs.send(id, "go", 2)
        assert await desk.jobs.result(fresh) == ["new", 2]
        assert [run.id for run in await desk.jobs.list_runs(status="queued")] == [stranger, begun, pinned]
        async with desk.worker(code("old")):
            assert [await desk.jobs.result(id) for id in (begun, pinned)] == [["old", 1], ["old", 2]]


async def test_a_schedule_fires_once_for_each_time_however_many_workers_there_are(desk):
    async with desk.worker({"chain": chain}), desk.worker({"chain": chain}):
        for _ in range(2):
            await desk.jobs.schedule("chain", "tick", cron="* * * * * *", timezone="Asia/Kolkata")
        while desk.ran["tick"] < 2:  # noqa: ASYNC110
            await anyio.sleep(0.02)
        assert await desk.jobs.unschedule("chain")
        runs = await desk.jobs.list_runs()
        assert [await desk.jobs.result(run.id) for run in runs] == [["TICK"]] * desk.ran["tick"]
    assert len({int(run.created_at) for run in runs}) == len(runs)
    assert await desk.jobs.list_schedules() == []


async def test_a_deleted_run_is_not_brought_back_and_old_finished_runs_are_deleted(desk):
    await desk.store.delete(await desk.jobs.start("chain", "deleted"))
    stopped, finished = await desk.jobs.start("chain", "stopped"), await desk.jobs.start("chain", "a")
    await desk.jobs.stop(stopped)
    async with desk.worker({"chain": chain}, retention=0.01):
        while len(await desk.store.list_runs()) > 1:  # noqa: ASYNC110
            await anyio.sleep(0.01)
    with pytest.raises(CheckpointError, match="no job"):
        await desk.jobs.result(finished)
    assert ([run.id for run in await desk.jobs.list_runs()], desk.ran) == ([stopped], {"a": 1})
