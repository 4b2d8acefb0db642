"""Failures, bad input, listing and driving by hand. The back ends share this code, so one stands for all."""

import datetime
import math
from contextlib import asynccontextmanager, suppress
from zoneinfo import ZoneInfo

import anyio
import pytest

from ditto_trio import Agent, ConfigError, RunStoppedError, Runtime, TransportError
from ditto_trio.checkpoints import CheckpointError, RunPausedError
from ditto_trio.contracts import ToolCall
from ditto_trio.jobs import Job, JobError
from ditto_trio.jobs._claims import Wanted, claim_due
from ditto_trio.jobs._schedules import next_time
from ditto_trio.jobs._table import Table
from ditto_trio.testing import ScriptedProvider
from tests.support.durable import CHAIN, DONE, asks
from tests.support.durable import Job as DurableRun
from tests.support.jobs import DO, READ, chain, raises
from tests.support.lab import Gate

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["trio"])]


async def reads(plan, *names):
    return [await plan.invoke(READ, name) for name in names]


async def failure(desk, *arguments):
    id = await desk.jobs.start(*arguments)
    with pytest.raises(JobError) as raised:
        await desk.jobs.result(id)
    return (await desk.jobs.inspect(id)).info, raised.value


async def test_a_run_fails_once_it_has_had_its_attempts_and_can_be_put_back(desk):
    desk.script("b", *[raises(OSError("no route\0"))] * 3)
    async with desk.worker({"reads": Job(reads, attempts=3, backoff=0.01)}):
        info, error = await failure(desk, "reads", "a", "b")
        assert (info.failures, desk.ran, error.code) == (3, {"a": 1, "b": 3}, "JOB_FAILED")
        assert "OSError: no route" in str(error)
        await desk.jobs.requeue(info.id)
        assert (await desk.jobs.result(info.id), desk.ran) == (["A", "B"], {"a": 1, "b": 4})
    with pytest.raises(CheckpointError, match="Only a failed run"):
        await desk.jobs.requeue(info.id)


async def test_the_next_attempt_waits_for_its_backoff(desk):
    desk.script("a", raises(OSError()))
    async with desk.worker({"reads": Job(reads, backoff=100)}):
        id = await desk.jobs.start("reads", "a")
        while not (info := (await desk.jobs.inspect(id)).info).failures:  # noqa: ASYNC110
            await anyio.sleep(0.01)
    assert (info.status, 99 < info.due_at - info.updated_at < 126) == ("queued", True)


async def test_a_step_that_raised_on_the_last_attempt_still_waits_for_a_decision(desk):
    desk.script("a", raises(OSError()))
    async with desk.worker({"chain": Job(chain, attempts=1)}):
        await desk.until(await desk.jobs.start("chain", "a"), "unknown")
    assert desk.ran == {"a": 1}


async def test_a_spent_limit_and_a_changed_run_are_never_tried_again(desk):
    names = iter("abc")

    async def fickle(plan):
        await plan.invoke(DO, next(names))
        await plan.sleep(0.05)

    async with desk.worker({"long": Job(reads, max_graphs=1), "fickle": fickle}):
        ends = [await failure(desk, "long", "x", "y"), await failure(desk, "fickle")]
    assert [(info.failures, error.code) for info, error in ends] == [(1, "LOOP_LIMIT"), (1, "RUN_CHANGED")]


async def test_an_agents_tool_that_raised_waits_for_a_decision_and_its_spent_limit_is_final(desk):
    async def book(fails: bool) -> str:
        """Book a table."""
        booked.append(fails)
        return str(1 / (not fails))

    def calling(fails):
        model = ScriptedProvider(ToolCall(id="1", name="book", arguments={"fails": fails}), repeat=True)
        return Job(Agent(model, tools=[book], max_steps=2), own_runtime=True)

    booked = []
    async with desk.worker({"raises": calling(True), "endless": calling(False)}):
        await desk.until(await desk.jobs.start("raises", "Go"), "unknown")
        info, error = await failure(desk, "endless", "Go")
    assert (booked.count(True), info.failures, error.code) == (1, 1, "MAX_STEPS")


async def test_an_error_that_the_plan_went_past_needs_no_decision(desk):
    async def resilient(plan):
        with suppress(OSError):
            await plan.invoke(DO, "first choice")
        return await plan.invoke(READ, "second choice")

    desk.script("first choice", raises(OSError()))
    desk.script("second choice", raises(OSError()))
    async with desk.worker({"resilient": Job(resilient, backoff=0)}):
        assert await desk.jobs.result(await desk.jobs.start("resilient")) == "SECOND CHOICE"
    assert desk.ran == {"first choice": 1, "second choice": 2}


