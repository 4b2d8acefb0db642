import asyncio
import sqlite3
import threading
from contextlib import asynccontextmanager, closing

import anyio
import pytest

from ditto_trio._support import sqlite
from ditto_trio._support.sqlite import Database, Format
from ditto_trio.contracts import ConfigError, DittoError
from tests.support.memories import failing_with

pytestmark = pytest.mark.anyio

NOTES = Format("notebook", 7, [["CREATE TABLE notes (text)"]])
ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT count(*) FROM n"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "notes.db"


@asynccontextmanager
async def opened(path, format=NOTES):
    database = Database(path, format, DittoError)
    await database.open()
    try:
        yield database
    finally:
        await database.close()


def add(connection):
    connection.execute("INSERT INTO notes (text) VALUES ('note')")


def count(connection):
    return connection.execute("SELECT count(*) FROM notes").fetchone()[0]


async def test_write_that_fails_halfway_is_rolled_back_and_locks_no_one_out(path):
    async with opened(path) as database, opened(path) as other:
        with pytest.raises(ZeroDivisionError):
            await database.write(lambda connection: (add(connection), 1 / 0))
        await other.write(add)
        assert await database.read(count) == 1


@pytest.mark.parametrize("statement", [ENDLESS, "SELECT 1"])
async def test_cancel_halfway_stops_the_statement_and_rolls_back(path, statement):
    def body(connection):
        add(connection)
        anyio.from_thread.run_sync(scope.cancel)
        # The first interrupts land here, between two statements.
        while statement != ENDLESS and not interrupted.wait(0.01):
            pass
        connection.execute(statement)

    interrupted = threading.Event()
    async with opened(path) as database, opened(path) as other:
        with pytest.MonkeyPatch.context() as patch, anyio.CancelScope() as scope:
            interrupt = sqlite.Gate.interrupt
            patch.setattr(sqlite.Gate, "interrupt", lambda *args: (interrupt(*args), interrupted.set()))
            await database.write(body)
        assert scope.cancelled_caught
        await other.write(add)
        assert await database.read(count) == 1


async def test_write_that_commits_despite_a_cancel_is_reported_and_the_cancel_fires_next(path):
    def cancel_during_commit(statement):
        if statement == "COMMIT":
            anyio.from_thread.run_sync(scope.cancel)
            threading.Event().wait(0.05)

    def body(connection):
        add(connection)
        connection.set_trace_callback(cancel_during_commit)
        return "done"

    async with opened(path) as database:
        with anyio.CancelScope() as scope:
            result = await database.write(body)
            await anyio.sleep_forever()
        assert result == "done"
        assert await database.read(count) == 1


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_native_cancel_twice_still_waits_for_the_thread(path):
    started, ended = anyio.Event(), []

    def body(connection):
        add(connection)
        anyio.from_thread.run_sync(started.set)
        try:
            connection.execute(ENDLESS)
        finally:
            threading.Event().wait(0.05)
            ended.append(True)

    async with opened(path) as database:
        task = asyncio.create_task(database.write(body))
        await started.wait()
        task.cancel()
        await anyio.sleep(0.01)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert ended
        assert await database.read(count) == 0


async def test_wait_for_a_lock_can_be_cancelled_lets_reads_pass_and_ends_with_the_lock(path, monkeypatch):
    async with opened(path) as database:
        with closing(sqlite3.connect(path, isolation_level=None)) as holder:
            holder.execute("BEGIN IMMEDIATE")
            with anyio.move_on_after(0.05) as scope:
                await database.write(add)
            assert scope.cancelled_caught

            with monkeypatch.context() as patch, failing_with("STORE_UNAVAILABLE", "kept it locked"):
                patch.setattr(sqlite, "LOCK_TIMEOUT", 0.02)
                await database.write(add)

            async with anyio.create_task_group() as group:
                group.start_soon(database.write, add)
                await anyio.sleep(0.03)
                assert await database.read(count) == 0
                holder.rollback()
        assert await database.read(count) == 1


async def test_many_connections_open_a_new_file_at_once(path):
    async def open_and_add():
        async with opened(path) as database:
            await database.write(add)

    async with anyio.create_task_group() as group:
        for _ in range(12):
            group.start_soon(open_and_add)
    async with opened(path) as database:
        assert await database.read(count) == 12
        assert await database.read(lambda c: c.execute("PRAGMA journal_mode").fetchone()) == ("wal",)


async def test_older_file_is_upgraded_and_then_refused_by_the_older_release(path):
    async with opened(path) as database:
        await database.write(add)
    newer = NOTES._replace(migrations=[*NOTES.migrations, ["ALTER TABLE notes ADD tag DEFAULT 'none'"]])
    async with opened(path, newer) as database:
        assert await database.read(lambda c: c.execute("SELECT * FROM notes").fetchall()) == [
            ("note", "none")
        ]
    with failing_with("UNSUPPORTED_FORMAT", "format 2.*up to format 1"):
        await Database(path, NOTES, DittoError).open()


@pytest.mark.parametrize("sql", ["CREATE TABLE theirs (x)", "PRAGMA application_id = 8", None])
async def test_file_of_another_program_is_refused_and_left_as_it_was(path, sql):
    if sql is None:
        path.write_text("Dear diary, " * 100)
    else:
        with closing(sqlite3.connect(path)) as connection:
            connection.execute(sql)
    before = path.read_bytes()
    with failing_with("UNSUPPORTED_FORMAT", "notes.db.*another path"):
        await Database(path, NOTES, DittoError).open()
    assert path.read_bytes() == before


async def test_missing_folder_and_full_disk_are_explained(path):
    with failing_with("STORE_UNAVAILABLE", "missing.*folder exists"):
        await Database(path / "missing", NOTES, DittoError).open()

    def overfill(connection):
        connection.execute("PRAGMA max_page_count = 4")
        connection.execute("INSERT INTO notes VALUES (zeroblob(1000000))")

    async with opened(path) as database:
        with failing_with("STORE_UNAVAILABLE", "disk is full"):
            await database.write(overfill)
        await database.write(add)
        assert await database.read(count) == 1


@pytest.mark.parametrize("unset", ["", None])
def test_path_from_an_unset_variable_is_refused(unset):
    with pytest.raises(ConfigError, match="needs the path of a file"):
        Database(unset, NOTES, DittoError)
