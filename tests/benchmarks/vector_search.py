"""The time of a search in a SQLite store of 100,000 memories with 384 dimensions, embedding left out."""

import statistics
import tempfile
import time
from pathlib import Path

import anyio
import numpy as np

from ditto_trio.runtime import Runtime
from ditto_trio.workers import memory

COUNT, DIMENSIONS, ROUNDS = 100_000, 384, 30

generator = np.random.default_rng(0)


async def embed(texts):
    return generator.standard_normal((len(texts), DIMENSIONS)).tolist()


def sentence(words):
    return " ".join(f"w{number}" for number in generator.integers(20_000, size=words))


async def add(store, count):
    drafts = [memory.MemoryDraft(content=sentence(20), metadata={"user": n % 100}) for n in range(count)]
    return await store.write(memory.WriteInput(memories=drafts))


async def measure(path):
    async with (
        memory.SqliteMemoryStore(path, embed=embed, embedding_model="random") as store,
        memory.SqliteMemoryStore(path, embed=embed, embedding_model="random") as other,
        Runtime(workers=[memory.create_memory_worker(store=store)]) as runtime,
    ):

        async def search(strategy="vector", filter=None):
            input = memory.SearchInput(query=sentence(5), strategy=strategy, filter=filter)
            started = time.perf_counter()
            results = (await runtime.invoke(memory.SEARCH, input)).unwrap()
            assert len(results) == 10
            return (time.perf_counter() - started) * 1000

        async def search_after_a_write():
            await add(other, 1)
            return await search()

        started = time.perf_counter()
        for _ in range(COUNT // 1000):
            await add(other, 1000)
        print(f"writing {COUNT:,} memories of {DIMENSIONS} dimensions: {time.perf_counter() - started:.1f} s")
        print(f"first search, which loads the vectors: {await search():.0f} ms")
        for name, case in {
            "vector": search,
            "vector, after another connection's write": search_after_a_write,
            "vector, filter passes 1%": lambda: search(filter={"metadata.user": 7}),
            "vector, filter passes 4%": lambda: search(filter={"metadata.user": {"lt": 4}}),
            "vector, filter passes 50%": lambda: search(filter={"metadata.user": {"lt": 50}}),
            "hybrid": lambda: search("hybrid"),
            "keyword": lambda: search("keyword"),
        }.items():
            times = [await case() for _ in range(ROUNDS)]
            print(f"{name}: median {statistics.median(times):.1f} ms, slowest {max(times):.1f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        anyio.run(measure, Path(folder, "memories.db"), backend="trio")
