"""What only PostgreSQL has: notifications, poolers and locked rows."""

import anyio
import psycopg
import pytest

from ditto_trio.jobs import _held
from tests.support.jobs import Desk, Place, chain
from tests.support.lab import Gate
from tests.support.postgres import pgbouncer_dsn, postgres_server

__all__ = ["pgbouncer_dsn"]

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("back_end", ["postgres"])]

LISTENERS = """
    SELECT pid FROM pg_stat_activity
    WHERE application_name = current_setting('application_name') AND query ~ '^LISTEN' AND state = 'idle'"""


async def listen(plan):
    return await plan.receive("news")


async def test_notifications_alone_start_and_wake_runs_even_after_their_connection_broke(desk, monkeypatch):
    async def until_listening(other_than=None):
        while True:
            for (pid,) in postgres_server().execute(LISTENERS, dsn=desk.place.store):
                if pid != other_than:
                    return pid
            await anyio.sleep(0.02)

    monkeypatch.setitem(_held.POLL_INTERVALS, "postgres", 3600)
    async with desk.worker({"listen": listen}):
        postgres_server().execute("SELECT pg_terminate_backend(%s)", [first := await until_listening()])
        await until_listening(other_than=first)
        await desk.until(id := await desk.jobs.start("listen"), "paused")
        await desk.jobs.send(id, "news", 1)
        assert await desk.jobs.result(id) == 1


@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_jobs_work_behind_pgbouncer(back_end, pgbouncer_dsn, tmp_path):
    place = Place(back_end, tmp_path, pgbouncer_dsn)
    async with place.open() as (store, jobs), (desk := Desk(place, store, jobs)).worker({"listen": listen}):
        ids = [await jobs.start("listen") for _ in range(12)]
        await desk.until(ids[-1], "paused")
        for id in ids:
            await jobs.send(id, "news", id)
        assert [await jobs.result(id) for id in ids] == ids


async def test_a_locked_run_holds_up_no_other_that_shares_its_transactions(desk):
    desk.script("a", locked := Gate("A"))
    async with desk.worker({"chain": chain}, lease=600):
        await desk.jobs.start("chain", "a", "b", run_id="locked")
        await locked.started.wait()
        with psycopg.connect(desk.place.store) as frozen:
            frozen.execute("SELECT FROM ditto_runs WHERE id = 'locked' FOR UPDATE")
            locked.opened.set()
            assert await desk.jobs.result(await desk.jobs.start("chain", "c", "d")) == ["C", "D"]
            assert "b" not in desk.ran
        assert await desk.jobs.result("locked") == ["A", "B"]
