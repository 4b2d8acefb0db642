import asyncio
import threading
import traceback
from contextlib import asynccontextmanager, suppress

import anyio
import pytest
from anyio.abc import SocketAttribute

from ditto_trio.adapters.postgres import _link
from ditto_trio.adapters.postgres._pool import Format, Pool
from ditto_trio.contracts import ConfigError, DittoError
from tests.support.memories import failing_with
from tests.support.postgres import PASSWORD, postgres_server

pytestmark = pytest.mark.anyio

NOTES = Format("notebook", [["CREATE TABLE notes (n integer)"]])


@pytest.fixture
def dsn():
    return postgres_server().new_dsn()


@asynccontextmanager
async def opened(dsn, format=NOTES, max_connections=3):
    pool = Pool(dsn, format, DittoError, max_connections=max_connections)
    await pool.open()
    try:
        yield pool
    finally:
        await pool.close()


def add(connection):
    connection.execute("INSERT INTO notes VALUES (1)")


def count(connection):
    return connection.execute("SELECT count(*) FROM notes").fetchone()[0]


def add_and_hang(connection):
    add(connection)
    connection.execute("SELECT pg_sleep(600)")


def sessions(dsn):
    """Give what each of the pool's connections waits for, as the server sees it."""
    select = "SELECT wait_event FROM pg_stat_activity WHERE application_name = %s"
    return [
        event for (event,) in postgres_server().execute(select, [_link.parse_dsn(dsn)["application_name"]])
    ]


async def until(condition):
    with anyio.fail_after(60):
        while not condition():  # noqa: ASYNC110
            await anyio.sleep(0.01)


@asynccontextmanager
async def relay(dsn, verdict):
    """Stand between the pool and the server. `verdict(data)` may say to "hold" or to "drop" what is sent."""

    async def pump(source, sink, scope, judge):
        with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            async for data in source:
                if judge(data) == "drop":
                    break
                if judge(data) != "hold":
                    await sink.send(data)
        scope.cancel()

    async def serve(client):
        async with (
            client,
            await anyio.connect_tcp("127.0.0.1", port) as server,
            anyio.create_task_group() as both,
        ):
            both.start_soon(pump, client, server, both.cancel_scope, verdict)
            both.start_soon(pump, server, client, both.cancel_scope, lambda data: None)

    port = postgres_server().port
    async with (
        await anyio.create_tcp_listener(local_host="127.0.0.1") as listener,
        anyio.create_task_group() as group,
    ):
        group.start_soon(listener.serve, serve)
        yield dsn.replace(f":{port}/", f":{listener.extra(SocketAttribute.local_port)}/")
        group.cancel_scope.cancel()


async def test_cancel_stops_the_statement_on_the_server_rolls_back_and_keeps_the_connection(dsn):
    async with opened(dsn, max_connections=1) as pool:
        process = await pool.read(lambda connection: connection.info.backend_pid)
        async with anyio.create_task_group() as group:
            for _ in range(200):
                group.start_soon(pool.write, add_and_hang)
            await until(lambda: sessions(dsn) == ["PgSleep"])
            group.cancel_scope.cancel()
        assert "PgSleep" not in sessions(dsn)
        assert await pool.read(lambda connection: (count(connection), connection.info.backend_pid)) == (
            0,
            process,
        )


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_native_cancel_stops_the_statement_too(dsn):
    async with opened(dsn) as pool:
        task = asyncio.create_task(pool.write(add_and_hang))
        await until(lambda: sessions(dsn) == ["PgSleep"])
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert "PgSleep" not in sessions(dsn)
        assert await pool.read(count) == 0


async def test_transactions_run_at_once_up_to_the_limit_and_closing_ends_every_connection(dsn):
    together = threading.Barrier(3, timeout=60)
    async with opened(dsn) as pool:
        async with anyio.create_task_group() as group:
            for _ in range(9):
                group.start_soon(pool.write, lambda connection: (together.wait(), add(connection)))
        assert (len(sessions(dsn)), await pool.read(count)) == (3, 9)
    await until(lambda: not sessions(dsn))


