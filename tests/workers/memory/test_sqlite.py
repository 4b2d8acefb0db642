import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ditto_trio.contracts import MissingExtraError
from ditto_trio.workers.memory import SqliteMemoryStore
from ditto_trio.workers.memory._fields import field_rows
from tests.support.memories import EMBEDDING, check_fixture, delete, embed, failing_with, search, write

pytestmark = pytest.mark.anyio


@pytest.fixture
def version_1(tmp_path):
    return shutil.copy(Path(__file__).parent / "fixtures" / "memories-v1.sqlite", tmp_path)


async def test_version_1_file_opens_whole_without_being_embedded_again(version_1):
    embedded = []

    async def embed_and_note(texts):
        embedded.extend(texts)
        return await embed(texts)

    async with SqliteMemoryStore(version_1, embed=embed_and_note, embedding_model="bag") as store:
        await check_fixture(store)
    assert embedded == ["physician", "new"]


async def test_newer_file_is_refused(version_1):
    with closing(sqlite3.connect(version_1)) as connection:
        connection.execute("PRAGMA user_version = 2")
    with failing_with("UNSUPPORTED_FORMAT", "Upgrade ditto-trio"):
        await SqliteMemoryStore(version_1).__aenter__()


async def test_deleted_memory_leaves_no_row_and_no_vector_in_memory(tmp_path):
    async with SqliteMemoryStore(tmp_path / "m.db", **EMBEDDING) as store:
        await write(store, "automobile")
        for _ in range(20):
            items = await write(store, *["doctor"] * 10, metadata={"a": 1})
            assert await search(store, "car", strategy="vector", limit=1) == ["automobile"]
            await delete(store, *items)
        assert len(store._matrix._rows) < 40
    with closing(sqlite3.connect(tmp_path / "m.db")) as connection:
        for table, left in [("fields", 0), ("words", 1), ("vectors", 1)]:
            assert connection.execute(f"SELECT count(*) FROM ditto_memory_{table}").fetchone() == (left,)


def test_embedder_without_numpy_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "numpy", None)
    monkeypatch.delitem(sys.modules, "ditto_trio.workers.memory._matrix", raising=False)
    with pytest.raises(MissingExtraError, match=r"ditto-trio\[vector\]"):
        SqliteMemoryStore(":memory:", **EMBEDDING)


numbers = st.integers() | st.floats(-1e15, 1e15)


@given(st.tuples(numbers, numbers) | st.tuples(st.text(max_size=20), st.text(max_size=20)))
def test_encoded_values_compare_as_the_values_do(values):
    a, b = values
    ((_, encoded_a),), ((_, encoded_b),) = (field_rows(None, {"v": value}) for value in values)
    assert (encoded_a < encoded_b, encoded_a == encoded_b) == (a < b, a == b)
