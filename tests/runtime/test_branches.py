"""`gather`, `map`, `race`, `first`, `timeout` and `sleep`, without a checkpoint."""

import asyncio
import contextvars
import math
from contextlib import suppress

import anyio
import pytest

from ditto_trio import (
    ConfigError,
    DittoError,
    GraphError,
    LoopLimitError,
    NodeResult,
    RunRecord,
    RunStoppedError,
    StepTimeoutError,
    StopSignal,
)
from tests.support.lab import DO, Gate, asyncio_only, background, gives, lab, raises, settle

pytestmark = pytest.mark.anyio


def does(action):
    return lambda plan: plan.invoke(DO, action)


def after(gate, action):
    async def waits(ctx):
        await gate.started.wait()
        return await action(ctx)

    return does(waits)


async def run(fn, **options):
    async with lab() as runtime:
        return await runtime.plan(fn, **options)


async def test_gather_gives_results_in_the_order_of_its_branches():
    slow = Gate("slow")

    async def opens(ctx):
        slow.open()
        return "quick"

    assert await run(lambda plan: plan.gather(does(slow), after(slow, opens))) == ("slow", "quick")
    assert await run(lambda plan: plan.gather()) == ()


async def test_after_an_error_no_branch_starts_the_started_ones_finish_and_the_error_is_bare():
    slow, never = Gate(), Gate()
    actions = [slow, raises(KeyError("first"), after=slow.started), never]
    async with lab() as runtime:
        async with background(
            runtime.plan, lambda plan: plan.map(lambda p, a: p.invoke(DO, a), actions, 2)
        ) as job:
            await settle()
            assert not job.done
            slow.open()
    assert (type(job.error), slow.outcome, never.outcome) == (KeyError, "finished", None)


async def test_the_error_grace_limits_how_long_the_other_branches_may_take():
    slow = Gate()
    with pytest.raises(KeyError):
        await run(lambda plan: plan.gather(does(slow), after(slow, raises(KeyError()))), error_grace=0)
    assert slow.outcome == "cancelled"


async def test_map_runs_no_more_branches_at_a_time_than_it_is_allowed():
    running, most = set(), []

    async def one(plan, number):
        running.add(number)
        most.append(len(running))
        await plan.sleep(0)
        running.remove(number)
        return number * 2

    assert await run(lambda plan: plan.map(one, iter(range(50)), concurrency=3)) == list(range(0, 100, 2))
    assert max(most) == 3


async def test_a_race_skips_failures_and_has_ended_its_losers_when_it_returns():
    loser, record = Gate(), RunRecord()

    async def race(plan):
        won = await plan.race(does(raises(OSError())), does(loser), after(loser, gives("won")))
        return won, loser.outcome

    assert await run(race, record=record) == ("won", "cancelled")
    found = sorted(step.status for graph in record.graphs for step in graph.steps.values())
    assert found == ["cancelled", "failed", "succeeded"]


async def test_a_failed_result_wins_no_race():
    failed, good = NodeResult(node=DO, status="failed"), Gate()

    async def fails(plan):
        await good.started.wait()
        good.open()
        return failed

    assert await run(lambda plan: plan.race(fails, does(good))) == "done"
    with pytest.raises(DittoError, match="ended as failed"):
        await run(lambda plan: plan.race(does(gives(failed))))


async def test_first_gives_its_winners_in_order_and_fails_as_soon_as_it_cannot_succeed():
    second, slow = Gate("second"), Gate()

    async def first(plan):
        await second.started.wait()
        second.open()
        return "first"

    assert await run(lambda plan: plan.first(2, does(second), does(Gate()), first)) == ["first", "second"]
    failing = [after(slow, raises(KeyError())), after(slow, raises(KeyError()))]
    with pytest.raises(KeyError):
        await run(lambda plan: plan.first(2, does(slow), *failing))
    assert slow.outcome == "cancelled"


async def test_a_timeout_cancels_its_branch_and_lets_a_result_or_an_error_through():
    slow = Gate()
    with pytest.raises(StepTimeoutError):
        await run(lambda plan: plan.timeout(0.05, does(slow)))
    assert slow.outcome != "running"
    assert await run(lambda plan: plan.timeout(math.inf, does(gives(1)))) == 1
    with pytest.raises(KeyError):
        await run(lambda plan: plan.timeout(60, does(raises(KeyError()))))


