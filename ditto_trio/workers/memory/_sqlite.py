"""Memories in a SQLite file."""

import os
from collections.abc import Callable
from typing import TypeVar

from ditto_trio._support.extras import needs_extra
from ditto_trio._support.sqlite import Database, Format
from ditto_trio.contracts import Embedder

from ._contracts import MemoryStoreError
from ._embedding import Vector
from ._fields import SqlFilter
from ._sql import Ranking, SqlMemoryStore, SqlSession

T = TypeVar("T")

_VERSION_1 = (
    """CREATE TABLE ditto_memories (
        seq INTEGER PRIMARY KEY AUTOINCREMENT,
        id TEXT NOT NULL UNIQUE,
        key TEXT UNIQUE,
        embedded INTEGER NOT NULL DEFAULT FALSE,
        metadata TEXT NOT NULL,
        content TEXT NOT NULL
    )""",
    "CREATE INDEX ditto_memories_to_embed ON ditto_memories (seq) WHERE NOT embedded",
    """CREATE TABLE ditto_memory_fields (
        seq INTEGER NOT NULL, name BLOB NOT NULL, value BLOB NOT NULL, PRIMARY KEY (seq, name, value)
    ) WITHOUT ROWID""",
    "CREATE INDEX ditto_memory_fields_by_value ON ditto_memory_fields (name, value)",
    # The terms arrive split and folded, so FTS5 only has to stem them.
    "CREATE VIRTUAL TABLE ditto_memory_words USING fts5(words, tokenize = 'porter ascii')",
    # A vector is little-endian float32. A changed one gets a new serial, which is how processes see it.
    """CREATE TABLE ditto_memory_vectors (
        serial INTEGER PRIMARY KEY AUTOINCREMENT, seq INTEGER NOT NULL UNIQUE, vector BLOB NOT NULL
    )""",
    """CREATE TABLE ditto_memory_model (
        one INTEGER PRIMARY KEY CHECK (one = 1), name TEXT NOT NULL, dimensions INTEGER NOT NULL
    )""",
    """CREATE TRIGGER ditto_memory_rewritten AFTER UPDATE OF content ON ditto_memories BEGIN
        DELETE FROM ditto_memory_vectors WHERE seq = old.seq;
    END""",
    """CREATE TRIGGER ditto_memory_deleted AFTER DELETE ON ditto_memories BEGIN
        DELETE FROM ditto_memory_fields WHERE seq = old.seq;
        DELETE FROM ditto_memory_words WHERE rowid = old.seq;
        DELETE FROM ditto_memory_vectors WHERE seq = old.seq;
    END""",
)
_FORMAT = Format("memory store", int.from_bytes(b"DtMe"), [_VERSION_1])


class SqliteMemoryStore(SqlMemoryStore):
    """A memory store in one file, which several processes may share. Open it with `async with`.

    The file is created if it is missing; `":memory:"` gives a store that ends with the block. With `embed`
    and the name of its model, the store also searches by meaning, which needs the extra `vector`.

    - A network file system will not do. A writer waits up to 60 s for another process's lock. Reads go on
      meanwhile, and the wait can be cancelled.
    - A cancel interrupts the running statement and rolls back. A write that had already committed returns its
      result, and the cancel takes effect at the next `await`. Only if you call the store yourself and use
      asyncio's `task.cancel()` can a committed write raise.
    - From its first vector search, each process holds all vectors in memory: 4 bytes a dimension, and a
      quarter more as room to grow.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        embed: Embedder | None = None,
        embedding_model: str | None = None,
    ) -> None:
        super().__init__(embed, embedding_model)
        self._database = Database(path, _FORMAT, MemoryStoreError)
        if embed is not None:
            with needs_extra("vector"):
                from ._matrix import Matrix
            self._matrix = Matrix()

    async def _open(self) -> None:
        await self._database.open()

    async def _prepare_vectors(self) -> None:
        self._matrix.clear()

    async def _close(self) -> None:
        await self._database.close()
        if self._embed is not None:
            self._matrix.clear()

    async def _read(self, body: Callable[[SqlSession], T]) -> T:
        return await self._database.read(body)

    async def _write(self, body: Callable[[SqlSession], T]) -> T:
        return await self._database.write(body)

    def _put_words(self, db: SqlSession, words: list[tuple[int, str]]) -> None:
        db.executemany("INSERT OR REPLACE INTO ditto_memory_words (rowid, words) VALUES (?, ?)", words)

    def _put_vectors(self, db: SqlSession, vectors: dict[int, Vector]) -> None:
        from ._matrix import pack

        rows = ((seq, pack(vector)) for seq, vector in vectors.items())
        db.executemany("INSERT OR REPLACE INTO ditto_memory_vectors (seq, vector) VALUES (?, ?)", rows)

    def _rank_by_words(self, db: SqlSession, terms: list[str], filter: SqlFilter, limit: int) -> Ranking:
        # Terms are letters and digits only, so quotes make them data.
        match = " OR ".join(f'"{term}"' for term in terms)
        statement = f"""
            SELECT w.rowid, -bm25(ditto_memory_words) AS score FROM ditto_memory_words w
            WHERE ditto_memory_words MATCH ? AND {filter.sql("w.rowid", row_by_row=True)}
            ORDER BY score DESC, w.rowid LIMIT ?"""
        return list(db.execute(statement, [match, *filter.parameters, limit]))

    def _rank_by_vector(self, db: SqlSession, vector: Vector, filter: SqlFilter, limit: int) -> Ranking:
        return self._matrix.rank(db, vector, filter, limit)
