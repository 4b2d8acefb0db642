"""Branches replay by their names, and one that waits holds up no other."""

import time
from contextlib import suppress
from datetime import date
from functools import partial

import anyio
import pytest

from ditto_trio import ContractError, Graph, RunRecord, StepTimeoutError, define_worker
from ditto_trio.checkpoints import (
    Checkpoint,
    CheckpointError,
    RunPausedError,
    UnknownOutcomeError,
    _task_groups,
)
from tests.support.durable import TRY, WORK, asks, hangs, result, steps
from tests.support.lab import gives, raises

pytestmark = pytest.mark.anyio


def does(name):
    return lambda plan: plan.invoke(WORK, name)


def once(gate, action):
    async def waits(ctx):
        await gate.wait()
        return await action(ctx)

    return waits


async def paused(job, plan, *args):
    with pytest.raises(RunPausedError) as raised:
        await job.call("plan", plan, *args)
    return raised.value


async def refused(code, call):
    with pytest.raises(CheckpointError) as raised:
        await call
    assert raised.value.code == code
    return raised.value


def payment(name):
    """Graphs that look alike: only their binds differ."""
    return (
        Graph("pay").node("token", WORK, [], lambda *_: "token").node("pay", WORK, ["token"], lambda *_: name)
    )


async def in_tasks(*functions):
    results = {}

    async def one(number, fn):
        results[number] = await fn()

    async with anyio.create_task_group() as group:
        for number, fn in enumerate(functions):
            group.start_soon(one, number, fn)
    return results


async def test_a_nested_race_keeps_its_winner_and_no_loser_runs_again(job):
    b_started, b_stopping = anyio.Event(), anyio.Event()

    async def slow_to_stop(ctx):
        b_started.set()
        try:
            await anyio.sleep_forever()
        finally:
            b_stopping.set()
            with anyio.CancelScope(shield=True):
                await job.until(lambda state: "C" in [step.output for step in state.steps])
                await anyio.wait_all_tasks_blocked()

    async def trip(plan):
        return await plan.race(lambda plan: plan.race(does("a"), does("b")), does("c"))

    job.script("a", once(b_started, gives("A")))
    job.script("b", slow_to_stop)
    job.script("c", once(b_stopping, gives("C")))
    assert [await job.call("plan", trip) for _ in range(3)] == ["C"] * 3
    assert set(job.ran.values()) == {1}
    (loser,) = [step for step in (await job.checkpoint.inspect()).steps if step.status == "unknown"]
    assert loser.abandoned


async def test_an_error_stays_open_however_far_other_branches_go(job):
    failed = anyio.Event()

    async def ship(plan):
        try:
            return await plan.invoke(WORK, "ship")
        finally:
            failed.set()

    async def note(plan):
        await failed.wait()
        return [await plan.invoke(WORK, name) for name in "xy"]

    async def order(plan):
        return await plan.gather(ship, note)

    job.script("ship", raises(OSError()))
    with pytest.raises(OSError):
        await job.call("plan", order)
    failed = anyio.Event()
    assert (await job.call("plan", order), job.ran) == (("SHIP", ["X", "Y"]), {"ship": 2, "x": 1, "y": 1})


@pytest.mark.parametrize("items", ["ba", "abc", "a"])
async def test_a_map_over_other_items_is_refused_before_any_effect(job, items):
    lists = [items, "ab"]

    async def each(plan):
        return await plan.map(lambda plan, name: plan.invoke(WORK, name), lists.pop())

    job.script("a", raises(OSError()))
    with pytest.raises(OSError):
        await job.call("plan", each)
    await refused("RUN_CHANGED", job.call("plan", each))
    assert job.ran == {"a": 1, "b": 1}


