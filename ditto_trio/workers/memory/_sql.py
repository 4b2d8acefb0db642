"""The memory store that SQLite and PostgreSQL share. Each adds its transactions and its two indexes."""

import json
import re
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, Self, TypeAlias, TypeVar

from ditto_trio._support.canonical import dump_json
from ditto_trio._support.fusion import reciprocal_rank_fusion
from ditto_trio.contracts import ABSENT, ConfigError, ContractError, Embedder, to_json

from ._contracts import (
    DeleteInput,
    DeleteOutput,
    GetInput,
    MemoryItem,
    MemorySearchResult,
    MemoryStoreError,
    QueryInput,
    QueryOutput,
    SearchInput,
    UpdateInput,
    WriteInput,
)
from ._embedding import BATCH_SIZE, Vector, embed_all, require_same_model
from ._fields import Pages, SqlFilter, field_rows, placeholders
from ._words import index_terms, query_terms, text_of

T = TypeVar("T")

# Memories by their `seq`, with their scores, best first.
Ranking: TypeAlias = list[tuple[int, float]]

MAX_KEY_LENGTH = 512
_HYBRID_CANDIDATES = 100
_NAMES_PER_STATEMENT = 500
_UNSTORABLE = "[\0\ud800-\udfff]"


class SqlSession(Protocol):
    """A connection inside a transaction. Parameters are written `?`."""

    def execute(self, sql: str, parameters: Sequence[Any] = ..., /) -> Iterable[Any]:
        """Run a statement and give its rows."""

    def executemany(self, sql: str, rows: Iterable[Sequence[Any]], /) -> object:
        """Run a statement once for each row of parameters."""


