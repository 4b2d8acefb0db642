"""A plan runs again from its top, and is led down the path that it took."""

from contextlib import suppress

import anyio
import pytest

from ditto_trio import DittoError, RunStoppedError, StepTimeoutError, StopSignal
from ditto_trio.checkpoints import CheckpointError, RunPausedError, UnknownOutcomeError, _replay
from tests.support.durable import TRY, WORK, asks, hangs, result, steps
from tests.support.lab import Gate, gives, raises

pytestmark = pytest.mark.anyio


async def fails_in(job, name, plan, *args):
    job.script(name, raises(OSError("down")))
    with pytest.raises(OSError, match="down"):
        await job.call("plan", plan, *args)


async def in_turn(plan, names):
    return [await plan.invoke(WORK, name) for name in names]


async def side_by_side(plan, names):
    """Give the outputs in the order that they came."""
    outputs = []

    async def one(name):
        outputs.append(await plan.invoke(WORK, name))

    async with anyio.create_task_group() as group:
        for name in names:
            group.start_soon(one, name)
    return outputs


async def test_a_plan_goes_on_from_the_graph_that_failed(job):
    await fails_in(job, "b", in_turn, "abc")
    assert [await job.call("plan", in_turn, "abc") for _ in range(2)] == [["A", "B", "C"]] * 2
    assert job.ran == {"a": 1, "b": 2, "c": 1}


async def test_graphs_that_are_alike_keep_their_own_results_and_keys(job):
    job.script("a", gives(1), gives(2), gives(3))
    await fails_in(job, "z", in_turn, "aaza")
    assert await job.call("plan", in_turn, "aaza") == [1, 2, "Z", 3]
    assert len(job.keys["a"]) == 3


async def test_concurrent_graphs_end_in_their_first_order_however_they_start(job):
    gates, starts = {name: Gate(name) for name in "abc"}, ["abc", "bac", "cba"]
    for name, gate in gates.items():
        job.script(name, gate)

    async def plan(plan):
        return await side_by_side(plan, starts.pop())

    async def open_gates():
        for name in "bca":
            await gates[name].started.wait()
            gates[name].opened.set()
            while name not in [step.output for step in (await job.checkpoint.inspect()).steps]:
                await anyio.sleep(0.002)
            await anyio.wait_all_tasks_blocked()

    async with anyio.create_task_group() as group:
        group.start_soon(open_gates)
        first = await job.call("plan", plan)
    assert first == await job.call("plan", plan) == await job.call("plan", plan) == ["b", "c", "a"]
    assert set(job.ran.values()) == {1}


async def test_a_race_keeps_its_winner_and_its_loser_does_not_run_again(job):
    slow = Gate()

    async def once_slow_runs(ctx):
        await slow.started.wait()
        return "QUICK"

    async def race(plan):
        winners = []

        async def enter(name):
            winners.append(await plan.invoke(WORK, name))
            group.cancel_scope.cancel()

        async with anyio.create_task_group() as group:
            group.start_soon(enter, "slow")
            group.start_soon(enter, "quick")
        return winners, await plan.invoke(WORK, "after")

    job.script("slow", slow)
    job.script("quick", once_slow_runs)
    await fails_in(job, "after", race)
    assert [await job.call("plan", race) for _ in range(2)] == [(["QUICK"], "AFTER")] * 2
    assert job.ran == {"slow": 1, "quick": 1, "after": 2}


async def test_a_graph_cancelled_by_a_siblings_error_is_unknown_and_the_sibling_runs_again(job):
    slow = Gate()
    job.script("slow", slow)
    job.script("bad", raises(OSError(), after=slow.started))
    with pytest.RaisesGroup(OSError):
        await job.call("plan", side_by_side, ["slow", "bad"])
    with pytest.raises(UnknownOutcomeError) as raised:
        await job.call("plan", side_by_side, ["slow", "bad"])
    await job.checkpoint.settle(raised.value.steps[0].id, "SLOW")
    assert await job.call("plan", side_by_side, ["slow", "bad"]) == ["BAD", "SLOW"]
    assert job.ran == {"slow": 1, "bad": 2}


class Declined(Exception):
    def __init__(self, card, *, reason):
        super().__init__(f"{card} was declined")
        self.reason = reason


@pytest.mark.parametrize(
    "error",
    [
        Declined("visa", reason="expired"),
        KeyError("missing"),
        FileNotFoundError(2, "No such file", "a.txt"),
        DittoError("No luck.", code="NO_LUCK"),
        ExceptionGroup("several", [ValueError("one")]),
    ],
    ids=lambda error: type(error).__name__,
)
async def test_an_error_that_the_plan_caught_and_built_on_is_raised_again(job, error):
    caught = []

    async def falls_back(plan):
        try:
            return await plan.run(steps("first", "pay:first"), None)
        except type(error) as found:
            caught.append([str(found), *(getattr(found, name, None) for name in ("reason", "code", "errno"))])
            return await plan.invoke(WORK, "fallback")

    job.script("pay", raises(error))
    await fails_in(job, "fallback", falls_back)
    assert await job.call("plan", falls_back) == "FALLBACK"
    assert (caught[1], job.ran) == (caught[0], {"first": 1, "pay": 1, "fallback": 2})


