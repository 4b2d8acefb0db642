"""The suites pass the in-memory stores, and catch a planted fault under the right rule's name."""

from contextlib import nullcontext
from dataclasses import replace

import anyio
import anyio.lowlevel
import pytest

from ditto_trio.contracts import Reference
from ditto_trio.testing import check_artifact_store, check_cache_store, check_context_store
from ditto_trio.transports import InMemoryArtifactStore
from ditto_trio.workers.context import Context, ContextError, ContextScope, InMemoryContextStore
from ditto_trio.workers.infer import InMemoryCacheStore

pytestmark = pytest.mark.anyio


class LastWriterWins(InMemoryContextStore):
    async def compare_and_set(self, scope, expected_version, context):
        stored = await self.get(scope)
        return await super().compare_and_set(scope, stored and stored.version, context)


class ComparesThenSets(InMemoryContextStore):
    async def compare_and_set(self, scope, expected_version, context):
        stored = await self.get(scope)
        if (stored and stored.version) != expected_version:
            raise ContextError("stale", code="STATE_CONFLICT")
        await anyio.lowlevel.checkpoint()
        while True:
            try:
                return await super().compare_and_set(scope, stored and stored.version, context)
            except ContextError:
                stored = await self.get(scope)


class JoinsKeys(InMemoryContextStore):
    def joined(self, scope):
        return ContextScope(turn_id=":".join(filter(None, [scope.session_id, scope.turn_id])))

    async def get(self, scope):
        return await super().get(self.joined(scope))

    async def compare_and_set(self, scope, expected_version, context):
        return await super().compare_and_set(self.joined(scope), expected_version, context)


class WritesInTwoSteps(InMemoryContextStore):
    async def compare_and_set(self, scope, expected_version, context):
        if len(context.items) > 1:
            half = Context(items=context.items[:1])
            expected_version = (await super().compare_and_set(scope, expected_version, half)).version
        return await super().compare_and_set(scope, expected_version, context)


class NeverExpires(InMemoryCacheStore):
    async def write(self, key, value, *, ttl, tags):
        await super().write(key, value, ttl=0 if ttl == 0 else None, tags=tags)


class MissesNull(InMemoryCacheStore):
    async def lookup(self, key):
        found = await super().lookup(key)
        return replace(found, hit=found.value is not None)


class TagsLater(InMemoryCacheStore):
    async def write(self, key, value, *, ttl, tags):
        await super().write(key, value, ttl=ttl, tags=())
        await anyio.lowlevel.checkpoint()
        await super().write(key, value, ttl=ttl, tags=tags)


class SharesEqualValues(InMemoryArtifactStore):
    twin = None

    async def put(self, value):
        reference = await super().put(value)
        if isinstance(value, str) and " same" in value:
            reference = self.twin = self.twin or reference
        return reference


class TrimsReferences(InMemoryArtifactStore):
    async def get(self, reference):
        return await super().get(Reference(uri=reference.uri.strip()))


@pytest.mark.parametrize(
    ("check", "make"),
    [
        (check_context_store, InMemoryContextStore),
        (check_cache_store, InMemoryCacheStore),
        (check_artifact_store, InMemoryArtifactStore),
    ],
)
async def test_an_in_memory_store_passes_unless_each_replica_has_its_own(check, make):
    store = make()
    await check(lambda: nullcontext(store))
    with pytest.raises(AssertionError, match="is read back'"):
        await check(lambda: nullcontext(make()))


@pytest.mark.parametrize(
    ("check", "make", "rule"),
    [
        (check_context_store, LastWriterWins, "a write needs the current version"),
        (check_context_store, ComparesThenSets, "racing writers lose no update"),
        (check_context_store, JoinsKeys, "scopes stay apart whatever their text"),
        (check_context_store, WritesInTwoSteps, "a cancelled write is whole or absent"),
        (check_cache_store, NeverExpires, "an entry lives as long as its last write says"),
        (check_cache_store, MissesNull, "what is written is read back"),
        (check_cache_store, TagsLater, "a cancelled write is whole or absent"),
        (check_artifact_store, SharesEqualValues, "each put makes an artifact of its own"),
        (check_artifact_store, TrimsReferences, "a reference reaches only its own artifact"),
    ],
)
async def test_a_planted_fault_is_caught_and_named(check, make, rule):
    store = make()
    with pytest.raises(AssertionError, match=f"breaks the rule '{rule}'"):
        await check(lambda: nullcontext(store))
