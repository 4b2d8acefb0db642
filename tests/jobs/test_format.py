"""Stores gain the tables of jobs, and jobs that were stored go on in every later release.

Never make the fixtures again. Each holds a finished, a paused, a sleeping and a queued run, and a schedule.
"""

import shutil
from pathlib import Path

import pytest

from ditto_trio.jobs import Job
from tests.checkpoints.test_format import FIXTURES as RUNS
from tests.checkpoints.test_format import check_fixture
from tests.support.durable import asks
from tests.support.jobs import DO, Desk, chain
from tests.support.postgres import postgres_server

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.parametrize(("back_end", "anyio_backend"), [("sqlite", "trio"), ("postgres", "asyncio")]),
]


async def nap(plan):
    await plan.invoke(DO, "before")
    await plan.sleep(1)
    return await plan.invoke(DO, "after")


JOBS = {"chain": Job(chain, version="1"), "nap": nap}


def load(place, stem):
    if place.back_end == "sqlite":
        shutil.copy(stem.with_suffix(".sqlite"), place.store)
    else:
        postgres_server().execute(stem.with_suffix(".sql").read_text(encoding="utf-8"), dsn=place.store)


async def test_a_store_from_before_jobs_gains_their_tables_and_keeps_its_runs(place):
    load(place, RUNS / "runs-v1")
    async with place.open() as (store, jobs):
        async with Desk(place, store, jobs).worker(JOBS):
            assert await jobs.result(await jobs.start("chain", "a")) == ["A"]
        assert await jobs.delete_ended(0) == 1
        await check_fixture(store)


async def test_version_1_jobs_go_on(place):
    load(place, Path(__file__).parent / "fixtures/jobs-v1")
    async with place.open() as (store, jobs):
        desk = Desk(place, store, jobs)
        desk.script("ask", asks("May I?"))
        assert [(each.id, each.cron) for each in await jobs.list_schedules()] == [("yearly", "0 9 1 1 *")]
        await jobs.answer("paused", (await jobs.inspect("paused")).questions[0].id, True)
        async with desk.worker(JOBS):
            results = [await jobs.result(id) for id in ("finished", "paused", "sleeping", "queued")]
    assert results == [["É"], ["DONE", [True]], "AFTER", ["QUEUED"]]
    assert desk.ran == {"ask": 1, "after": 1, "queued": 1}