class SqlMemoryStore(ABC):
    """Memories in SQL tables. `seq` numbers them in order of creation and is never used again."""

    _FOR_UPDATE = ""

    def __init__(self, embed: Embedder | None, embedding_model: str | None) -> None:
        if (embed is None) != (not embedding_model) or not (embed is None or callable(embed)):
            raise ConfigError(
                "Give embed= (an async function from texts to vectors) and embedding_model= (its model's "
                "name) together. The name keeps the vectors of two models apart."
            )
        self._embed = embed
        self._model = embedding_model or ""

    async def __aenter__(self) -> Self:
        await self._open()
        try:
            if self._embed is not None:
                await self._prepare_vectors()
                await self._read(self._check_model)
        except BaseException:
            await self._close()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._close()

    async def get(self, input: GetInput, /) -> tuple[MemoryItem, ...]:
        """Give the memories that have one of the ids, then those that have one of the keys."""

        def get(db: SqlSession) -> tuple[MemoryItem, ...]:
            found = _find(db, "id", input.ids or ()) | _find(db, "key", input.keys or ())
            return tuple(found.values())

        return await self._read(get)

    async def query(self, input: QueryInput, /) -> QueryOutput:
        """Give one page of the memories that match a filter, oldest first unless ordered otherwise."""
        pages, limit = Pages(input.filter, input.order_by or ()), input.limit or 100

        def query(db: SqlSession) -> QueryOutput:
            rows = list(db.execute(*pages.statement(input.cursor, limit + 1)))
            cursor = pages.cursor(rows[limit - 1][4:]) if len(rows) > limit else None
            return QueryOutput(items=tuple(_item(*row[:4]) for row in rows[:limit]), next_cursor=cursor)

        return await self._read(query)

    async def search(self, input: SearchInput, /) -> tuple[MemorySearchResult, ...]:
        """Rank memories by `"keyword"`, or, with an embedder, by `"hybrid"` (its default) or `"vector"`."""
        strategy, filter, limit = self._strategy(input), SqlFilter(input.filter), input.limit or 10
        text = text_of(to_json(input.query))
        depth = max(limit, _HYBRID_CANDIDATES) if strategy == "hybrid" else limit
        vectors = []
        if strategy != "keyword" and text.strip():
            vectors = await self._vectors([text])
            await self._embed_the_rest()

        def search(db: SqlSession) -> tuple[MemorySearchResult, ...]:
            rankings = []
            if strategy != "vector" and (terms := query_terms(text)):
                rankings.append(self._rank_by_words(db, terms, filter, depth))
            if vectors and self._check_model(db, len(vectors[0])):
                rankings.append(self._rank_by_vector(db, vectors[0], filter, depth))
            if strategy == "hybrid":
                rankings = [reciprocal_rank_fusion([[seq for seq, _ in ranking] for ranking in rankings])]
            scores = dict(rankings[0][:limit] if rankings else ())
            found = _find(db, "seq", list(scores))
            return tuple(MemorySearchResult(memory=item, score=scores[seq]) for seq, item in found.items())

        return await self._read(search)

    async def write(self, input: WriteInput, /) -> tuple[MemoryItem, ...]:
        """Store all the drafts, or none. A key that is taken is a CONFLICT."""
        drafts = input.memories
        for index, draft in enumerate(drafts):
            if draft.key and (len(draft.key) > MAX_KEY_LENGTH or re.search(_UNSTORABLE, draft.key)):
                raise ContractError(
                    f"memories[{index}].key must be text of up to {MAX_KEY_LENGTH} characters, without NUL."
                )
        vectors = await self._vectors(text_of(to_json(draft.content)) for draft in drafts)

        def write(db: SqlSession) -> tuple[MemoryItem, ...]:
            rows = [(str(uuid.uuid4()), d.key, _dump(d.content), _dump(d.metadata)) for d in drafts]
            db.executemany(
                "INSERT INTO ditto_memories (id, key, content, metadata) VALUES (?, ?, ?, ?) "
                "ON CONFLICT (key) DO NOTHING",
                rows,
            )
            written = _find(db, "id", [row[0] for row in rows])
            if len(written) < len(rows):
                ids = {item.id for item in written.values()}
                key = next(key for id, key, *_ in rows if id not in ids)
                message = f"The key {key!r} is taken, so nothing was written. Update or delete that memory."
                raise MemoryStoreError(message, code="CONFLICT")
            _index_fields(db, written)
            self._index_content(db, written, vectors)
            return tuple(written.values())

        return await self._write(write)

    async def update(self, input: UpdateInput, /) -> tuple[MemoryItem, ...]:
        """Make all the changes, or none. An id that does not exist is NOT_FOUND."""
        entries = input.memories
        rewritten = [entry for entry in entries if entry.content is not ABSENT]
        relabelled = [entry for entry in entries if entry.metadata is not None]
        vectors = await self._vectors(text_of(to_json(entry.content)) for entry in rewritten)

        def update(db: SqlSession) -> tuple[MemoryItem, ...]:
            ids = [entry.id for entry in entries]
            existing = {id for (id,) in self._lock(db, "id", "id", ids)}
            if missing := [id for id in ids if id not in existing]:
                message = f"No memory has the id {missing[0]!r}, so nothing was changed. Write it first."
                raise MemoryStoreError(message, code="NOT_FOUND")
            db.executemany(
                "UPDATE ditto_memories SET content = ?, embedded = FALSE WHERE id = ?",
                [(_dump(entry.content), entry.id) for entry in rewritten],
            )
            db.executemany(
                "UPDATE ditto_memories SET metadata = ? WHERE id = ?",
                [(_dump(entry.metadata), entry.id) for entry in relabelled],
            )
            stale = _find(db, "id", [entry.id for entry in relabelled])
            db.executemany("DELETE FROM ditto_memory_fields WHERE seq = ?", [(seq,) for seq in stale])
            _index_fields(db, stale)
            self._index_content(db, _find(db, "id", [entry.id for entry in rewritten]), vectors)
            return tuple(_find(db, "id", ids).values())

        return await self._write(update)

    async def delete(self, input: DeleteInput, /) -> DeleteOutput:
        """Remove those of the memories that exist, and give their ids."""

        def delete(db: SqlSession) -> DeleteOutput:
            existing = {id for (id,) in self._lock(db, "id", "id", input.ids)}
            deleted = tuple(id for id in dict.fromkeys(input.ids) if id in existing)
            db.executemany("DELETE FROM ditto_memories WHERE id = ?", [(id,) for id in deleted])
            return DeleteOutput(deleted=deleted)

        return await self._write(delete)

    def _strategy(self, input: SearchInput) -> str:
        if input.options:
            raise ContractError("This store's search takes no options. Leave them out.")
        offered = ("keyword",) if self._embed is None else ("hybrid", "keyword", "vector")
        if input.strategy is None:
            return offered[0]
        if input.strategy not in offered:
            raise MemoryStoreError(
                f"This store has no search strategy {input.strategy!r}. Use 'keyword', or 'vector' or "
                "'hybrid' on a store that was given embed= and embedding_model=.",
                code="STRATEGY_UNSUPPORTED",
            )
        return input.strategy

    async def _vectors(self, texts: Iterable[str]) -> list[Vector]:
        return [] if self._embed is None else await embed_all(self._embed, list(texts))

    async def _embed_the_rest(self) -> None:
        """Embed what was written without an embedder, which a vector search would otherwise miss."""
        select = f"SELECT seq, content FROM ditto_memories WHERE NOT embedded ORDER BY seq LIMIT {BATCH_SIZE}"
        while rows := await self._read(lambda db: list(db.execute(select))):
            await self._embed_rows(rows)
            if len(rows) < BATCH_SIZE:
                return

    async def _embed_rows(self, rows: list[tuple[int, str]]) -> None:
        vectors = await self._vectors(text_of(json.loads(content)) for _, content in rows)

        def store(db: SqlSession) -> None:
            # A memory that changed while the embedder ran must not get its old text's vector.
            current = set(self._lock(db, "seq, content", "seq", [seq for seq, _ in rows]))
            self._index_vectors(db, {r[0]: v for r, v in zip(rows, vectors, strict=True) if r in current})

        await self._write(store)

    def _index_content(self, db: SqlSession, items: dict[int, MemoryItem], vectors: list[Vector]) -> None:
        self._put_words(db, [(seq, index_terms(text_of(item.content))) for seq, item in items.items()])
        if vectors:
            self._index_vectors(db, dict(zip(items, vectors, strict=True)))

    def _index_vectors(self, db: SqlSession, vectors: dict[int, Vector]) -> None:
        if not vectors:
            return
        dimensions = len(next(iter(vectors.values())))
        claim = "INSERT INTO ditto_memory_model VALUES (1, ?, ?) ON CONFLICT DO NOTHING"
        db.execute(claim, (self._model, dimensions))
        self._check_model(db, dimensions)
        self._put_vectors(db, vectors)
        db.executemany("UPDATE ditto_memories SET embedded = TRUE WHERE seq = ?", [(s,) for s in vectors])

    def _check_model(self, db: SqlSession, dimensions: int | None = None) -> bool:
        """Raise if the stored vectors are another model's, and say whether there are any."""
        for stored in db.execute("SELECT name, dimensions FROM ditto_memory_model"):
            require_same_model(stored, self._model, dimensions)
            return True
        return False

    def _lock(self, db: SqlSession, columns: str, by: str, names: Sequence[Any]) -> Iterator[Any]:
        """Give `columns` of the named memories, which no other writer can then change."""
        # In one order, so that two batches seldom wait for each other.
        return _select(db, columns, by, sorted(names), f"ORDER BY {by} {self._FOR_UPDATE}")

    @abstractmethod
    async def _open(self) -> None: ...
    @abstractmethod
    async def _prepare_vectors(self) -> None: ...
    @abstractmethod
    async def _close(self) -> None: ...
    @abstractmethod
    async def _read(self, body: Callable[[SqlSession], T]) -> T: ...
    @abstractmethod
    async def _write(self, body: Callable[[SqlSession], T]) -> T: ...
    @abstractmethod
    def _put_words(self, db: SqlSession, words: list[tuple[int, str]]) -> None: ...
    @abstractmethod
    def _put_vectors(self, db: SqlSession, vectors: dict[int, Vector]) -> None: ...
    @abstractmethod
    def _rank_by_words(self, db: SqlSession, terms: list[str], filter: SqlFilter, limit: int) -> Ranking: ...
    @abstractmethod
    def _rank_by_vector(self, db: SqlSession, vector: Vector, filter: SqlFilter, limit: int) -> Ranking: ...


