"""The rules that every memory store keeps, as checks that run without pytest."""

import functools
import uuid
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import anyio

from ditto_trio.contracts import JsonObject, JsonValue
from ditto_trio.workers.memory import (
    DeleteInput,
    GetInput,
    MemoryDraft,
    MemoryItem,
    MemoryStore,
    MemoryUpdateEntry,
    OrderBy,
    QueryInput,
    SearchInput,
    UpdateInput,
    WriteInput,
)

from ._conformance import OpenStore, check_rules, code_of, expect

_HOSTILE = ["'; DROP TABLE x; --", '" OR ""="', "a.b[0]", "$.*", "%s ?", "NEAR(a b) AND -c:*", "\\", "(!|&"]


async def check_memory_store(open_store: OpenStore[MemoryStore]) -> None:
    """Check a `MemoryStore` against the port's rules, and raise an `AssertionError` that names a broken one.

    `open_store()` gives an async context manager for a store. Every store that it gives must hold the same
    data, as two replicas would. The checks add memories of their own, touch no others, and leave them there.
    """
    await check_rules(open_store, map(_with_probe, _RULES))


def _with_probe(rule: Callable[["_Probe"], Awaitable[None]]) -> Callable[..., Awaitable[None]]:
    return functools.wraps(rule)(lambda store, replica: rule(_Probe(store, replica)))


class _Probe:
    """Two stores over the same data, with shorthand that keeps to one rule's own memories."""

    def __init__(self, store: MemoryStore, replica: MemoryStore) -> None:
        self.store = store
        self.replica = replica
        self.tag = uuid.uuid4().hex
        self.own = {"metadata.check": self.tag}

    def draft(self, content: JsonValue, metadata: JsonObject | None = None, key: str = "") -> MemoryDraft:
        metadata = {"check": self.tag, **(metadata or {})}
        return MemoryDraft(content=content, metadata=metadata, key=self.tag + key if key else None)

    async def write(self, *drafts: MemoryDraft) -> Sequence[MemoryItem]:
        return await self.store.write(WriteInput(memories=drafts))

    async def update(self, *entries: MemoryUpdateEntry) -> Sequence[MemoryItem]:
        return await self.store.update(UpdateInput(memories=entries))

    async def get(self, id: str) -> MemoryItem | None:
        return next(iter(await self.replica.get(GetInput(ids=[id]))), None)

    async def contents(
        self, filter: JsonObject | None = None, *order: OrderBy, limit: int = 1000
    ) -> list[Any]:
        contents: list[Any] = []
        cursor, filter = None, {**self.own, **(filter or {})}
        while True:
            input = QueryInput(filter=filter, order_by=order or None, limit=limit, cursor=cursor)
            page = await self.replica.query(input)
            expect("a page within its limit", len(page.items) <= limit, True)
            expect("an empty page after a cursor", bool(cursor) and not page.items, False)
            contents += [item.content for item in page.items]
            if (cursor := page.next_cursor) is None:
                return contents

    async def search(self, query: str, filter: JsonObject | None = None, limit: int = 10) -> list[Any]:
        input = SearchInput(query=query, filter={**self.own, **(filter or {})}, limit=limit)
        return [result.memory.content for result in await self.replica.search(input)]  # type: ignore[attr-defined]


async def _what_is_written_is_read_back(probe: _Probe) -> None:
    contents = ["text", "", "é 記憶 🙂 \0", None, False, 0, 2**63 + 1, 0.1, [1, [None]], {"b": {}, "a": "1"}]
    drafts = [probe.draft(content, {"copy": content}, key=str(n)) for n, content in enumerate(contents)]
    items = await probe.write(*drafts, MemoryDraft(content="bare"))
    expect("the number of distinct ids", len({item.id for item in items}), len(drafts) + 1)
    for draft, item in zip([*drafts, MemoryDraft(content="bare")], items, strict=True):
        wanted = MemoryItem(id=item.id, key=draft.key, content=draft.content, metadata=draft.metadata)
        expect("what write gives", item, wanted)
        stored = await probe.get(item.id)
        expect("what get gives", stored, wanted)
        expect("the content's type", stored and type(stored.content), type(draft.content))
    asked = GetInput(ids=[items[0].id, "no such id"], keys=[probe.tag + "1", "no such key"])
    expect(
        "get by id and key", {item.id for item in await probe.store.get(asked)}, {items[0].id, items[1].id}
    )