async def test_a_change_in_one_branch_keeps_the_others_from_going_on(job):
    names = ["changed", "b"]

    async def both(plan):
        name = names.pop()

        async def late(plan):
            await anyio.sleep(0.02)
            return await plan.invoke(WORK, name)

        await plan.gather(lambda plan: plan.plan(lambda plan: plan.invoke(WORK, "a")), late)

    async def fails_last(ctx):
        await job.until(lambda state: "B" in [step.output for step in state.steps])
        await anyio.wait_all_tasks_blocked()
        raise OSError

    job.script("a", fails_last)
    with pytest.raises(OSError):
        await job.call("plan", both)
    await refused("RUN_CHANGED", job.call("plan", both))
    assert job.ran == {"a": 1, "b": 1}


async def test_a_question_holds_up_only_its_branch_and_the_pause_lists_them_all(job):
    async def works(plan):
        return [await plan.invoke(WORK, name) for name in "xyz"]

    async def all_three(plan):
        return await plan.gather(does("a"), lambda plan: plan.ask("How many?", type=int), works)

    job.script("a", *[asks("May I?")] * 2)
    pause = await paused(job, all_three)
    assert (job.ran["z"], {question.content for question in pause.questions}) == (1, {"May I?", "How many?"})
    for question in pause.questions:
        await job.checkpoint.answer(question.id, 3)
    assert await job.call("plan", all_three) == ([3], 3, ["X", "Y", "Z"])


@pytest.mark.parametrize("as_branches", [False, True])
async def test_an_answer_that_comes_while_a_sibling_runs_is_used_in_the_same_call(job, as_branches):
    async def answers(ctx):
        await job.until(lambda state: state.questions)
        await job.checkpoint.answer((await job.checkpoint.inspect()).questions[0].id, True)

    async def plan(plan):
        if as_branches:
            return (await plan.gather(does("ask"), does("sibling")))[0]
        return (await plan.run(steps("ask", "sibling"), None))["ask"]

    job.script("ask", *[asks("May I?")] * 2)
    job.script("sibling", answers)
    assert (await job.call("plan", plan), await job.status()) == ([True], "finished")


async def test_a_losers_question_is_withdrawn(job):
    async def once_asked(ctx):
        await job.until(lambda state: state.questions)
        asked.extend((await job.checkpoint.inspect()).questions)

    async def plan(plan):
        await plan.race(does("ask"), does("winner"))
        await plan.receive("end")

    asked, record = [], RunRecord()
    job.script("ask", asks("May I?"))
    job.script("winner", once_asked)
    with pytest.raises(RunPausedError) as raised:
        await job.call("plan", plan, record=record)
    assert raised.value.questions == (await job.checkpoint.inspect()).questions == ()
    assert sorted(step.status for g in record.graphs for step in g.steps.values()) == [
        "cancelled",
        "succeeded",
    ]
    await refused("QUESTION_NOT_FOUND", job.checkpoint.answer(asked[0].id, True))


async def test_messages_come_in_order_and_a_loser_uses_none_up(job):
    got = anyio.Event()

    async def loser(plan):
        await plan.receive("news")
        got.set()
        await plan.invoke(WORK, "slow")

    async def plan(plan):
        await plan.receive("go")
        await plan.race(loser, does("winner"))
        return [await plan.receive("news", date) for _ in range(2)]

    job.script("slow", hangs)
    job.script("winner", once(got, gives(None)))
    assert (await paused(job, plan)).topics == ("go",)
    await job.checkpoint.send("news", "2030-01-01")
    await job.checkpoint.send("go", None)
    assert (await paused(job, plan)).topics == ("news",)
    await refused("INVALID_MESSAGE", job.checkpoint.send("news", 5))
    await job.checkpoint.send("news", "2030-01-02")
    assert [await job.call("plan", plan) for _ in range(2)] == [[date(2030, 1, 1), date(2030, 1, 2)]] * 2
    await refused("RUN_FINISHED", job.checkpoint.send("news", "2030-01-03"))


async def test_a_message_of_the_wrong_type_does_not_block_those_after_it(job):
    async def plan(plan):
        await plan.receive("go")
        return await plan.receive("n", int)

    await paused(job, plan)
    for topic, value in [("n", "one"), ("n", 2), ("go", None)]:
        await job.checkpoint.send(topic, value)
    with pytest.raises(ContractError, match="passed over"):
        await job.call("plan", plan)
    assert await job.call("plan", plan) == 2