def _select(db: SqlSession, columns: str, by: str, names: Sequence[Any], suffix: str = "") -> Iterator[Any]:
    storable = [name for name in names if not (isinstance(name, str) and re.search(_UNSTORABLE, name))]
    for start in range(0, len(storable), _NAMES_PER_STATEMENT):
        some = storable[start : start + _NAMES_PER_STATEMENT]
        where = f"{by} IN ({placeholders(some)})"
        yield from list(db.execute(f"SELECT {columns} FROM ditto_memories WHERE {where} {suffix}", some))


def _find(db: SqlSession, by: str, names: Sequence[Any]) -> dict[int, MemoryItem]:
    """Give the named memories that exist, by their `seq`, in the order of `names`."""
    rows = {row[0]: row[1:] for row in _select(db, f"{by}, seq, id, key, content, metadata", by, names)}
    return {rows[name][0]: _item(*rows[name][1:]) for name in names if name in rows}


def _index_fields(db: SqlSession, items: dict[int, MemoryItem]) -> None:
    db.executemany(
        "INSERT INTO ditto_memory_fields (seq, name, value) VALUES (?, ?, ?)",
        [(seq, *row) for seq, item in items.items() for row in field_rows(item.key, item.metadata)],
    )


def _item(id: str, key: str | None, content: str, metadata: str) -> MemoryItem:
    return MemoryItem(id=id, key=key, content=json.loads(content), metadata=json.loads(metadata))


def _dump(value: object) -> str:
    return dump_json(to_json(value)).decode()
