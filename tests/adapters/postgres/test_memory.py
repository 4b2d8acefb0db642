import hashlib
from pathlib import Path

import anyio
import psycopg
import pytest

from ditto_trio.adapters.postgres import PostgresMemoryStore
from tests.support.docs import run_page
from tests.support.memories import EMBEDDING, check_fixture, contents, failing_with, search, write
from tests.support.postgres import PASSWORD, postgres_server, require_pgvector

pytestmark = pytest.mark.anyio

VERSION_1 = (Path(__file__).parent / "fixtures" / "memories-v1.sql").read_text(encoding="utf-8")


@pytest.fixture
def dsn():
    return postgres_server().new_dsn()


async def test_version_1_tables_open_whole(dsn):
    require_pgvector()
    postgres_server().execute(VERSION_1, dsn=dsn)
    async with PostgresMemoryStore(dsn, **EMBEDDING) as store:
        await check_fixture(store)


async def test_restart_gives_a_clear_error_and_then_recovery(dsn):
    server = postgres_server()
    async with PostgresMemoryStore(dsn) as store, PostgresMemoryStore(dsn) as idle:
        await write(store, "before")
        server.stop()
        try:
            with failing_with("STORE_UNAVAILABLE", "Cannot connect to PostgreSQL: nothing listens"):
                await write(store, "during")
        finally:
            server.start()
        await write(store, "after")
        assert await contents(idle) == ["before", "after"]


async def test_write_cancelled_after_its_first_rows_leaves_nothing(dsn):
    waiting = "SELECT 1 FROM pg_locks WHERE NOT granted AND relation = 'ditto_memory_words'::regclass"
    async with PostgresMemoryStore(dsn, max_connections=1) as store:
        with psycopg.connect(dsn) as holder:
            holder.execute("LOCK ditto_memory_words")
            async with anyio.create_task_group() as group:
                group.start_soon(write, store, "lost", "too")
                while not holder.execute(waiting).fetchall():  # noqa: ASYNC110
                    await anyio.sleep(0.01)
                group.cancel_scope.cancel()
            assert not holder.execute(waiting).fetchall()
        await write(store, "next")
        assert await contents(store) == ["next"]


async def test_text_too_large_to_index_is_refused_whole(dsn):
    words = " ".join("x" + hashlib.sha256(str(n).encode()).hexdigest() for n in range(20_000))
    async with PostgresMemoryStore(dsn) as store:
        with failing_with("INVALID_INPUT", "too large"):
            await write(store, "small", words)
        assert await search(store, "small") == []


def test_password_is_not_in_the_repr(dsn):
    store = PostgresMemoryStore(dsn)
    assert PASSWORD not in repr(store) + repr(vars(store))


async def test_manual_page_runs(dsn):
    page = await run_page(
        "docs/stores.md", needs={"postgres"}, replace={"postgresql://app@localhost/app": dsn}
    )
    assert page["found"]
