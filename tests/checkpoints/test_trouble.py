"""Two owners, a store that fails, and outputs that cannot be stored."""

import math
import time
from contextlib import suppress
from dataclasses import dataclass

import anyio
import pytest

from ditto_trio import RunRecord
from ditto_trio.adapters.postgres import PostgresCheckpointStore
from ditto_trio.checkpoints import Checkpoint, CheckpointError, UnknownOutcomeError
from tests.support.durable import CHAIN, DONE, WORK, Job, QuickStore, steps
from tests.support.lab import Gate, gives
from tests.support.postgres import postgres_server

pytestmark = pytest.mark.anyio


async def code_of(call):
    with pytest.raises(CheckpointError) as raised:
        await call
    return raised.value.code


class Between:
    """Stands between a run and its store, and awaits `before(entries)` ahead of each write."""

    def __init__(self, store, before):
        self._store, self._before = store, before

    def __getattr__(self, name):
        return getattr(self._store, name)

    async def write(self, run_id, owner, lease, entries):
        await self._before(entries)
        await self._store.write(run_id, owner, lease, entries)


@pytest.fixture(params=["sqlite", "postgres"])
def open_store(request, tmp_path):
    if request.param == "sqlite":
        return lambda: QuickStore(tmp_path / "shared.db")
    dsn = request.getfixturevalue("postgres_dsn")
    return lambda: PostgresCheckpointStore(dsn)


async def test_a_run_that_is_being_driven_refuses_a_second_call_a_decision_and_deletion(open_store):
    async with open_store() as here, open_store() as there:
        first, second = Job(here), Job(there)

        async def intrudes(ctx):
            retry = second.checkpoint.retry(ctx.idempotency_key)
            return [await code_of(call) for call in (second.run(CHAIN), retry, there.delete("job"))]

        first.script("b", intrudes)
        assert await first.run(CHAIN) == await second.run(CHAIN) == DONE | {"b": ["RUN_IN_USE"] * 3}
    assert not second.ran


@pytest.mark.parametrize("wakes_with", ["an output", "a running step"])
async def test_a_stalled_owner_is_replaced_and_can_write_nothing_when_it_wakes(open_store, wakes_with):
    gate, awake = Gate("stale"), anyio.Event()

    async def stall(entries):
        if gate.started.is_set():
            await awake.wait()

    async def stalled_call():
        checkpoint = Checkpoint(Between(here, stall), "job", lease=0.8)
        assert await code_of(stalled.run(CHAIN, checkpoint=checkpoint)) == "CLAIM_LOST"

    async with open_store() as here, open_store() as there:
        stalled, successor = Job(here), Job(there)
        stalled.script("b", gate)
        async with anyio.create_task_group() as group:
            group.start_soon(stalled_call)
            await gate.started.wait()
            while True:
                with suppress(CheckpointError):
                    await successor.checkpoint.settle(*stalled.keys["b"], "B")
                    break
                await anyio.sleep(0.01)
            assert await successor.run(CHAIN) == DONE
            if wakes_with == "an output":
                gate.opened.set()
                await anyio.wait_all_tasks_blocked()
            awake.set()
        assert (await successor.run(CHAIN), await successor.status()) == (DONE, "finished")
    assert (stalled.ran, successor.ran) == ({"a": 1, "b": 1}, {"c": 1})


async def test_the_claim_is_renewed_during_a_long_step_even_if_a_renewal_fails(job, store):
    renewals, gate = [], Gate("A")

    async def count(entries):
        if not entries:
            renewals.append(None)
            if len(renewals) == 1:
                raise OSError
            gate.opened.set()

    job.script("a", gate)
    assert await job.run(CHAIN, checkpoint=Checkpoint(Between(store, count), "job", lease=2)) == DONE
    assert len(renewals) >= 2


async def test_by_default_a_claim_lapses_within_ten_seconds(job, store):
    async def lease_left(ctx):
        query = "SELECT lapses_at - updated_at FROM ditto_runs"
        return await store._file.read(lambda db: db.execute(query).fetchone()[0])

    job.script("a", lease_left)
    assert (await job.run(steps("a")))["a"] == pytest.approx(10, abs=0.01)


def failing(store, first, last):
    """Give a checkpoint whose writes fail, from the `first` to the `last`."""
    writes = []

    async def fail(entries):
        writes.append(entries)
        if first <= len(writes) <= last:
            raise OSError("the secret path")

    return Checkpoint(Between(store, fail), "job", lease=600)


async def test_a_store_that_fails_once_stops_new_steps_and_loses_nothing(job, store):
    with pytest.raises(CheckpointError, match=r"Step 'a' .* could not be stored") as raised:
        await job.run(CHAIN, checkpoint=failing(store, 2, 2))
    assert (raised.value.code, type(raised.value.__cause__)) == ("STORE_UNAVAILABLE", OSError)
    assert (job.ran, await job.statuses(), await job.status()) == ({"a": 1}, {"a": "succeeded"}, "failed")
    assert await job.run(CHAIN) == DONE
    assert set(job.ran.values()) == {1}


@pytest.mark.parametrize(("first", "ran"), [(1, ""), (2, "a"), (3, "ab"), (4, "abc")])
async def test_a_store_that_stays_down_leaves_the_last_step_unknown(job, store, first, ran):
    assert await code_of(job.run(CHAIN, checkpoint=failing(store, first, math.inf))) == "STORE_UNAVAILABLE"
    assert "".join(job.ran) == ran
    assert await job.statuses() == dict.fromkeys(ran, "succeeded") | dict.fromkeys(ran[-1:], "unknown")