async def test_deadlock_is_tried_again(dsn):
    together, attempts = threading.Barrier(2, timeout=60), []

    def lock(first, second):
        def body(connection):
            attempts.append(first)
            connection.execute("SELECT pg_advisory_xact_lock(%s)", [first])
            if attempts.count(first) == 1:
                together.wait()
            connection.execute("SELECT pg_advisory_xact_lock(%s)", [second])
            add(connection)

        return body

    async with opened(dsn) as pool:
        async with anyio.create_task_group() as group:
            group.start_soon(pool.write, lock(1, 2))
            group.start_soon(pool.write, lock(2, 1))
        assert await pool.read(count) == 2
        assert len(attempts) >= 3


async def test_connection_that_breaks_says_whether_the_write_may_have_happened(dsn):
    async with relay(dsn, lambda data: "drop" if fatal in data else None) as relayed:
        fatal = b"nothing yet"
        async with opened(relayed) as pool:
            fatal = b"INSERT"
            with failing_with("STORE_UNAVAILABLE", "nothing was changed"):
                await pool.write(add)
            fatal = b"COMMIT\0"
            with failing_with("OUTCOME_UNKNOWN", "may or may not"):
                await pool.write(add)


async def test_cancel_ends_the_wait_for_a_server_that_has_gone_silent(dsn, monkeypatch):
    monkeypatch.setattr(_link, "PATIENCE", 0.1)
    silent = False

    def hold_and_cancel(data):
        if silent:
            scope.cancel()
            return "hold"

    async with relay(dsn, hold_and_cancel) as relayed, opened(relayed) as pool:

        def fall_silent_and_add(connection):
            nonlocal silent
            silent = True
            add(connection)

        # First in a statement, then while connecting.
        for body in (fall_silent_and_add, add):
            started = anyio.current_time()
            with anyio.CancelScope() as scope:
                await pool.write(body)
            assert scope.cancelled_caught
            assert anyio.current_time() - started < 9
        silent = False
        assert await pool.read(count) == 0


async def test_tables_later_on_the_search_path_are_not_taken_for_our_own(dsn):
    own = postgres_server().new_dsn()
    async with opened(dsn) as other:
        await other.write(add)
        async with opened(f"{own},{_link.parse_dsn(dsn)['application_name']}") as pool:
            assert await pool.read(count) == 0


async def test_many_pools_create_the_tables_at_once_and_a_newer_format_is_refused(dsn):
    async def open_and_add(format):
        async with opened(dsn, format) as pool:
            await pool.write(add)

    async with anyio.create_task_group() as group:
        for _ in range(5):
            group.start_soon(open_and_add, NOTES)
    async with opened(
        dsn, Format("notebook", [*NOTES.migrations, ["ALTER TABLE notes ADD tag text"]])
    ) as pool:
        assert await pool.read(count) == 5
    with failing_with("UNSUPPORTED_FORMAT", "format 2.*Upgrade"):
        await open_and_add(NOTES)


@pytest.mark.parametrize(
    ("template", "advice"),
    [
        ("postgresql://ditto:{secret}x@127.0.0.1:{port}/postgres", "refused the user name or the password"),
        ("postgresql://ditto:{secret}@127.0.0.1:{port}/absent", "database does not exist"),
        ("postgresql://ditto:{secret}%zz@127.0.0.1:{port}/postgres", "Percent-encode"),
        ("postgresql://127.0.0.1:{secret}/postgres", "Check the server and the DSN"),
        ("host=127.0.0.1 port={port} password=a {secret}", "not a PostgreSQL connection string"),
    ],
)
async def test_wrong_dsn_is_explained_without_its_password(template, advice):
    with pytest.raises(DittoError, match=advice) as caught:
        async with opened(template.format(secret=PASSWORD, port=postgres_server().port)):
            pass
    error = caught.value
    assert PASSWORD not in "".join(traceback.format_exception(error)) + repr(error.__context__)


def test_pool_needs_a_connection():
    with pytest.raises(ConfigError, match="max_connections"):
        Pool("", NOTES, DittoError, max_connections=0)
