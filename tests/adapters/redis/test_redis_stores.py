import json
import sys
from pathlib import Path

import anyio
import pytest

from ditto_trio import testing
from ditto_trio.adapters.redis import RedisArtifactStore, RedisCacheStore, RedisContextStore
from ditto_trio.config import load_config
from ditto_trio.contracts import DittoError, Reference
from ditto_trio.workers.context import Context, ContextItem, ContextScope
from ditto_trio.workers.infer import CacheKey, CacheSelector
from tests.support.contexts import context_of, ids, refused
from tests.support.docs import run_page

pytestmark = pytest.mark.anyio

FIXTURE = json.loads(Path(__file__).with_name("format-1.json").read_text(encoding="utf-8"))
CONTEXT_KEY, ARTIFACT_KEY, ENTRY_KEY = (command[1] for command in FIXTURE[:3])

scope = ContextScope(session_id="tutorial", turn_id="demo-1")
key = CacheKey(namespace="app", scope="sample", key="q")
reference = Reference(uri="ditto://artifact/7d9c1c1e-2b7a-4f43-8a0e-5c6d7e8f9a0b")


@pytest.fixture
async def stores(server):
    url = server.url
    async with RedisContextStore(url) as a, RedisCacheStore(url) as b, RedisArtifactStore(url) as c:
        yield a, b, c


@pytest.mark.parametrize(
    ("check", "store"),
    [
        (testing.check_context_store, RedisContextStore),
        (testing.check_cache_store, RedisCacheStore),
        (testing.check_artifact_store, RedisArtifactStore),
    ],
)
async def test_each_store_keeps_the_rules_of_its_port(server, check, store):
    await check(lambda: store(server.url, timeout=60))


async def test_the_first_format_is_read_whole_and_a_context_is_written_as_typescript_writes_it(
    server, stores
):
    contexts, cache, artifacts = stores
    for command in FIXTURE:
        server.run(*command)
    source = Reference(uri="urn:goal", media_type="text/plain")
    item = ContextItem(id="a", content="héllo", source=source, metadata={"role": "user"})
    stored = await contexts.get(scope)
    assert stored.context == Context(items=(item,))
    written = await contexts.compare_and_set(scope, stored.version, stored.context)
    assert server.run("GET", CONTEXT_KEY) == FIXTURE[0][2].replace(stored.version, written.version)
    assert await artifacts.get(reference) == {"pages": [1, None]}
    assert (await cache.lookup(key)).value == {"answer": 42}
    assert await cache.invalidate(CacheSelector(type="tag", tag="v1")) == 1
    assert server.run("KEYS", "ditto:cache:*") == ""


async def test_a_newer_format_is_refused(server, stores):
    contexts, cache, artifacts = stores
    server.run("MSET", CONTEXT_KEY, '{"format":2}', ARTIFACT_KEY, '{"format":2}')
    server.run("HSET", ENTRY_KEY, "format", "2")
    for read, what in [(contexts.get, scope), (cache.lookup, key), (artifacts.get, reference)]:
        with pytest.raises(DittoError, match=r"has format 2.*Upgrade"):
            await read(what)


@pytest.mark.parametrize("text", ["not json", "[]", '{"version":1}'])
async def test_a_foreign_value_is_reported_and_never_overwritten(server, text):
    server.run("SET", CONTEXT_KEY, text)
    async with RedisContextStore(server.url) as store:
        with refused("INVALID_STATE", CONTEXT_KEY):
            await store.get(scope)
        with refused("STATE_CONFLICT"):
            await store.compare_and_set(scope, None, context_of())
    assert server.run("GET", CONTEXT_KEY) == text