def outage():
    return CheckpointError("The store is away.", code="STORE_UNAVAILABLE")


@pytest.mark.parametrize("first", [1, 2, 3, 4])
async def test_a_short_outage_at_any_write_is_waited_out(job, store, first):
    writes = []

    async def blink(entries):
        writes.append(entries)
        if first <= len(writes) < first + 2:
            raise outage()

    assert await job.run(CHAIN, checkpoint=Checkpoint(Between(store, blink), "job")) == DONE
    assert (set(job.ran.values()), await job.status()) == ({1}, "finished")


async def test_runs_lose_nothing_in_a_restart_of_postgres(postgres_dsn):
    server, gates, results = postgres_server(), [Gate("B") for _ in range(20)], []

    async def run(number):
        job = Job(store)
        job.script("b", gates[number])
        results.append(await job.run(CHAIN, checkpoint=Checkpoint(store, f"run {number}", lease=60)))
        assert set(job.ran.values()) == {1}

    async with PostgresCheckpointStore(postgres_dsn) as store:
        async with anyio.create_task_group() as group:
            for number, gate in enumerate(gates):
                group.start_soon(run, number)
                await gate.started.wait()
            await anyio.to_thread.run_sync(server.stop)
            for gate in gates:
                gate.opened.set()
            await anyio.to_thread.run_sync(server.start)
        assert [run.status for run in await store.list_runs()] == ["finished"] * 20
    assert results == [DONE] * 20


@pytest.mark.parametrize("trouble", ["refuses", "hangs"])
async def test_an_owner_that_cannot_reach_the_store_cancels_its_steps_by_its_own_clock(job, store, trouble):
    started, cancelled = anyio.Event(), anyio.Event()

    async def partition(entries):
        if started.is_set():
            if trouble == "hangs":
                await cancelled.wait()
            raise outage()

    async def slow(ctx):
        started.set()
        try:
            await anyio.sleep_forever()
        finally:
            cancelled.set()

    job.script("b", slow)
    checkpoint = Checkpoint(Between(store, partition), "job", lease=0.8)
    assert await code_of(job.run(CHAIN, checkpoint=checkpoint)) == "CLAIM_LOST"
    assert (await job.statuses(), await job.status()) == ({"a": "succeeded", "b": "unknown"}, "interrupted")


async def test_an_owner_that_was_frozen_starts_no_more_steps_and_keeps_the_output_that_it_has(job, store):
    async def freezes(ctx):
        time.sleep(0.8)  # noqa: ASYNC251
        return "B"

    job.script("b", freezes)
    assert await code_of(job.run(CHAIN, checkpoint=Checkpoint(store, "job", lease=0.8))) == "CLAIM_LOST"
    assert job.ran == {"a": 1, "b": 1}
    assert (await job.run(CHAIN), job.ran) == (DONE, {"a": 1, "b": 1, "c": 1})


async def test_a_plan_cannot_swallow_a_store_failure(job, store):
    async def careless(plan):
        for name in "abc":
            with suppress(Exception):
                await plan.invoke(WORK, name)

    assert await code_of(job.call("plan", careless, checkpoint=failing(store, 1, 1))) == "STORE_UNAVAILABLE"
    assert not job.ran


async def test_a_full_disk_stops_new_steps_and_the_run_resumes_when_there_is_room(job, store):
    async def limit_pages(pages):
        await store._file.read(lambda db: db.execute(f"PRAGMA max_page_count = {pages}").fetchall())

    await limit_pages(20)
    job.script("b", gives("x" * 200_000))
    with pytest.raises(CheckpointError, match=r"Step 'b' .* disk is full"):
        await job.run(CHAIN, checkpoint=Checkpoint(store, "job", lease=1))
    assert job.ran == {"a": 1, "b": 1}
    await limit_pages(1000)
    with pytest.raises(UnknownOutcomeError) as raised:
        await job.run(CHAIN)
    await job.checkpoint.settle(raised.value.steps[0].id, "B")
    assert await job.run(CHAIN) == DONE


@dataclass
class Undeclared:
    x: int


@pytest.mark.parametrize(
    "output",
    [object(), math.nan, Undeclared(1), {1: "a"}, {"a"}, b"\xff", 10**5000],
    ids=lambda o: type(o).__name__,
)
async def test_an_output_that_cannot_be_stored_is_an_error_that_names_the_step(job, output):
    record = RunRecord()
    job.script("b", gives(output))
    with pytest.raises(CheckpointError, match=r"Step 'b' \(JOB.WORK\) of graph 'g' has run") as raised:
        await job.run(CHAIN, record=record)
    assert (raised.value.code, job.ran) == ("NOT_STORABLE", {"a": 1, "b": 1})
    assert record.steps["b"].status == (await job.statuses())["b"] == "unknown"


async def test_awkward_text_and_numbers_come_back_as_they_were(open_store):
    output = {"\0": "é 記憶 🙂 \0 \u2028", "big": 2**70, "float": 1.0, "snake_case": None}
    async with open_store() as store:
        job = Job(store)
        job.script("a", gives(output))
        assert [repr((await job.run(steps("a")))["a"]) for _ in range(2)] == [repr(output)] * 2