async def _an_update_changes_only_what_it_names(probe: _Probe) -> None:
    (item,) = await probe.write(probe.draft("old", {"a": 1}, key="k"))
    (changed,) = await probe.update(MemoryUpdateEntry(id=item.id, metadata={"check": probe.tag, "b": 2}))
    wanted = MemoryItem(id=item.id, key=item.key, content="old", metadata={"check": probe.tag, "b": 2})
    expect("new metadata", changed, wanted)
    expect("a filter on the old metadata", await probe.contents({"metadata.a": 1}), [])
    await probe.update(MemoryUpdateEntry(id=item.id, content=None))
    expect("null content", await probe.contents({"metadata.b": 2}), [None])


async def _a_batch_that_fails_changes_nothing(probe: _Probe) -> None:
    (item,) = await probe.write(probe.draft("old", key="taken"))
    entries = [MemoryUpdateEntry(id=id, content="new") for id in (item.id, str(uuid.uuid4()))]
    expect("updating a missing id", await code_of(probe.update(*entries)), "NOT_FOUND")
    expect("the memories after that", await probe.contents(), ["old"])
    # A store may also let the newer memory take the key.
    if await code_of(probe.write(probe.draft("first"), probe.draft("second", key="taken"))):
        expect("the memories after a refused write", await probe.contents(), ["old"])


async def _delete_reports_only_what_it_removed(probe: _Probe) -> None:
    gone, _ = await probe.write(probe.draft("gone", key="k"), probe.draft("kept"))
    for wanted in ([gone.id], []):
        output = await probe.store.delete(DeleteInput(ids=[gone.id, "no such id"]))
        expect("the deleted ids", list(output.deleted), wanted)
    (again,) = await probe.write(probe.draft("again", key="k"))
    expect("the deleted id being given again", again.id == gone.id, False)
    expect("what is left", await probe.contents(), ["kept", "again"])


async def _filters_compare_values_of_one_type(probe: _Probe) -> None:
    values = [1, "1", True, 10, 2.5, -3, "a", "A", ["a", 1], None, 2**60, 2**60 + 1]
    await probe.write(*(probe.draft(n, {"v": value}, key=str(n)) for n, value in enumerate(values)))
    for condition, wanted in [
        (1, [0]),
        ("1", [1]),
        (True, [2]),
        ("a", [6]),
        (None, [9]),
        (2**60 + 1, [11]),
        ({"in": [10.0, "A"]}, [3, 7]),
        ({"in": []}, []),
        ({"gt": 1, "lte": 10}, [3, 4]),
        ({"lt": 1}, [5]),
        ({"gte": "A"}, [6, 7]),
        ({"ne": 1}, list(range(1, 12))),
        ({"contains": "a"}, [8]),
    ]:
        expect(f"the filter {condition!r}", await probe.contents({"metadata.v": condition}), wanted)
    expect("a filter on the key", await probe.contents({"key": probe.tag + "3"}), [3])


async def _pages_follow_the_order_through_ties(probe: _Probe) -> None:
    ranks = [2, 10, 2, None, -1.5, 2, 10, None]
    await probe.write(*(probe.draft(n, {"rank": rank, "odd": n % 2}) for n, rank in enumerate(ranks)))
    rank, odd = "metadata.rank", "metadata.odd"
    for order, wanted in [
        ([], [0, 1, 2, 3, 4, 5, 6, 7]),
        ([OrderBy(field="created", direction="desc")], [7, 6, 5, 4, 3, 2, 1, 0]),
        ([OrderBy(field=rank)], [3, 7, 4, 0, 2, 5, 1, 6]),
        ([OrderBy(field=rank, direction="desc"), OrderBy(field=odd)], [6, 1, 0, 2, 5, 4, 3, 7]),
    ]:
        for limit in (2, 3):
            expect(f"pages of {limit} by {order}", await probe.contents(None, *order, limit=limit), wanted)


async def _pages_neither_skip_nor_repeat_during_writes(probe: _Probe) -> None:
    await probe.write(*(probe.draft(n, {"rank": n}) for n in range(12)))
    seen: list[Any] = []
    cursor, order = None, [OrderBy(field="metadata.rank")]
    for _ in range(12):
        page = await probe.replica.query(QueryInput(filter=probe.own, order_by=order, limit=3, cursor=cursor))
        seen += [item.content for item in page.items]
        if (cursor := page.next_cursor) is None:
            break
        await probe.store.delete(DeleteInput(ids=[item.id for item in page.items[1:]]))
        await probe.write(probe.draft("early", {"rank": -1}))
    expect("the pages", seen, list(range(12)))
    refusal = await code_of(probe.store.query(QueryInput(cursor="not a cursor", limit=3)))
    expect("a made-up cursor", refusal, "INVALID_INPUT")


