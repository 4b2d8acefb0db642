"""The conformance suite catches stores with planted faults, and names the rule."""

from dataclasses import replace

import anyio
import pytest

from ditto_trio.contracts import ABSENT
from ditto_trio.testing import check_memory_store
from ditto_trio.workers import memory

pytestmark = pytest.mark.anyio


class NullMeansKeep(memory.SqliteMemoryStore):
    async def update(self, input):
        entries = [replace(e, content=ABSENT) if e.content is None else e for e in input.memories]
        return await super().update(memory.UpdateInput(memories=entries))


class UpdatesOneByOne(memory.SqliteMemoryStore):
    async def update(self, input):
        update = super().update
        return [(await update(memory.UpdateInput(memories=[entry])))[0] for entry in input.memories]


class ReportsEveryId(memory.SqliteMemoryStore):
    async def delete(self, input):
        await super().delete(input)
        return memory.DeleteOutput(deleted=tuple(input.ids))


class PagesByOffset(memory.SqliteMemoryStore):
    async def query(self, input):
        items = (await super().query(replace(input, cursor=None, limit=10_000))).items
        start = int(input.cursor or 0)
        end = start + input.limit
        return memory.QueryOutput(items=items[start:end], next_cursor=str(end) if end < len(items) else None)


class PastesQueryIntoSql(memory.SqliteMemoryStore):
    async def search(self, input):
        await self._read(lambda db: db.execute(f"SELECT '{input.query}'"))
        return await super().search(input)


class ReadsThenWritesBack(memory.SqliteMemoryStore):
    async def update(self, input):
        old = {item.id: item for item in await self.get(memory.GetInput(ids=[e.id for e in input.memories]))}
        await anyio.sleep(0.02)
        entries = [
            replace(entry, metadata=entry.metadata or old[entry.id].metadata)
            if entry.content is not ABSENT and entry.id in old
            else replace(entry, content=old[entry.id].content if entry.id in old else None)
            for entry in input.memories
        ]
        return await super().update(memory.UpdateInput(memories=entries))


class CommitsThenWaits(memory.SqliteMemoryStore):
    async def write(self, input):
        with anyio.CancelScope(shield=True):
            first = await super().write(memory.WriteInput(memories=input.memories[:50]))
        return first + await super().write(memory.WriteInput(memories=input.memories[50:]))


@pytest.mark.parametrize(
    ("faulty", "rule"),
    [
        (NullMeansKeep, "an update changes only what it names"),
        (UpdatesOneByOne, "a batch that fails changes nothing"),
        (ReportsEveryId, "delete reports only what it removed"),
        (PagesByOffset, "pages neither skip nor repeat during writes"),
        (PastesQueryIntoSql, "names and values stay data"),
        (ReadsThenWritesBack, "racing writers lose nothing"),
        (CommitsThenWaits, "a cancelled write leaves all or nothing"),
    ],
)
@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_planted_fault_is_named(faulty, rule, tmp_path):
    with pytest.raises(AssertionError, match=f"breaks the rule '{rule}'"):
        await check_memory_store(lambda: faulty(tmp_path / "memories.db"))