async def test_a_call_counts_as_one_graph_and_each_branch_has_a_budget_of_its_own():
    async def three(plan):
        return [await plan.invoke(DO, gives(n)) for n in range(3)]

    async def forever(plan):
        while True:
            await plan.invoke(DO, gives(None))

    assert await run(lambda plan: plan.gather(three, three), max_graphs=1) == ([0, 1, 2],) * 2
    with pytest.raises(LoopLimitError):
        await run(lambda plan: plan.gather(forever))


async def test_a_stop_ends_a_sleep_at_once_and_lets_the_steps_of_other_branches_finish():
    step, signal = Gate(), StopSignal()
    async with lab() as runtime:

        async def both(plan):
            await plan.race(lambda plan: plan.sleep(3600), lambda plan: plan.gather(does(step), does(step)))
            await plan.sleep(3600)

        async with background(runtime.plan, both, signal=signal) as job:
            await settle()
            signal.stop()
            await settle()
            assert not job.done
            step.open()
    assert (type(job.error), step.outcome) == (RunStoppedError, "finished")


@pytest.mark.parametrize("method", ["gather", "race"])
async def test_a_cancellation_reaches_every_branch(method):
    gates = [Gate(), Gate()]
    async with lab() as runtime:
        async with background(runtime.plan, lambda plan: getattr(plan, method)(*map(does, gates))) as job:
            await settle()
            job.cancel()
    assert (job.cancelled, [gate.outcome for gate in gates]) == (True, ["cancelled"] * 2)


@asyncio_only
async def test_a_cancellation_that_nobody_asked_for_is_the_error_of_its_branch():
    async def branch(plan):
        raise asyncio.CancelledError

    with pytest.raises(DittoError) as raised:
        await run(lambda plan: plan.gather(branch, does(gives(1))))
    assert raised.value.code == "UNEXPECTED_CANCELLATION"


async def test_an_exit_in_a_branch_comes_out_bare_and_cancels_the_others():
    other = Gate()

    async def exits(plan):
        await other.started.wait()
        raise SystemExit(3)

    with pytest.raises(SystemExit):
        await run(lambda plan: plan.gather(exits, does(other)))
    assert other.outcome == "cancelled"


async def test_a_variable_that_one_branch_sets_reaches_no_other():
    variable = contextvars.ContextVar("variable", default="clean")

    async def one(plan, number):
        before = variable.get()
        variable.set(number)
        return before

    assert await run(lambda plan: plan.map(one, range(3), concurrency=1)) == ["clean"] * 3


@pytest.mark.parametrize(
    ("call", "told"),
    [
        (lambda plan: plan.map(does, {1, 2}), "sorted"),
        (lambda plan: plan.map(does, [1], concurrency=0), "concurrency"),
        (lambda plan: plan.gather([does(None)]), "async function"),
        (lambda plan: plan.gather(settle()), "async function"),
        (lambda plan: plan.race(), "at least one"),
        (lambda plan: plan.first(3, does(None)), "count"),
        (lambda plan: plan.sleep(-1), "seconds"),
        (lambda plan: plan.receive("news"), "checkpoint="),
        (lambda plan: plan.ask("May I?"), "checkpoint="),
    ],
)
async def test_a_mistake_is_named(call, told):
    with pytest.raises((GraphError, ConfigError), match=told):
        await run(call)


@pytest.mark.parametrize("ending", [LoopLimitError, RunStoppedError])
@pytest.mark.parametrize("in_a_task", [False, True])
async def test_a_plan_that_catches_its_ending_for_ever_ends_all_the_same(ending, in_a_task):
    signal, tidied = StopSignal(), []

    async def fails(ctx):
        if ending is RunStoppedError:
            signal.stop()
        raise OSError

    async def stubborn(plan):
        try:
            while True:
                with suppress(Exception):
                    await plan.invoke(DO, fails)
        finally:
            tidied.append(True)

    async def in_a_group(plan):
        async with anyio.create_task_group() as group:
            group.start_soon(stubborn, plan)

    with pytest.raises(ending):
        await run(in_a_group if in_a_task else stubborn, signal=signal)
    assert tidied == [True]


async def test_a_plan_that_repeats_a_mistake_for_ever_can_still_be_cancelled():
    async def stubborn(plan):
        while True:
            with suppress(GraphError):
                await plan.run("no graph", None)

    with anyio.move_on_after(0.05) as scope:
        await run(stubborn, max_graphs=math.inf)
    assert scope.cancelled_caught