@pytest.fixture
def skip_ahead(monkeypatch):
    real = time.time
    return lambda seconds: monkeypatch.setattr(time, "time", lambda: real() + seconds)


async def test_a_resume_sleeps_only_for_what_is_left(job, store, skip_ahead):
    async def naps(plan):
        await plan.sleep(3600)
        return await plan.invoke(WORK, "a")

    with pytest.raises(RunPausedError) as raised:
        await job.call("plan", naps, checkpoint=Checkpoint(store, "job", sleep_in_process=False))
    assert raised.value.wake_at == pytest.approx(time.time() + 3600, abs=100)
    skip_ahead(3600)
    assert await job.call("plan", naps) == "A"


async def test_an_approval_can_race_a_deadline_that_passes_while_the_run_is_paused(job, skip_ahead):
    async def plan(plan):
        try:
            return await plan.timeout(3600, does("ask"))
        except StepTimeoutError:
            return await plan.invoke(WORK, "escalate")

    job.script("ask", asks("May I?"))
    assert (await paused(job, plan)).wake_at is not None
    skip_ahead(3600)
    assert [await job.call("plan", plan) for _ in range(2)] == ["ESCALATE"] * 2
    assert job.ran == {"ask": 1, "escalate": 1}


async def asks_for_a_day(ctx):
    try:
        return await ctx.ask("When?", type=date, timeout=3600)
    except StepTimeoutError as error:
        return error.code


async def one_question(job):
    async def day(ctx):
        return str(await asks_for_a_day(ctx))

    job.script("a", *[day] * 3)
    return (await paused(job, does("a"))).questions[0].id


async def test_a_wrong_answer_is_refused_and_an_unused_one_can_be_taken_back(job):
    id = await one_question(job)
    await refused("INVALID_ANSWER", job.checkpoint.answer(id, 5))
    await job.checkpoint.answer(id, "2030-01-01")
    await job.checkpoint.withdraw(id)
    await job.checkpoint.answer(id, "2030-01-02")
    assert await job.call("plan", does("a")) == "2030-01-02"
    await refused("ANSWER_USED", job.checkpoint.withdraw(id))


async def test_an_answer_that_only_the_type_itself_can_refuse_opens_its_question_again(job):
    id = await one_question(job)
    await job.checkpoint.answer(id, "soon")
    pause = await paused(job, does("a"))
    assert ([question.id for question in pause.questions], "was not used" in str(pause)) == ([id], True)
    await job.checkpoint.answer(id, "2030-01-01")
    assert await job.call("plan", does("a")) == "2030-01-01"


@pytest.mark.parametrize("in_time", [False, True])
async def test_an_answer_counts_if_it_was_given_in_time_however_late_the_resume(job, skip_ahead, in_time):
    id = await one_question(job)
    if in_time:
        await job.checkpoint.answer(id, "2030-01-01")
    skip_ahead(3600)
    if not in_time:
        await refused("QUESTION_EXPIRED", job.checkpoint.answer(id, "2030-01-01"))
    assert await job.call("plan", does("a")) == ("2030-01-01" if in_time else "WAIT_TIMEOUT")


async def test_a_deleted_run_is_not_started_afresh_without_leave_to_create_it(job, store):
    await job.run(steps("a"))
    assert await job.run(steps("a"), checkpoint=Checkpoint(store, "job", create=False)) == {"a": "A"}
    await store.delete("job")
    await refused("RUN_NOT_FOUND", job.run(steps("a"), checkpoint=Checkpoint(store, "job", create=False)))
    assert (job.ran, await store.list_runs()) == ({"a": 1}, [])


async def test_a_step_that_raised_can_be_made_to_wait_for_a_decision(job, store):
    careful = Checkpoint(store, "job", retry_failed=False)
    job.script("a", raises(OSError()))
    with pytest.raises(OSError):
        await job.run(steps("a"), checkpoint=careful)
    with pytest.raises(UnknownOutcomeError) as raised:
        await job.run(steps("a"), checkpoint=careful)
    await careful.retry(raised.value.steps[0].id)
    assert (await job.run(steps("a"), checkpoint=careful), job.ran) == ({"a": "A"}, {"a": 2})


