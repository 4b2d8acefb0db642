import anyio
import pytest
import trio

from ditto_trio.runtime import Runtime
from ditto_trio.workers import infer
from tests.support.infer import call


def cached(store=None):
    return Runtime(workers=[infer.create_infer_worker(cache=store)])


def key(name, namespace=None):
    return infer.CacheKey(scope="sample", key=name, namespace=namespace)


async def write(runtime, key, value="v", **fields):
    return await call(runtime, infer.CACHE_WRITE, infer.CacheWriteInput(key=key, value=value, **fields))


async def lookup(runtime, key):
    return (await call(runtime, infer.CACHE_LOOKUP, {"key": key})).unwrap()


async def hits(runtime, names):
    return "".join([name for name in names if (await lookup(runtime, key(name))).hit])


async def invalidate(runtime, **selector):
    return (await call(runtime, infer.CACHE_INVALIDATE, {"selector": selector})).unwrap().invalidated


@pytest.mark.anyio
async def test_values_are_copied_in_and_out_and_null_is_a_hit():
    async with cached() as runtime:
        value = {"snake_case": [1]}
        assert (await write(runtime, key("a"), value)).unwrap() == infer.CacheWriteOutput(
            written=True, key=key("a")
        )
        value["snake_case"].append(2)
        (await lookup(runtime, key("a"))).value["snake_case"].append(3)
        assert (await lookup(runtime, key("a", ""))).value == {"snake_case": [1]}
        await write(runtime, key("b"), None)
        assert await hits(runtime, "abc") == "ab"
        assert not (await lookup(runtime, key("a", "other"))).hit


@pytest.mark.trio
async def test_entries_expire_and_only_live_ones_are_counted(autojump_clock):
    async with cached() as runtime:
        for name, ttl in [("a", 0), ("b", 5), ("c", 10), ("d", None), ("e", 10)]:
            await write(runtime, key(name), ttl=ttl, tags=["t"])
        assert await hits(runtime, "abcd") == "bcd"
        await trio.sleep(5)
        assert await hits(runtime, "abcd") == "cd"
        await trio.sleep(5)
        assert await invalidate(runtime, type="tag", tag="t") == 1


@pytest.mark.anyio
async def test_invalidation_by_key_tag_and_namespace():
    async with cached() as runtime:
        for entry in (key("a"), key("b"), key("c"), key("a", "n"), key("b", "n")):
            await write(runtime, entry, tags=[entry.key])
        await write(runtime, key("b"), tags=["new"])
        assert await invalidate(runtime, type="tag", tag="a") == 2
        assert await invalidate(runtime, type="tag", tag="b") == 1
        assert await invalidate(runtime, type="key", key=key("c")) == 1
        assert await invalidate(runtime, type="key", key=key("c")) == 0
        assert await invalidate(runtime, type="namespace", namespace="") == 1


@pytest.mark.anyio
@pytest.mark.parametrize("limit", [{"max_entries": 2}, {"max_bytes": 6}])
async def test_entry_used_longest_ago_is_dropped(limit):
    async with cached(infer.InMemoryCacheStore(**limit)) as runtime:
        await write(runtime, key("a"))
        await write(runtime, key("b"))
        await lookup(runtime, key("a"))
        await write(runtime, key("c"))
        assert await hits(runtime, "abc") == "ac"


@pytest.mark.anyio
async def test_value_larger_than_the_cache_is_refused_and_loses_nothing():
    async with cached(infer.InMemoryCacheStore(max_bytes=10)) as runtime:
        await write(runtime, key("a"))
        assert (await write(runtime, key("a"), "x" * 11)).error.code == "CACHE_VALUE_TOO_LARGE"
        assert (await lookup(runtime, key("a"))).value == "v"


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("node", "input"),
    [
        (infer.CACHE_LOOKUP, {"key": key("")}),
        (infer.CACHE_WRITE, {"key": key("a")}),
        (infer.CACHE_WRITE, {"key": key("a"), "value": 1, "ttlMs": -1}),
        (infer.CACHE_WRITE, {"key": key("a"), "value": 1, "ttlMs": 1.5}),
        (infer.CACHE_WRITE, {"key": key("a"), "value": 1, "tags": "abc"}),
        (infer.CACHE_INVALIDATE, {"selector": {"type": "namespace"}}),
        (infer.CACHE_INVALIDATE, {"selector": {"type": "tag", "tag": "t", "namespace": "n"}}),
    ],
)
async def test_bad_input_is_refused(node, input):
    async with cached() as runtime:
        assert (await runtime.invoke(node, input)).error.code == "INVALID_INPUT"


@pytest.mark.anyio
async def test_each_replica_has_its_own_default_store():
    worker = infer.create_infer_worker()
    async with Runtime(workers=[worker]) as first, Runtime(workers=[worker]) as second:
        await write(first, key("a"))
        assert (await hits(first, "a"), await hits(second, "a")) == ("a", "")


@pytest.mark.anyio
async def test_full_cache_drops_an_expired_entry_before_a_live_one():
    store = infer.InMemoryCacheStore(max_entries=2)
    live, expiring, new = [infer.CacheKey(scope="s", key=key, namespace="") for key in "abc"]
    await store.write(live, 1, ttl=None, tags=())
    await store.write(expiring, 2, ttl=0.001, tags=())
    await anyio.sleep(0.01)
    await store.write(new, 3, ttl=None, tags=())
    assert [(await store.lookup(key)).hit for key in (live, expiring, new)] == [True, False, True]
