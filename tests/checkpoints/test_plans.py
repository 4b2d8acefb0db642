"""A plan runs again from its top, and is led down the path that it took."""

from contextlib import suppress

import anyio
import pytest

from ditto_trio import DittoError, RunStoppedError, StepTimeoutError, StopSignal
from ditto_trio.checkpoints import CheckpointError, RunPausedError, UnknownOutcomeError, _task_groups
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
            await job.until(lambda state, name=name: name in [step.output for step in state.steps])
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
        await job.until(lambda state: len(state.questions) == 2)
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
    monkeypatch.setattr(_task_groups, "PATIENCE", 0.1)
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
    monkeypatch.setattr(_task_groups, "PATIENCE", 0.1)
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


async def test_an_outcome_has_time_to_leave_its_inner_plans_before_the_next_is_replayed(job):
    deep_ended = anyio.Event()

    async def comes_second(ctx):
        await deep_ended.wait()

    async def nested(plan, depth):
        return await (plan.plan(nested, depth - 1) if depth else plan.invoke(WORK, "deep"))

    async def plan(plan):
        order = []

        async def deep():
            order.append(await nested(plan, 3))
            deep_ended.set()

        async with anyio.create_task_group() as group:
            group.start_soon(deep)
            order.append(await plan.invoke(WORK, "shallow"))
        return order

    job.script("shallow", comes_second)
    assert [await job.call("plan", plan) for _ in range(2)] == [["DEEP", None]] * 2


@pytest.mark.parametrize("rest", ["", "b"])
async def test_a_cleanup_that_a_stop_did_not_bring_about_is_stored(job, rest):
    signal = StopSignal()

    async def stops(ctx):
        signal.stop()

    async def plan(plan):
        try:
            await plan.invoke(WORK, "a")
        finally:
            await plan.cleanup(steps("tidy"), None, timeout=60)
        return await in_turn(plan, rest)

    job.script("a", stops)
    with suppress(RunStoppedError):
        await job.call("plan", plan, signal=signal)
    assert await job.call("plan", plan) == list(rest.upper())
    assert job.ran == dict.fromkeys(["a", "tidy", *rest], 1)


async def test_a_cleanup_beside_a_question_is_stored_and_one_that_the_pause_brings_about_is_not(job):
    async def outlasts_the_question(ctx):
        await job.until(lambda state: state.questions)

    async def tidily(plan, name):
        try:
            await plan.invoke(WORK, name)
        finally:
            await plan.cleanup(steps(f"after {name}"), None, timeout=60)

    async def plan(plan):
        async with anyio.create_task_group() as group:
            for name in "ab":
                group.start_soon(tidily, plan, name)

    job.script("a", asks("May I?"))
    job.script("b", outlasts_the_question)
    with pytest.raises(RunPausedError) as raised:
        await job.call("plan", plan)
    await job.checkpoint.answer(raised.value.questions[0].id, True)
    await job.call("plan", plan)
    assert job.ran == {"a": 2, "after a": 2, "b": 1, "after b": 1}


@pytest.mark.parametrize(("tidies", "status"), [(False, "finished"), (True, "interrupted")])
async def test_a_plan_that_deals_with_an_error_during_a_stop_can_be_called_again(job, tidies, status):
    signal, started = StopSignal(), anyio.Event()

    async def stops_after_the_error(ctx):
        started.set()
        await job.until(lambda state: "failed" in [step.status for step in state.steps])
        signal.stop()

    async def plan(plan):
        try:
            await plan.run(steps("a", "b"), None)
        except OSError:
            if tidies:
                await plan.cleanup(steps("tidy"), None, timeout=60)
            return "dealt with"

    job.script("a", stops_after_the_error)
    job.script("b", *[raises(OSError(), after=started)] * 2)
    assert (await job.call("plan", plan, signal=signal), await job.status()) == ("dealt with", status)
    assert (await job.call("plan", plan), await job.status()) == ("dealt with", "finished")


async def test_inner_plans_that_end_together_come_out_in_the_same_order_every_time(job):
    async def nested(plan, name, depth):
        return await (plan.plan(nested, name, depth - 1) if depth else plan.invoke(WORK, name))

    async def plan(plan):
        order = []

        async def one(number):
            order.append(await nested(plan, f"n{number}", number % 3))

        async with anyio.create_task_group() as group:
            for number in range(9):
                group.start_soon(one, number)
        return order

    assert await job.call("plan", plan) == await job.call("plan", plan)


async def test_a_finished_plan_cannot_start_another_graph(job, monkeypatch):
    monkeypatch.setattr(_task_groups, "PATIENCE", 0.1)
    paths = ["ab", "a"]

    async def plan(plan):
        return await in_turn(plan, paths.pop())

    await job.call("plan", plan)
    with pytest.raises(CheckpointError, match="finished without running graph"):
        await job.call("plan", plan)
    assert (job.ran, await job.status()) == ({"a": 1}, "finished")


async def test_a_replayed_winner_waits_for_the_loser_that_had_begun_before_it_won(job):
    slow, attempts = Gate(), []

    async def once_slow_runs(ctx):
        await slow.started.wait()

    async def race(plan):
        async def loser():
            await plan.plan(in_turn, ["slow"])

        async with anyio.create_task_group() as group:
            group.start_soon(loser)
            await plan.invoke(WORK, "quick")
            group.cancel_scope.cancel()
        attempts.append(None)
        if len(attempts) == 1:
            raise OSError
        return "won"

    job.script("slow", slow)
    job.script("quick", once_slow_runs)
    with pytest.raises(OSError):
        await job.call("plan", race)
    assert (await job.call("plan", race), job.ran) == ("won", {"slow": 1, "quick": 1})