async def test_a_timeout_that_the_plan_dealt_with_needs_no_settling(job):
    async def falls_back(plan):
        with suppress(StepTimeoutError):
            await plan.run(steps("slow", slow={"timeout": 0.01}), None)
        return await plan.invoke(WORK, "fallback")

    job.script("slow", hangs)
    await fails_in(job, "fallback", falls_back)
    assert (await job.call("plan", falls_back), job.ran["slow"]) == ("FALLBACK", 1)


async def test_a_failed_result_runs_again_until_the_plan_builds_on_it(job):
    async def plan(plan):
        return [(await plan.invoke(TRY, name)).status for name in "ab"]

    job.script("a", result("failed"))
    job.script("b", result("failed"), result("success"))
    assert await job.call("plan", plan) == ["failed", "failed"]
    assert await job.call("plan", plan) == ["failed", "success"]
    assert (job.ran, await job.status()) == ({"a": 1, "b": 2}, "finished")


async def test_inner_plans_resume_with_the_outer_one(job):
    async def outer(plan):
        return [await plan.plan(in_turn, names) for names in ("ab", "ab", "c")]

    await fails_in(job, "c", outer)
    assert await job.call("plan", outer) == [["A", "B"], ["A", "B"], ["C"]]
    assert job.ran == {"a": 2, "b": 2, "c": 2}


async def test_a_compensation_is_done_once_and_makes_its_error_final(job):
    async def order(plan):
        try:
            await plan.run(steps("charge", "ship:charge"), None)
        except OSError:
            await plan.cleanup(steps("refund"), None, timeout=60)
            raise

    await fails_in(job, "ship", order)
    await fails_in(job, "ship", order)
    assert job.ran == {"charge": 1, "ship": 1, "refund": 1}


async def test_a_cleanup_during_a_stop_runs_and_is_not_stored(job):
    signal = StopSignal()

    async def stops(ctx):
        signal.stop()

    async def plan(plan):
        try:
            return await in_turn(plan, "ab")
        finally:
            await plan.cleanup(steps("tidy"), None, timeout=60)

    job.script("a", stops)
    with pytest.raises(RunStoppedError):
        await job.call("plan", plan, signal=signal)
    assert [await job.call("plan", plan) for _ in range(2)] == [[None, "B"]] * 2
    assert job.ran == {"a": 1, "b": 1, "tidy": 2}


async def test_concurrent_graphs_drain_before_a_pause_which_lists_all_their_questions(job):
    async def outlasts_the_questions(ctx):
        while len((await job.checkpoint.inspect()).questions) < 2:
            await anyio.sleep(0.002)
        return "C"

    for name in "ab":
        job.script(name, asks(name), asks(name))
    job.script("c", outlasts_the_questions)
    with pytest.raises(RunPausedError) as raised:
        await job.call("plan", side_by_side, "abc")
    for question in raised.value.questions:
        await job.checkpoint.answer(question.id, question.content * 2)
    first, *rest = await job.call("plan", side_by_side, "abc")
    assert (first, sorted(rest), job.ran["c"]) == ("C", [["aa"], ["bb"]], 1)


async def test_a_plan_cannot_swallow_a_pause(job):
    async def careless(plan):
        for name in "ab":
            with suppress(Exception):
                await plan.invoke(WORK, name)

    job.script("a", asks("May I?"))
    with pytest.raises(RunPausedError):
        await job.call("plan", careless)
    assert (job.ran, await job.status()) == ({"a": 1}, "paused")


@pytest.mark.parametrize("changed", ["xbc", "ac", "a", "bac"])
async def test_a_plan_that_takes_another_path_is_refused_before_any_step_runs(job, changed, monkeypatch):
    monkeypatch.setattr(_replay, "PATIENCE", 0.1)
    paths = ["abc", changed, "abc"]

    async def plan(plan):
        with suppress(CheckpointError):
            return await in_turn(plan, paths.pop())

    await fails_in(job, "c", plan)
    with pytest.raises(CheckpointError, match="must start the same graphs") as raised:
        await job.call("plan", plan)
    assert (raised.value.code, job.ran) == ("RUN_CHANGED", {"a": 1, "b": 1, "c": 1})
    assert await job.call("plan", plan) == ["A", "B", "C"]


async def test_a_change_in_a_plans_other_tasks_is_refused_too(job, monkeypatch):
    monkeypatch.setattr(_replay, "PATIENCE", 0.1)
    paths = ["ax", "ab"]

    async def plan(plan):
        await side_by_side(plan, paths.pop())
        await plan.invoke(WORK, "z")

    await fails_in(job, "z", plan)
    with pytest.raises(CheckpointError) as raised:
        await job.call("plan", plan)
    assert (raised.value.code, job.ran["x"]) == ("RUN_CHANGED", 0)


async def test_a_plans_arguments_are_its_input_except_those_that_are_not_data(job):
    async def plan(plan, client, name):
        return await plan.invoke(WORK, name)

    assert await job.call("plan", plan, object(), "a") == await job.call("plan", plan, object(), "a")
    with pytest.raises(CheckpointError, match="another input"):
        await job.call("plan", plan, object(), "b")
    assert job.ran == {"a": 1}
