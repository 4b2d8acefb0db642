import anyio
import pytest

from ditto_trio.config import load_config
from ditto_trio.runtime import Runtime
from ditto_trio.workers.context import (
    COMPRESS,
    LOAD,
    SELECT,
    UPDATE,
    ContextScope,
    InMemoryContextStore,
    create_context_worker,
)
from ditto_trio.workers.context._state import scope_key
from tests.support.contexts import call, context_of, ids, item, refused

pytestmark = pytest.mark.anyio

scope = ContextScope(session_id="tutorial", turn_id="demo-1")


def test_the_scope_key_is_that_of_the_typescript_runtime():
    assert scope_key(scope) == "scope:cc373fcfa08762eac2b51c5d5eb60083fa15f6fde5c9899c69be0a7f0bd45425"


async def test_replicas_share_a_scope_that_every_node_but_select_writes():
    worker = create_context_worker()
    async with Runtime(workers=[worker, worker]) as runtime:
        with refused("CONTEXT_NOT_FOUND"):
            await runtime.invoke(UPDATE, {"scope": scope})
        await runtime.invoke(LOAD, {"scope": scope, "sources": [item("a"), item("b")]})
        await runtime.invoke(UPDATE, {"scope": scope, "add": [item("c")]})
        assert ids(await runtime.invoke(SELECT, {"scope": scope, "purpose": "infer", "limit": 1})) == ["c"]
        await runtime.invoke(COMPRESS, {"scope": scope, "maxItems": 2})
        assert ids(await runtime.invoke(LOAD, {"scope": scope})) == ["b", "c"]
        await runtime.invoke(LOAD, {"scope": scope, "sources": []})
        assert ids(await runtime.invoke(LOAD, {"scope": scope})) == []


async def test_a_stale_version_or_a_refused_change_leaves_the_scope_alone():
    store = InMemoryContextStore()
    first = await store.compare_and_set(scope, None, context_of("a"))
    input = {"scope": scope, "expectedVersion": first.version}
    await call(UPDATE, {**input, "add": [item("b")]}, store=store)
    for node, more in [(UPDATE, {}), (LOAD, {"sources": []}), (SELECT, {"purpose": "infer"}), (COMPRESS, {})]:
        with refused("STATE_CONFLICT"):
            await call(node, {**input, **more}, store=store)
    with refused("INVALID_INPUT"):
        await call(UPDATE, {"scope": scope, "removeIds": ["a"], "add": [item("")]}, store=store)
    assert ids(await store.get(scope)) == ["a", "b"]


async def test_concurrent_updates_take_turns_and_none_is_lost():
    async with Runtime(workers=[create_context_worker()]) as runtime:
        await runtime.invoke(LOAD, {"scope": scope, "sources": []})
        async with anyio.create_task_group() as group:
            for n in range(30):
                group.start_soon(runtime.invoke, UPDATE, {"scope": scope, "add": [item(str(n))]})
        assert sorted(map(int, ids(await runtime.invoke(LOAD, {"scope": scope})))) == list(range(30))


async def test_a_write_from_elsewhere_between_read_and_write_is_a_conflict():
    store = InMemoryContextStore()

    async def intruding(reference, ctx):
        await store.compare_and_set(scope, None, context_of("theirs"))

    input = {"scope": scope, "sources": [{"uri": "urn:x"}], "resolveReferences": True}
    with refused("STATE_CONFLICT"):
        await call(LOAD, input, store=store, resolver=intruding)
    assert ids(await store.get(scope)) == ["theirs"]


async def test_the_queue_is_bounded_spares_other_scopes_and_forgets_cancelled_calls():
    async def stuck(reference, ctx):
        await anyio.sleep_forever()

    slow = {"scope": scope, "sources": [{"uri": "urn:x"}], "resolveReferences": True}
    other = {"scope": {"turnId": "other"}, "sources": []}
    async with Runtime(workers=[create_context_worker(resolver=stuck, max_pending=2)]) as runtime:
        async with anyio.create_task_group() as group:
            group.start_soon(runtime.invoke, LOAD, slow)
            await anyio.wait_all_tasks_blocked()
            await runtime.invoke(LOAD, other)
            group.start_soon(runtime.invoke, LOAD, slow)
            await anyio.wait_all_tasks_blocked()
            with refused("QUEUE_FULL", "max_pending"):
                await runtime.invoke(LOAD, other)
            group.cancel_scope.cancel()
        with refused("CONTEXT_NOT_FOUND"):
            await runtime.invoke(LOAD, {"scope": scope})


async def test_a_selector_may_use_the_scope_that_it_selects_from():
    async def noting(input, ctx):
        await ctx.invoke(UPDATE, {"scope": scope, "add": [item("note")]})
        return input.context.items

    async with Runtime(workers=[create_context_worker(selector=noting)]) as runtime:
        await runtime.invoke(LOAD, {"scope": scope, "sources": [item("a")]})
        assert ids(await runtime.invoke(SELECT, {"scope": scope, "purpose": "infer"})) == ["a"]


async def test_a_store_that_gives_nonsense_is_reported():
    class Broken(InMemoryContextStore):
        async def get(self, scope):
            return {"version": 1}

    with refused("INVALID_STATE", "version"):
        await call(LOAD, {"scope": scope}, store=Broken())


async def test_the_default_store_drops_the_least_recently_used_scope(tmp_path):
    (tmp_path / "ditto.yaml").write_text("workers: {context: {localCache: {maxEntries: 2}}}")
    config = load_config(tmp_path / "ditto.yaml", {})
    a, b, c = ({"scope": {"turnId": name}} for name in "abc")
    async with Runtime(config=config, workers=[create_context_worker()]) as runtime:
        for input in ({**a, "sources": []}, {**b, "sources": []}, a, {**c, "sources": []}, a):
            await runtime.invoke(LOAD, input)
        with refused("CONTEXT_NOT_FOUND"):
            await runtime.invoke(LOAD, b)


async def test_only_a_write_puts_off_expiry(monkeypatch):
    class Clock:
        now = 0

        def monotonic(self):
            return self.now

    clock = Clock()
    monkeypatch.setattr("ditto_trio.workers.context._state.time", clock)
    store = InMemoryContextStore(ttl=10)
    stored = await store.compare_and_set(scope, None, context_of())
    clock.now = 9
    stored = await store.compare_and_set(scope, stored.version, context_of())
    clock.now = 18
    assert await store.get(scope) == stored
    clock.now = 19
    assert await store.get(scope) is None