async def _names_and_values_stay_data(probe: _Probe) -> None:
    await probe.write(probe.draft("plain"), *(probe.draft(text, {text: text}, key=text) for text in _HOSTILE))
    for text in _HOSTILE:
        field = f"metadata.{text}"
        expect(f"a filter on {field!r}", await probe.contents({field: text}), [text])
        ordered = await probe.contents(None, OrderBy(field=field, direction="desc"))
        expect(f"the first in order of {field!r}", ordered[:1], [text])
        expect(f"the id {text!r}", await probe.get(text), None)
        if hasattr(probe.store, "search"):
            await probe.search(text)
    expect("the number of memories left", len(await probe.contents()), len(_HOSTILE) + 1)


async def _search_follows_writes_updates_and_deletes(probe: _Probe) -> None:
    if not hasattr(probe.store, "search"):
        return
    texts = ["otters float", "otters juggle pebbles", "herons wade"]
    _, best, other = await probe.write(*(probe.draft(text, {"n": n}) for n, text in enumerate(texts)))
    expect("the best match", await probe.search("otters juggle pebbles", limit=1), [texts[1]])
    expect("a filtered search", await probe.search("otters juggle", {"metadata.n": 0}, limit=1), [texts[0]])
    await probe.update(MemoryUpdateEntry(id=other.id, content="badgers dig"))
    expect("a search for new content", await probe.search("badgers dig", limit=1), ["badgers dig"])
    await probe.store.delete(DeleteInput(ids=[best.id]))
    expect("the best match after a delete", await probe.search("otters juggle pebbles", limit=1), [texts[0]])


async def _racing_writers_lose_nothing(probe: _Probe) -> None:
    items = await probe.write(*(probe.draft("old") for _ in range(8)))
    doomed = DeleteInput(ids=[item.id for item in await probe.write(probe.draft("a"), probe.draft("b"))])
    deleted: list[str] = []

    async def race(store: MemoryStore, entry: MemoryUpdateEntry) -> None:
        await store.update(UpdateInput(memories=[entry]))
        deleted.extend((await store.delete(doomed)).deleted)
        await store.write(WriteInput(memories=[probe.draft("added")]))

    seen = {"check": probe.tag, "seen": True}
    async with anyio.create_task_group() as group:
        for item in items:
            group.start_soon(race, probe.store, MemoryUpdateEntry(id=item.id, content="new"))
            group.start_soon(race, probe.replica, MemoryUpdateEntry(id=item.id, metadata=seen))
    expect("memories with both updates", await probe.contents({"metadata.seen": True}), ["new"] * 8)
    expect("the added memories", await probe.contents({"metadata.seen": None}), ["added"] * 16)
    expect("the ids that racing deletes reported", sorted(deleted), sorted(doomed.ids))


async def _a_cancelled_write_leaves_all_or_nothing(probe: _Probe) -> None:
    def batch(round: int) -> list[MemoryDraft]:
        return [probe.draft(n, {"round": round}) for n in range(100)]

    started = anyio.current_time()
    await probe.write(*batch(-1))
    duration = anyio.current_time() - started
    for round, fraction in enumerate([0, 0.1, 0.3, 0.5, 0.7, 0.9]):
        with anyio.move_on_after(duration * fraction) as scope:
            await probe.write(*batch(round))
        # The other store goes first: it would wait for a lock that the cancelled write kept.
        for store in (probe.replica, probe.store):
            await store.write(WriteInput(memories=[probe.draft("next")]))
        count = len(await probe.contents({"metadata.round": round}))
        if count != 100:
            expect("the memories of a write of 100", count, 0 if scope.cancelled_caught else 100)


_RULES = (
    _what_is_written_is_read_back,
    _an_update_changes_only_what_it_names,
    _a_batch_that_fails_changes_nothing,
    _delete_reports_only_what_it_removed,
    _filters_compare_values_of_one_type,
    _pages_follow_the_order_through_ties,
    _pages_neither_skip_nor_repeat_during_writes,
    _names_and_values_stay_data,
    _search_follows_writes_updates_and_deletes,
    _racing_writers_lose_nothing,
    _a_cancelled_write_leaves_all_or_nothing,
)
