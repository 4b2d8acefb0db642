"""Memories in PostgreSQL, found by full-text search and by pgvector."""

import json
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

from ditto_trio.contracts import Embedder
from ditto_trio.workers.memory import MemoryStoreError, SqlFilter, SqlMemoryStore, SqlSession

from ._pool import Connection, Format, Pool

T = TypeVar("T")

Vector: TypeAlias = "array[float]"
Ranking: TypeAlias = list[tuple[int, float]]

_MEMORIES_1 = (
    # The JSON is kept as text, because jsonb would reorder keys and refuse a NUL.
    """CREATE TABLE ditto_memories (
        seq bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        id text COLLATE "C" NOT NULL UNIQUE,
        key text COLLATE "C" UNIQUE,
        embedded boolean NOT NULL DEFAULT FALSE,
        metadata text NOT NULL,
        content text NOT NULL
    )""",
    "CREATE INDEX ditto_memories_to_embed ON ditto_memories (seq) WHERE NOT embedded",
    """CREATE TABLE ditto_memory_fields (
        seq bigint REFERENCES ditto_memories ON DELETE CASCADE, name bytea, value bytea,
        PRIMARY KEY (seq, name, value)
    )""",
    "CREATE INDEX ditto_memory_fields_by_value ON ditto_memory_fields (name, value)",
    # English stems, but no stop words: a memory that holds only "to be" can still be found.
    "CREATE TEXT SEARCH DICTIONARY ditto_memory_stems (TEMPLATE = snowball, LANGUAGE = english)",
    "CREATE TEXT SEARCH CONFIGURATION ditto_memory (COPY = simple)",
    "ALTER TEXT SEARCH CONFIGURATION ditto_memory ALTER MAPPING FOR asciiword WITH ditto_memory_stems",
    """CREATE TABLE ditto_memory_words (
        seq bigint PRIMARY KEY REFERENCES ditto_memories ON DELETE CASCADE, words tsvector NOT NULL
    )""",
    "CREATE INDEX ditto_memory_words_by_word ON ditto_memory_words USING gin (words)",
    """CREATE TABLE ditto_memory_model (
        one integer PRIMARY KEY CHECK (one = 1), name text NOT NULL, dimensions integer NOT NULL
    )""",
)
_VECTORS_1 = (
    "CREATE EXTENSION IF NOT EXISTS vector",
    """CREATE TABLE ditto_memory_vectors (
        seq bigint PRIMARY KEY REFERENCES ditto_memories ON DELETE CASCADE, vector vector NOT NULL
    )""",
)
_MEMORIES = Format("memory store", [_MEMORIES_1])
# A format of its own, so that a store without an embedder needs no pgvector.
_VECTORS = Format("memory store's vector table", [_VECTORS_1])


class PostgresMemoryStore(SqlMemoryStore):
    """A memory store in PostgreSQL. Open it with `async with`, which creates its tables if they are missing.

    `dsn` is a libpq connection string. With `embed` and the name of its model, the store also searches by
    meaning, which needs pgvector on the server.
    """

    _FOR_UPDATE = "FOR UPDATE"

    def __init__(
        self,
        dsn: str,
        *,
        embed: Embedder | None = None,
        embedding_model: str | None = None,
        max_connections: int = 10,
    ) -> None:
        super().__init__(embed, embedding_model)
        self._pool = Pool(dsn, _MEMORIES, MemoryStoreError, max_connections=max_connections)

    async def _open(self) -> None:
        await self._pool.open()

    async def _prepare_vectors(self) -> None:
        available = "SELECT 1 FROM pg_available_extensions WHERE name = 'vector'"
        if not await self._read(lambda db: list(db.execute(available))):
            message = "embed= needs the pgvector extension, which this PostgreSQL server lacks. Install it."
            raise MemoryStoreError(message, code="STORE_UNAVAILABLE")
        await self._pool.migrate(_VECTORS)

    async def _close(self) -> None:
        await self._pool.close()

    async def _read(self, body: Callable[[SqlSession], T]) -> T:
        return await self._pool.read(lambda connection: body(_Session(connection)))

    async def _write(self, body: Callable[[SqlSession], T]) -> T:
        return await self._pool.write(lambda connection: body(_Session(connection)))

    def _put_words(self, db: SqlSession, words: list[tuple[int, str]]) -> None:
        db.executemany(
            "INSERT INTO ditto_memory_words VALUES (?, to_tsvector('ditto_memory', ?)) "
            "ON CONFLICT (seq) DO UPDATE SET words = excluded.words",
            [(seq, _spell_in_ascii(terms)) for seq, terms in words],
        )

    def _put_vectors(self, db: SqlSession, vectors: dict[int, Vector]) -> None:
        db.executemany(
            "INSERT INTO ditto_memory_vectors VALUES (?, ?::vector) "
            "ON CONFLICT (seq) DO UPDATE SET vector = excluded.vector",
            ((seq, json.dumps(vector.tolist())) for seq, vector in vectors.items()),
        )

    def _rank_by_words(self, db: SqlSession, terms: list[str], filter: SqlFilter, limit: int) -> Ranking:
        # Terms are letters and digits only, so none is an operator. The 1 makes long texts count for less.
        statement = f"""
            SELECT w.seq, ts_rank(w.words, query, 1) AS score
            FROM ditto_memory_words w, to_tsquery('ditto_memory', ?) AS query
            WHERE w.words @@ query AND {filter.sql("w.seq")} ORDER BY score DESC, w.seq LIMIT ?"""
        return list(db.execute(statement, [_spell_in_ascii(" | ".join(terms)), *filter.parameters, limit]))

    def _rank_by_vector(self, db: SqlSession, vector: Vector, filter: SqlFilter, limit: int) -> Ranking:
        statement = f"""
            SELECT seq, -(v.vector <#> ?::vector) AS score
            FROM ditto_memory_vectors v JOIN ditto_memories m USING (seq)
            WHERE m.embedded AND {filter.sql("m.seq")} ORDER BY score DESC, seq LIMIT ?"""
        return list(db.execute(statement, [json.dumps(vector.tolist()), *filter.parameters, limit]))


class _Session:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def execute(self, sql: str, parameters: Sequence[Any] = (), /) -> list[Any]:
        # Not prepared: a plan that suits one filter value can be very slow for the next.
        cursor = self._connection.execute(sql.replace("?", "%s"), parameters, prepare=False)
        return cursor.fetchall() if cursor.description else []

    def executemany(self, sql: str, rows: Iterable[Sequence[Any]], /) -> None:
        if rows:
            self._connection.cursor().executemany(sql.replace("?", "%s"), rows)


def _spell_in_ascii(terms: str) -> str:
    """Write other terms in hex, because what PostgreSQL takes for a letter depends on its locale."""
    return " ".join(term if term.isascii() else f"u0{term.encode().hex()}" for term in terms.split())