async def test_a_hook_decides_for_unknown_steps_but_not_for_ever(desk):
    async def settles(checkpoint, step):
        await checkpoint.settle(step.id, "settled")

    async def retries(checkpoint, step):
        await checkpoint.retry(step.id)

    desk.script("a", raises(OSError()))
    desk.script("b", *[raises(OSError())] * 10)
    jobs = {"settles": Job(chain, on_unknown=settles), "retries": Job(chain, on_unknown=retries, backoff=0)}
    async with desk.worker(jobs):
        assert await desk.jobs.result(await desk.jobs.start("settles", "a")) == ["settled"]
        await desk.until(await desk.jobs.start("retries", "b"), "unknown")
    assert desk.ran == {"a": 1, "b": 3}


async def test_an_input_or_a_result_that_does_not_fit_fails_its_run_and_is_kept(desk):
    async def strict(plan, count: int):
        return await plan.invoke(DO, "a") and object()

    async def lenient(plan, count):
        return count

    async with desk.worker({"job": strict}):
        info, error = await failure(desk, "job", "7")
        assert (error.code, "'count' does not fit" in str(error), desk.ran) == ("INVALID_INPUT", True, {})
        assert "too many" in str((await failure(desk, "job", 1, 2))[1])
        assert (await failure(desk, "job", 1))[1].code == "NOT_STORABLE"
    await desk.jobs.requeue(info.id)
    async with desk.worker({"job": lenient}):
        assert await desk.jobs.result(info.id) == "7"


async def test_bad_arguments_are_refused_and_change_nothing(desk):
    jobs = desk.jobs
    await jobs.start("job", {"a": 1, "b": 2}, run_id="taken")
    await jobs.start("job", {"b": 2, "a": 1}, run_id="taken")
    await desk.store.claim("plain", "owner", 600)
    before = await desk.store.list_runs()
    for call, told in [
        (jobs.start("job", {"a": True, "b": 2}, run_id="taken"), "another input"),
        (jobs.start("other", {"a": 1, "b": 2}, run_id="taken"), "a run of 'job'"),
        (jobs.start("job", run_id="plain"), "not a job"),
        (jobs.start("job", object()), "cannot be stored"),
        (jobs.start("job", context=math.nan), "cannot be stored"),
        (jobs.start("job", 10**5000), "too long"),
        (jobs.start(chain), "name"),
        (jobs.start("job", run_id=""), "non-blank"),
        (jobs.start("job", at=datetime.datetime(2030, 1, 1)), "time zone"),
        (jobs.schedule("job", cron="61 * * * *"), "Bad minute"),
        (jobs.schedule("job", cron="daily"), "not a cron line"),
        (jobs.schedule("job", cron="0 0 30 2 *"), "cron line"),
        (jobs.schedule("job", cron="0 9 * * *", timezone="Mars/Olympus"), "no time zone"),
        (jobs.list_runs(status="done"), "one of queued"),
        (jobs.stop("nothing"), "no job"),
        (jobs.work(Runtime(), {"job": chain}), "open runtime"),
    ]:
        with pytest.raises((ConfigError, CheckpointError), match=told):
            await call
    assert (await desk.store.list_runs(), await jobs.list_schedules()) == (before, [])


async def test_runs_are_listed_by_name_status_and_age_in_pages(desk):
    async def ids(**filters):
        return "".join(run.id for run in await desk.jobs.list_runs(**filters))

    for id, name in zip("abcd", "xyxx", strict=True):
        await desk.jobs.start(name, run_id=id)
    await desk.jobs.stop("c")
    await desk.store.transact(lambda sql: sql("UPDATE ditto_runs SET created_at = 0 WHERE id = 'd'"))
    assert [await ids(name="x", limit=2), await ids(name="x", after="c")] == ["ac", "d"]
    assert [await ids(status="queued"), await ids(older_than=600), await ids(newer_than=600)] == [
        "abd",
        "d",
        "abc",
    ]
    assert [await desk.jobs.delete_ended(age, status="stopped") for age in (600, 0)] == [0, 1]


@pytest.mark.parametrize(
    ("day", "times"), [("03-29", ["03:00+02:00", "02:30+02:00"]), ("10-25", ["02:30+02:00", "02:30+01:00"])]
)
async def test_a_daily_schedule_fires_once_on_the_days_that_clocks_change(day, times):
    zone, fired = ZoneInfo("Europe/Paris"), []
    moment = datetime.datetime.fromisoformat(f"2026-{day}").replace(tzinfo=zone).timestamp()
    for _ in times:
        moment = next_time("30 2 * * *", zone.key, moment)
        fired.append(datetime.datetime.fromtimestamp(moment, zone))
    assert [time.isoformat(timespec="minutes")[11:] for time in fired] == times
    assert fired[1].day == fired[0].day + 1


