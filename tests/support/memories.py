"""Shorthand for tests of memory stores. Run as a program, it is one of several racing writers."""

import sys
import zlib
from contextlib import contextmanager

import anyio
import pytest

from ditto_trio.contracts import DittoError
from ditto_trio.workers import memory

SYNONYMS = {"car": "automobile", "physician": "doctor"}

# What the committed fixtures of both stores hold.
FIXTURE_DRAFTS = [
    memory.MemoryDraft(content="The automobile needs Crème brûlée", key="first", metadata={"n": 2.5}),
    memory.MemoryDraft(content={"text": "北京的天气", "ok": None}, metadata={"n": -7, "tags": ["a", True]}),
    memory.MemoryDraft(content="A doctor is running", metadata={"long": "x" * 300}),
]


async def embed(texts):
    """A bag of words that knows two synonyms."""
    vectors = [[0.0] * 256 for _ in texts]
    for text, vector in zip(texts, vectors, strict=True):
        for word in text.lower().split():
            vector[zlib.crc32(SYNONYMS.get(word, word).encode()) % 256] += 1
    return vectors


EMBEDDING = {"embed": embed, "embedding_model": "bag"}


def store_at(place, **options):
    if str(place).startswith("postgresql:"):
        from ditto_trio.adapters.postgres import PostgresMemoryStore

        return PostgresMemoryStore(place, **options)
    return memory.SqliteMemoryStore(place, **options)


async def write(store, *contents, **fields):
    drafts = [memory.MemoryDraft(content=content, **fields) for content in contents]
    return await store.write(memory.WriteInput(memories=drafts))


async def update(store, item, **change):
    await store.update(memory.UpdateInput(memories=[memory.MemoryUpdateEntry(id=item.id, **change)]))


async def delete(store, *items):
    await store.delete(memory.DeleteInput(ids=[item.id for item in items]))


async def search(store, query, **fields):
    return [result.memory.content for result in await store.search(memory.SearchInput(query=query, **fields))]


async def contents(store, **fields):
    return [item.content for item in (await store.query(memory.QueryInput(limit=10_000, **fields))).items]


@contextmanager
def failing_with(code, match=None):
    with pytest.raises(DittoError, match=match) as caught:
        yield caught
    assert caught.value.code == code


async def check_fixture(store):
    """Read a version 1 fixture through every table and index, then write to it."""
    items = (await store.query(memory.QueryInput())).items
    assert [
        memory.MemoryDraft(content=i.content, key=i.key, metadata=i.metadata) for i in items
    ] == FIXTURE_DRAFTS
    first, second, third = (draft.content for draft in FIXTURE_DRAFTS)
    assert await store.get(memory.GetInput(keys=["first"])) == items[:1]
    assert await contents(store, order_by=[memory.OrderBy(field="metadata.n")]) == [third, second, first]
    for filter, wanted in [
        ({"key": "first", "metadata.n": 2.5}, first),
        ({"metadata.n": -7, "metadata.tags": {"contains": True}}, second),
        ({"metadata.long": "x" * 300}, third),
    ]:
        assert await contents(store, filter=filter) == [wanted]
    for query, wanted in [("creme", first), ("天气", second), ("runs", third)]:
        assert await search(store, query, strategy="keyword") == [wanted]
    assert await search(store, "physician", strategy="vector", limit=1) == [third]
    await write(store, "new")
    await delete(store, items[0])
    assert await contents(store) == [second, third, "new"]


async def race(place, name, rounds):
    """Claim every key that is still free, and change this writer's own half of each claimed memory."""
    print("ready", flush=True)
    sys.stdin.readline()
    async with store_at(place) as store:
        for round in range(rounds):
            await write(store, f"{name} {round}", metadata={"writer": name})
            try:
                await write(store, "unchanged", key=f"claim {round}")
                print(round)
            except memory.MemoryStoreError as error:
                assert error.code == "CONFLICT"
            (item,) = await store.get(memory.GetInput(keys=[f"claim {round}"]))
            change = {"a": {"content": "changed"}, "b": {"metadata": {"changed": True}}}.get(name)
            if change:
                await update(store, item, **change)


if __name__ == "__main__":
    anyio.run(race, sys.argv[1], sys.argv[2], int(sys.argv[3]), backend=sys.argv[4])
