"""Both stores pass the suite, and the suite catches a planted fault under the right rule's name."""

import asyncio
import threading
from functools import partial

import anyio
import pytest

from ditto_trio import ConfigError
from ditto_trio.adapters.postgres import PostgresCheckpointStore, PostgresMemoryStore
from ditto_trio.checkpoints import Checkpoint, CheckpointError, SqliteCheckpointStore
from ditto_trio.testing import check_checkpoint_store, check_memory_store
from tests.support.durable import QuickStore, steps
from tests.support.lab import asyncio_only
from tests.support.postgres import pgbouncer_dsn

__all__ = ["pgbouncer_dsn"]

pytestmark = pytest.mark.anyio


async def test_sqlite_passes_the_suite(tmp_path):
    await check_checkpoint_store(partial(SqliteCheckpointStore, tmp_path / "runs.db"))


async def test_postgres_passes_the_suite(postgres_dsn):
    await check_checkpoint_store(partial(PostgresCheckpointStore, postgres_dsn))


@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_both_postgres_stores_pass_their_suites_behind_pgbouncer(pgbouncer_dsn):
    await check_checkpoint_store(partial(PostgresCheckpointStore, pgbouncer_dsn))
    await check_memory_store(partial(PostgresMemoryStore, pgbouncer_dsn))


@pytest.mark.parametrize("dialect", ["sqlite", "postgres"])
async def test_other_tables_are_migrated_once_and_newer_ones_are_refused(dialect, tmp_path, request):
    def open_store():
        if dialect == "sqlite":
            return QuickStore(tmp_path / "runs.db")
        return PostgresCheckpointStore(request.getfixturevalue("postgres_dsn"))

    first, second = ["CREATE TABLE notes (id {key} PRIMARY KEY)"], ["INSERT INTO notes VALUES ('a')"]
    async with open_store() as here, open_store() as there:
        await here.create_tables("note table", [first])
        async with anyio.create_task_group() as group:
            for store in (here, there):
                group.start_soon(store.create_tables, "note table", [first, second])
        await here.transact(lambda sql: sql("INSERT INTO notes VALUES (?)", "B"))
        assert await there.query(lambda sql: sql("SELECT id FROM notes ORDER BY id").fetchall()) == [
            ("B",),
            ("a",),
        ]
        with pytest.raises(CheckpointError, match="Upgrade ditto-trio"):
            await there.create_tables("note table", [first])


class LetsAnyoneWrite(QuickStore):
    def _in_dialect(self, statement):
        if statement.startswith("UPDATE ditto_runs SET lapses_at"):
            statement = statement.replace("owner = ?", "? IS NOT NULL")
        return super()._in_dialect(statement)


class NeverLapses(QuickStore):
    async def claim(self, run_id, owner, lease):
        return await super().claim(run_id, owner, 600)


class ListsWithoutCase(QuickStore):
    def _in_dialect(self, statement):
        return super()._in_dialect(statement.replace("ORDER BY id", "ORDER BY lower(id)"))


class WritesOneByOne(QuickStore):
    async def write(self, run_id, owner, lease, entries):
        for part in [{key: value} for key, value in entries.items()] or [{}]:
            await super().write(run_id, owner, lease, part)


@pytest.mark.parametrize("anyio_backend", ["trio"])
@pytest.mark.parametrize(
    ("faulty", "rule"),
    [
        (LetsAnyoneWrite, "keeps others out"),
        (NeverLapses, "a lapsed claim"),
        (ListsWithoutCase, "by code point"),
        (WritesOneByOne, "all or nothing"),
    ],
)
async def test_the_suite_names_the_broken_rule(faulty, rule, tmp_path):
    with pytest.raises(AssertionError, match=rule):
        await check_checkpoint_store(partial(faulty, tmp_path / "runs.db"))


async def test_a_deleted_run_starts_afresh_with_new_keys(job, store):
    await job.run(steps("a"))
    await job.run(steps("b"), checkpoint=Checkpoint(store, "another"))
    assert [(run.id, run.status) for run in await store.list_runs()] == [
        ("another", "finished"),
        ("job", "finished"),
    ]
    assert await store.delete("job")
    assert [run.id for run in await store.list_runs()] == ["another"]
    await job.run(steps("a"))
    assert len(job.keys["a"]) == 2


@pytest.mark.parametrize(
    "wrong",
    [
        {"store": "runs.db"},
        {"run_id": " "},
        {"run_id": "a\0"},
        {"run_id": "x" * 201},
        {"version": 2},
        {"lease": 0},
    ],
)
def test_a_checkpoint_refuses_wrong_arguments(wrong):
    with pytest.raises(ConfigError):
        Checkpoint(**{"store": SqliteCheckpointStore("runs.db"), "run_id": "job"} | wrong)


async def test_a_store_that_is_not_open_runs_nothing(job, tmp_path):
    with pytest.raises(CheckpointError, match="async with"):
        await job.run(steps("a"), checkpoint=Checkpoint(SqliteCheckpointStore(tmp_path / "x.db"), "job"))
    assert not job.ran


@asyncio_only
async def test_a_native_cancellation_waits_for_the_write_that_has_begun(store):
    begun, may_end, ended = threading.Event(), threading.Event(), []

    def body(connection):
        begun.set()
        ended.append(may_end.wait(60))

    task = asyncio.create_task(store._write(body))
    await anyio.to_thread.run_sync(begun.wait)
    task.cancel()
    await anyio.wait_all_tasks_blocked()
    abandoned = task.done()
    may_end.set()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert (abandoned, ended) == (False, [True])