async def test_a_plan_that_is_not_strict_may_change_and_keeps_its_notes(job):
    paths = ["xb", "ab"]

    async def plan(plan):
        plan.remember("calls", plan.recall("calls", 0) + 1)
        outputs = [await plan.invoke(WORK, name) for name in paths.pop()]
        await plan.ask("Done?")
        return outputs, plan.recall("calls")

    with pytest.raises(RunPausedError) as raised:
        await job.call("plan", plan, strict=False)
    await job.checkpoint.answer(raised.value.questions[0].id, True)
    assert await job.call("plan", plan, strict=False) == (["X", "B"], 2)
    assert job.ran == {"a": 1, "b": 1, "x": 1}


@pytest.mark.parametrize("in_time", [False, True])
@pytest.mark.parametrize("sleep_first", [False, True])
async def test_of_an_answer_and_a_sleep_the_earlier_wins_however_late_the_resume(
    job, store, skip_ahead, in_time, sleep_first
):
    async def plan(plan):
        branches = [does("ask"), lambda plan: plan.sleep(3600)]
        return await plan.race(*(branches[::-1] if sleep_first else branches))

    job.checkpoint = Checkpoint(store, "job", sleep_in_process=False)
    job.script("ask", *[asks("May I?")] * 2)
    (question,) = (await paused(job, plan)).questions
    skip_ahead(0 if in_time else 4000)
    await job.checkpoint.answer(question.id, True)
    skip_ahead(8000)
    assert (await job.call("plan", plan), job.ran["ask"]) == (([True], 2) if in_time else (None, 1))


async def test_a_timeout_refuses_a_late_answer_and_honours_an_early_one(job, store, skip_ahead):
    async def plan(plan):
        return await plan.gather(*[lambda plan: plan.timeout(3600, lambda plan: plan.ask("May I?"))] * 2)

    early, late = (await paused(job, plan)).questions
    await job.checkpoint.answer(early.id, True)
    skip_ahead(4000)
    await refused("QUESTION_EXPIRED", job.checkpoint.answer(late.id, True))
    with pytest.raises(StepTimeoutError) as raised:
        await job.call("plan", plan)
    assert not getattr(raised.value, "__notes__", ())  # the other branch did not fail


async def test_a_branch_may_use_the_plan_around_it(job):
    async def plan(plan):
        return await plan.gather(lambda _: plan.invoke(WORK, "ask"), lambda _: plan.invoke(WORK, "b"))

    job.script("ask", *[asks("May I?")] * 2)
    await job.checkpoint.answer((await paused(job, plan)).questions[0].id, True)
    assert await job.call("plan", plan) == ([True], "B")


async def test_an_inner_plan_that_uses_the_outer_one_still_pauses(job):
    job.script("ask", asks("May I?"))
    await paused(job, lambda outer: outer.plan(lambda _: outer.invoke(WORK, "ask")))


async def test_a_failure_of_the_checkpoint_does_not_wait_for_a_sleep(job):
    job.script("a", gives(object()))
    await refused(
        "NOT_STORABLE", job.call("plan", lambda plan: plan.gather(lambda plan: plan.sleep(3600), does("a")))
    )


async def test_branches_that_share_a_lock_do_not_hang_a_resume(job, monkeypatch):
    monkeypatch.setattr(_task_groups, "PATIENCE", 0.1)
    orders = ["ab", "ba"]

    async def plan(plan):
        lock, order = anyio.Lock(), orders.pop()

        async def one(plan, name):
            await anyio.sleep(order.index(name) / 50)
            async with lock:
                return await plan.invoke(WORK, name)

        return await plan.map(one, "ab")

    job.script("a", raises(OSError()))
    with pytest.raises(OSError):
        await job.call("plan", plan)
    assert await job.call("plan", plan) == ["A", "B"]


# Plans with task groups of their own