async def test_times_that_were_missed_fire_as_one_run_even_if_the_schedule_is_made_again(desk):
    await desk.jobs.schedule("chain", "a", cron="0 0 1 1 *")
    await desk.store.transact(lambda sql: sql("UPDATE ditto_schedules SET next_at = 0"))
    await desk.jobs.schedule("chain", "b", cron=" 0 0  1 1 *\r\n")
    async with desk.worker({"chain": chain}):
        while not (runs := await desk.jobs.list_runs()):  # noqa: ASYNC110
            await anyio.sleep(0.01)
        assert await desk.jobs.result("chain@1970-01-01T00:00:00Z") == ["B"]
    assert (await desk.jobs.list_schedules())[0].next_at > runs[0].created_at


async def test_deps_that_swallow_errors_cannot_make_a_run_finish(desk):
    @asynccontextmanager
    async def careless(context):
        with suppress(Exception):
            yield

    desk.script("a", asks("May I?"))
    async with desk.worker({"chain": Job(chain, deps=careless)}):
        assert (await desk.until(await desk.jobs.start("chain", "a"), "paused")).questions


async def test_runs_whose_owners_died_twice_at_one_place_are_taken_one_at_a_time(desk):
    async def crash(*ids, after_a_step=()):
        claims = await claim_due(table, Wanted({"chain": ""}, 10, suspects=True), 600)
        assert sorted(claim.run_id for claim in claims) == [*ids]
        for claim in claims:
            entries = {f"step:{claim.owner}": "{}"} if claim.run_id in after_a_step else {}
            await desk.store.write(claim.run_id, claim.owner, -1, entries)  # so that the claim has lapsed

    table = Table(desk.store, "sql")
    for number, id in enumerate("abc"):
        await desk.jobs.start("chain", run_id=id, at=number)
    await crash("a", "b", "c")
    await crash("a", "b", "c", after_a_step="c")
    await crash("a", "c", after_a_step="c")
    assert [
        claim.run_id for claim in await claim_due(table, Wanted({"chain": ""}, 10, suspects=False), 600)
    ] == ["c"]


async def test_a_run_keeps_its_claim_while_its_deps_are_slow(desk):
    entered = []

    @asynccontextmanager
    async def slow(context):
        entered.append(context)
        await anyio.sleep(1.5)
        yield

    async with desk.worker({"chain": Job(chain, deps=slow)}, lease=1):
        assert await desk.jobs.result(await desk.jobs.start("chain", "a")) == ["A"]
    assert len(entered) == 1


async def test_a_stop_cancels_steps_after_its_grace_and_owns_up_to_a_remote_one_in_doubt(desk):
    async def loses_touch(ctx):
        try:
            await gate(ctx)
        finally:
            raise TransportError("No word came.", status="outcome_unknown")

    desk.script("a", here := Gate("A"))
    desk.script("b", loses_touch)
    gate = Gate("B")
    async with desk.worker({"chain": chain}):
        ids = [await desk.jobs.start("chain", name) for name in "ab"]
        await here.started.wait()
        await gate.started.wait()
        await desk.jobs.stop(ids[0], 0)
        with pytest.raises(JobError, match="may still be running"):
            await desk.jobs.stop(ids[1], 0)
    assert len(await desk.jobs.list_runs(status="stopped")) == 2


async def test_stops_still_reach_a_driven_run_when_the_block_that_watched_for_it_has_ended(desk):
    async def second():
        with pytest.raises(RunStoppedError):
            async with desk.jobs.drive("turn", "second") as run:
                await durable.run(CHAIN, checkpoint=run.checkpoint, signal=run.signal)

    durable = DurableRun(desk.store)
    durable.script("a", gate := Gate("never"))
    async with anyio.create_task_group() as group:
        async with desk.jobs.drive("turn", "first"):
            group.start_soon(second)
            await gate.started.wait()
        await desk.jobs.stop("second", 0)


async def test_a_run_that_its_caller_drives_can_be_answered_and_stopped_but_no_worker_takes_it(desk):
    async def turn(id):
        async with desk.jobs.drive("chain", id, before_write=saves) as run:
            with pytest.raises(CheckpointError, match="being driven"):
                await desk.jobs.drive("chain", id).__aenter__()
            return await durable.run(CHAIN, checkpoint=run.checkpoint, signal=run.signal)

    async def saves():
        saved.append(sum(durable.ran.values()))

    async def stop_from_afar(ctx):
        group.start_soon(desk.jobs.stop, "stopped", 0)
        await anyio.sleep_forever()

    durable, saved = DurableRun(desk.store), []
    durable.script("a", asks("May I?"), asks("May I?"), stop_from_afar)
    async with desk.worker({"chain": chain}), anyio.create_task_group() as group:
        with pytest.raises(RunPausedError) as pause:
            await turn("answered")
        await desk.jobs.answer("answered", pause.value.questions[0].id, True)
        assert await turn("answered") == DONE | {"a": [True]}
        for _ in range(2):
            with pytest.raises(RunStoppedError):
                await turn("stopped")
    assert ([run.status for run in await desk.jobs.list_runs()], saved[0]) == (["finished", "stopped"], 0)
