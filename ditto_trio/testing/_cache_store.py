"""The rules that every INFER cache store keeps."""

from functools import partial

import anyio

from ditto_trio.workers.infer import CacheKey, CacheLookupOutput, CacheSelector, CacheStore

from ._conformance import AWKWARD_TEXTS, AWKWARD_VALUES, OpenStore, cancel_after, check_rules, expect, new_id

_MISS = CacheLookupOutput(hit=False)
_LONG = 600


async def check_cache_store(open_store: OpenStore[CacheStore]) -> None:
    """Check a `CacheStore`, and raise an `AssertionError` that names the first broken rule.

    `open_store()` gives an async context manager for a store. Every store that it gives must hold the same
    data, as two replicas would. The checks use namespaces and tags of their own, and leave entries to expire.
    """
    rules = [
        _what_is_written_is_read_back,
        _what_is_stored_is_a_copy,
        _invalidation_drops_what_matches_and_counts_it,
        _a_write_replaces_the_tags,
        _an_entry_lives_as_long_as_its_last_write_says,
        _keys_and_tags_stay_apart_whatever_their_text,
        _racing_writers_lose_no_entry,
        _a_cancelled_write_is_whole_or_absent,
    ]
    await check_rules(open_store, rules)


def _key(key: str = "key", namespace: str | None = None) -> CacheKey:
    return CacheKey(scope="check", key=key, namespace=namespace or new_id())


def _hit(value: object) -> CacheLookupOutput:
    return CacheLookupOutput(hit=True, value=value)


def _tagged(tag: str) -> CacheSelector:
    return CacheSelector(type="tag", tag=tag)


async def _what_is_written_is_read_back(store: CacheStore, replica: CacheStore) -> None:
    key = _key()
    expect("a key that was never written", await store.lookup(key), _MISS)
    for value in AWKWARD_VALUES:
        await store.write(key, value, ttl=_LONG, tags=())
        expect("what a replica looks up", await replica.lookup(key), _hit(value))


async def _what_is_stored_is_a_copy(store: CacheStore, replica: CacheStore) -> None:
    key, value = _key(), [1]
    await store.write(key, value, ttl=_LONG, tags=())
    value.append(2)
    (await store.lookup(key)).value.append(3)
    expect("the entry after its values were changed outside", await store.lookup(key), _hit([1]))


async def _invalidation_drops_what_matches_and_counts_it(store: CacheStore, replica: CacheStore) -> None:
    space, tag = new_id(), new_id()
    keys = [_key("by key", space), _key("by tag", space), _key("by tag"), _key("by namespace", space), _key()]
    for n, key in enumerate(keys):
        await store.write(key, n, ttl=_LONG, tags=[tag, new_id()] if n < 3 else [])
    for selector, dropped, left in [
        (CacheSelector(type="key", key=keys[0]), 1, keys[1:]),
        (_tagged(tag), 2, keys[3:]),
        (CacheSelector(type="namespace", namespace=space), 1, keys[4:]),
    ]:
        expect(f"the count by {selector.type}", await replica.invalidate(selector), dropped)
        expect(f"the count by {selector.type}, a second time", await replica.invalidate(selector), 0)
        expect(
            f"what is left by {selector.type}", [key for key in keys if (await store.lookup(key)).hit], left
        )


async def _a_write_replaces_the_tags(store: CacheStore, replica: CacheStore) -> None:
    key, old, new = _key(), new_id(), new_id()
    await store.write(key, 1, ttl=_LONG, tags=[old])
    await store.write(key, 2, ttl=_LONG, tags=[new])
    expect("the count by the old tag", await replica.invalidate(_tagged(old)), 0)
    expect("the count by the new tag", await replica.invalidate(_tagged(new)), 1)


async def _an_entry_lives_as_long_as_its_last_write_says(store: CacheStore, replica: CacheStore) -> None:
    tag = new_id()
    lifetimes = {_key(): pair for pair in [(0.05, None), (0.05, _LONG), (None, 0), (None, 0.05)]}
    for key, (first, last) in lifetimes.items():
        await store.write(key, "first", ttl=first, tags=[tag])
        await store.write(key, "last", ttl=last, tags=[tag])
    await anyio.sleep(0.15)
    for key, (first, last) in list(lifetimes.items())[:3]:
        expect(
            f"a ttl of {first} and then {last}",
            await replica.lookup(key),
            _MISS if last == 0 else _hit("last"),
        )
    expect("the count of entries that are still live", await replica.invalidate(_tagged(tag)), 2)
    await store.write(key, "brief", ttl=0.01, tags=())
    await anyio.sleep(0.05)
    expect("an entry past its ttl", await replica.lookup(key), _MISS)


async def _keys_and_tags_stay_apart_whatever_their_text(store: CacheStore, replica: CacheStore) -> None:
    own = new_id()
    keys = [
        *(_key(text, own) for text in AWKWARD_TEXTS),
        CacheKey(scope="check:a", key="b", namespace=own),
        CacheKey(scope="a", key="b", namespace=f"{own}:check"),
    ]
    tags = [own + text for text in (*AWKWARD_TEXTS, "", ":check")]
    for key, tag in zip(keys, tags, strict=True):
        await store.write(key, tag, ttl=_LONG, tags=[tag])
    pattern = CacheSelector(type="namespace", namespace=f"{own}*")
    expect("the count by a namespace that looks like a pattern", await replica.invalidate(pattern), 0)
    for key, tag in zip(keys, tags, strict=True):
        expect(f"{key!r:.200}", await replica.lookup(key), _hit(tag))
        expect(f"the count by the tag {tag!r:.200}", await replica.invalidate(_tagged(tag)), 1)


async def _racing_writers_lose_no_entry(store: CacheStore, replica: CacheStore) -> None:
    contested, shared = _key(), new_id()

    async def write(writer: CacheStore, n: int) -> None:
        await writer.write(_key(), n, ttl=_LONG, tags=[shared])
        await writer.write(contested, n, ttl=_LONG, tags=[f"{shared}-{n}"])

    async with anyio.create_task_group() as group:
        for n, writer in enumerate((store, replica) * 10):
            group.start_soon(write, writer, n)
    expect("the count by a tag that 20 writers used", await store.invalidate(_tagged(shared)), 20)
    winner = (await store.lookup(contested)).value
    for n in sorted(range(20), key=lambda n: n == winner):
        dropped = await store.invalidate(_tagged(f"{shared}-{n}"))
        expect(f"the count by writer {n}'s tag, when {winner} wrote last", dropped, int(n == winner))


async def _a_cancelled_write_is_whole_or_absent(store: CacheStore, replica: CacheStore) -> None:
    value = "x" * 50_000
    for waits in range(12):
        key, tag = _key(), new_id()
        await cancel_after(waits, partial(store.write, key, value, ttl=_LONG, tags=[tag]))
        found = await replica.lookup(key)
        expect("the entry", found, _hit(value) if found.hit else _MISS)
        expect("the count by its tag", await store.invalidate(_tagged(tag)), int(found.hit))