async def test_sleeps_of_two_tasks_are_not_swapped(job, store, skip_ahead):
    orders = [[7200, 3600], [3600, 7200]]

    async def remind(plan, seconds, turn):
        await anyio.sleep(turn / 1000)
        await plan.sleep(seconds)
        await plan.invoke(WORK, str(seconds))

    async def plan(plan):
        await in_tasks(
            partial(plan.invoke, WORK, "busy"),
            *(partial(remind, plan, s, n) for n, s in enumerate(orders.pop())),
        )

    async def until_both_sleep(ctx):
        while True:  # a store has no event to wait on
            if sum("until" in text for text in (await store.read("job"))[1].values()) == 2:
                return
            await anyio.sleep(0.005)

    job.checkpoint = Checkpoint(store, "job", sleep_in_process=False)
    job.script("busy", until_both_sleep)
    await paused(job, plan)
    skip_ahead(4000)
    await paused(job, plan)
    assert job.ran == {"busy": 1, "3600": 1}


@pytest.mark.parametrize("order", [["alice", "bob"], ["bob", "alice"]])
async def test_look_alike_graphs_are_told_apart_by_what_their_steps_were_given(job, order):
    orders = [order, ["alice", "bob"]]

    async def pay(plan, name, turn):
        await anyio.sleep(turn / 100)
        return name, (await plan.run(payment(name), 100))["pay"]

    async def payroll(plan):
        calls = [partial(pay, plan, name, turn) for turn, name in enumerate(orders.pop())]
        return dict((await in_tasks(*calls)).values())

    async def fails_last(ctx):
        await job.until(lambda state: "ALICE" in [step.output for step in state.steps])
        await anyio.wait_all_tasks_blocked()
        raise OSError

    job.script("bob", fails_last)
    with pytest.RaisesGroup(OSError):
        await job.call("plan", payroll)
    assert await job.call("plan", payroll) == {"alice": "ALICE", "bob": "BOB"}
    assert job.ran == {"token": 2, "alice": 1, "bob": 2}


@pytest.mark.parametrize("hinted", [False, True])
async def test_look_alike_plans_are_told_apart_by_their_hints_or_refused(job, monkeypatch, hinted):
    monkeypatch.setattr(_task_groups, "PATIENCE", 0.1)
    orders = [["bob", "alice"], ["alice", "bob"]]

    async def pay(plan, name, turn):
        await anyio.sleep(turn / 20)
        return await plan.plan(lambda plan: plan.run(payment(name), 100), hint=name if hinted else None)

    async def payroll(plan):
        await in_tasks(*(partial(pay, plan, name, turn) for turn, name in enumerate(orders.pop())))

    async def fails_last(ctx):
        await job.until(lambda state: "ALICE" in [step.output for step in state.steps])
        await anyio.wait_all_tasks_blocked()
        raise OSError

    job.script("bob", fails_last)
    with pytest.RaisesGroup(OSError):
        await job.call("plan", payroll)
    if hinted:
        await job.call("plan", payroll)
    else:
        assert "plan.gather" in str(await refused("RUN_CHANGED", job.call("plan", payroll)))
    assert (job.ran["alice"], job.ran["bob"]) == (1, 2 if hinted else 1)


async def test_a_lone_graph_whose_bind_has_changed_still_resumes(job, monkeypatch):
    monkeypatch.setattr(_task_groups, "PATIENCE", 0.1)
    names = ["new", "old"]

    async def plan(plan):
        results = await in_tasks(partial(plan.run, payment(names.pop()), 100))
        return results[0]["pay"], await plan.invoke(WORK, "last")

    job.script("last", raises(OSError()))
    with pytest.raises(OSError):
        await job.call("plan", plan)
    assert (await job.call("plan", plan), job.ran["new"]) == (("OLD", "LAST"), 0)