async def test_only_a_write_renews_the_configured_lifetime(server, tmp_path):
    (tmp_path / "ditto.yaml").write_text("workers: {context: {cache: {ttlMs: 900000, keyPrefix: 'mine:'}}}")
    name = CONTEXT_KEY.replace("ditto:context:", "mine:")
    async with RedisContextStore(server.url, config=load_config(tmp_path / "ditto.yaml", {})) as store:
        stored = await store.compare_and_set(scope, None, context_of())
        assert server.run("EXPIRE", name, "300") == "1"
        await store.get(scope)
        assert int(server.run("TTL", name)) <= 300
        await store.compare_and_set(scope, stored.version, context_of())
        assert 600 < int(server.run("TTL", name)) <= 900


async def test_whatever_expires_leaves_no_key_behind(server):
    async with RedisArtifactStore(server.url, ttl=0.02) as artifacts, RedisCacheStore(server.url) as cache:
        await artifacts.put("brief")
        await cache.write(CacheKey(namespace="app", scope="s", key="k"), 1, ttl=0.02, tags=["t"])
        await cache.write(key, 1, ttl=None, tags=["t"])
        await cache.invalidate(CacheSelector(type="key", key=key))
    await anyio.sleep(0.05)
    assert server.run("KEYS", "*") == ""


async def test_an_evicted_entry_does_not_pass_its_tags_to_the_next_one(server, stores):
    _, cache, _ = stores
    await cache.write(key, 1, ttl=None, tags=["old"])
    assert server.run("DEL", ENTRY_KEY) == "1"
    await cache.write(key, 2, ttl=None, tags=[])
    assert await cache.invalidate(CacheSelector(type="tag", tag="old")) == 0


WRITER = """
import sys, anyio
from ditto_trio.adapters.redis import RedisArtifactStore, RedisCacheStore, RedisContextStore
from ditto_trio.runtime import Runtime
from ditto_trio.workers.context import UPDATE, ContextError, create_context_worker
from ditto_trio.workers.infer import CacheKey

async def main(url, name):
    async with (
        RedisContextStore(url, timeout=60) as contexts,
        RedisCacheStore(url, timeout=60) as cache,
        RedisArtifactStore(url, timeout=60) as artifacts,
        Runtime(workers=[create_context_worker(store=contexts)]) as runtime,
    ):
        await runtime.invoke(UPDATE, {"context": {"items": []}})
        await anyio.to_thread.run_sync(input, "ready")
        for id in (f"{name}-{n}" for n in range(20)):
            await cache.write(CacheKey(scope="s", key=id), id, ttl=None, tags=["all"])
            item = {"id": id, "content": id, "source": await artifacts.put(id)}
            while True:
                try:
                    await runtime.invoke(UPDATE, {"scope": {"turnId": "race"}, "add": [item]})
                    break
                except ContextError as error:
                    assert error.code == "STATE_CONFLICT"

anyio.run(main, *sys.argv[1:3], backend=sys.argv[3])
"""


@pytest.mark.parametrize("anyio_backend", ["trio"])  # the writers are on both
async def test_writers_racing_from_several_processes_lose_no_update(server, stores):
    contexts, cache, artifacts = stores
    race = ContextScope(turn_id="race")
    await contexts.compare_and_set(race, None, context_of())
    writers = [
        await anyio.open_process([sys.executable, "-c", WRITER, server.url, name, backend], stderr=None)
        for name, backend in zip("abc", ["trio", "asyncio", "trio"], strict=True)
    ]
    async with writers[0], writers[1], writers[2]:
        for writer in writers:
            await writer.stdout.receive()
        for writer in writers:
            await writer.stdin.send(b"\n")
        assert [await writer.wait() for writer in writers] == [0, 0, 0]
    stored = await contexts.get(race)
    assert sorted(ids(stored)) == sorted(f"{name}-{n}" for name in "abc" for n in range(20))
    assert [await artifacts.get(item.source) for item in stored.context.items] == ids(stored)
    assert await cache.invalidate(CacheSelector(type="tag", tag="all")) == 60


async def test_the_manual_page_runs(server):
    await run_page("docs/stores.md", needs={"redis"}, replace={"redis://localhost:6379/0": server.url})