async def test_an_error_that_nobody_caught_is_tried_again_though_another_task_went_on(job):
    async def order(plan):
        unwinding, noted = anyio.Event(), anyio.Event()

        async def ship():
            try:
                return await plan.invoke(WORK, "ship")
            finally:
                unwinding.set()
                await noted.wait()

        async def note():
            await unwinding.wait()
            await plan.invoke(WORK, "note")
            noted.set()

        return (await in_tasks(ship, note))[0]

    job.script("ship", raises(OSError()))
    with pytest.RaisesGroup(OSError):
        await job.call("plan", order)
    assert [await job.call("plan", order) for _ in range(2)] == ["SHIP"] * 2
    assert job.ran == {"ship": 2, "note": 1}


async def test_a_tasks_error_that_the_plan_made_up_for_is_not_tried_again(job):
    async def order(plan):
        try:
            await in_tasks(partial(plan.invoke, WORK, "ship"))
        except* OSError:
            await in_tasks(partial(plan.invoke, WORK, "refund"))
            raise

    job.script("ship", raises(OSError()))
    for _ in range(2):
        with suppress(ExceptionGroup):
            await job.call("plan", order)
    assert job.ran == {"ship": 1, "refund": 1}


class Payee:
    def __init__(self, name):
        self.name = name


@pytest.mark.parametrize("wrap", [Payee, lambda name: {date(2030, 1, 1): name}, lambda name: lambda: name])
async def test_look_alikes_that_differ_in_what_is_not_json_are_matched_or_refused(job, store, wrap):
    orders, paid = [["bob", "alice"], ["alice", "bob"]], []

    async def pay(payee, ctx):
        name = payee() if callable(payee) else getattr(payee, "name", None) or payee[date(2030, 1, 1)]
        if name == "bob" and orders:
            await job.until(lambda state: "succeeded" in [step.status for step in state.steps])
            await anyio.wait_all_tasks_blocked()
            raise OSError
        paid.append(name)

    async def one(plan, name, turn):
        await anyio.sleep(turn / 100)
        await plan.run(Graph().node("pay", "BANK.PAY", [], lambda *_: wrap(name)), 100)

    async def payroll(plan):
        await in_tasks(*(partial(one, plan, name, turn) for turn, name in enumerate(orders.pop())))

    job.worker = define_worker("BANK", nodes={"BANK.PAY": pay})
    with pytest.RaisesGroup(OSError):
        await job.call("plan", payroll)
    if callable(wrap("")):
        await refused("RUN_CHANGED", job.call("plan", payroll))
        assert paid == ["alice"]
    else:
        await job.call("plan", payroll)
        assert paid == ["alice", "bob"]


async def test_in_a_step_a_question_pauses_the_whole_race(job):
    async def races(ctx):
        won = await ctx.plan(
            lambda plan: plan.race(lambda plan: plan.ask("May I?"), lambda plan: plan.sleep(0.01))
        )
        job.ran["effect"] += 1
        return won

    job.script("a", races, races)
    await job.checkpoint.answer((await paused(job, does("a"))).questions[0].id, True)
    assert (await job.call("plan", does("a")), job.ran["effect"]) == (True, 1)


async def test_a_map_that_lost_a_race_replays_every_branch_that_had_ended(job):
    async def plan(plan):
        ended = []

        async def one(plan, name):
            ended.append(await plan.invoke(WORK, name))
            await anyio.sleep(0.01)

        await plan.race(lambda plan: plan.map(one, "abc", concurrency=1), does("winner"))
        return ended

    async def wins_during_c(ctx):
        await job.until(lambda state: job.ran["c"])

    job.script("c", hangs)
    job.script("winner", wins_during_c)
    assert [await job.call("plan", plan) for _ in range(2)] == [["A", "B"]] * 2


async def test_a_branch_that_is_tried_again_does_not_keep_later_ones_from_their_replay(job):
    async def one(plan, name):
        result = await plan.invoke(TRY, name)
        return result if result.status == "failed" else await plan.invoke(WORK, f"after {name}")

    job.script("a", result("failed"), result("success"))
    job.script("b", result("success"))
    for _ in range(2):
        outputs = await job.call("plan", lambda plan: plan.map(one, "ab", concurrency=1))
    assert (outputs, job.ran["b"]) == (["AFTER A", "AFTER B"], 1)
