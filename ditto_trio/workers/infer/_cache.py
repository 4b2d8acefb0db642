"""The three CACHE nodes: their contracts, the store port, and the default store."""

import json
import math
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Protocol

import anyio

from ditto_trio._support.canonical import dump_json
from ditto_trio._support.contract import Contract, Seconds
from ditto_trio._support.rules import LIMIT
from ditto_trio.contracts import JsonValue, NodeResult, NodeType

from ._checks import require
from ._contracts import InferError


@dataclass(frozen=True, slots=True, kw_only=True)
class CacheKey(Contract):
    """Where a value is kept. `scope` is free text, such as `"sample"`. No namespace is the same as `""`."""

    scope: str
    key: str
    namespace: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class CacheSelector(Contract):
    """Which entries to drop. Set the one field that `type` names. Tags reach across namespaces."""

    type: Literal["key", "tag", "namespace"]
    key: CacheKey | None = None
    tag: str | None = None
    namespace: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class CacheLookupInput(Contract):
    """The key to look up."""

    key: CacheKey


@dataclass(frozen=True, slots=True, kw_only=True)
class CacheLookupOutput(Contract):
    """Whether the key has a live entry, and its value, which may be `None`."""

    hit: bool
    value: JsonValue = None


@dataclass(frozen=True, slots=True, kw_only=True)
class CacheWriteInput(Contract):
    """An entry, which replaces any earlier one with its tags. With no `ttl` (seconds) it never expires."""

    key: CacheKey
    value: JsonValue
    ttl: Seconds | None = None
    tags: Sequence[str] | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class CacheWriteOutput(Contract):
    """The key that was written."""

    written: bool
    key: CacheKey


@dataclass(frozen=True, slots=True, kw_only=True)
class CacheInvalidateInput(Contract):
    """The entries to drop."""

    selector: CacheSelector


@dataclass(frozen=True, slots=True, kw_only=True)
class CacheInvalidateOutput(Contract):
    """How many live entries were dropped."""

    invalidated: int


CACHE_LOOKUP: NodeType[CacheLookupInput, NodeResult[CacheLookupOutput]] = NodeType(
    "INFER.CACHE.LOOKUP", CacheLookupInput, NodeResult[CacheLookupOutput], idempotent=True, decodes_input=True
)
"""Read a cached value."""

CACHE_WRITE: NodeType[CacheWriteInput, NodeResult[CacheWriteOutput]] = NodeType(
    "INFER.CACHE.WRITE", CacheWriteInput, NodeResult[CacheWriteOutput], decodes_input=True
)
"""Cache a value."""

CACHE_INVALIDATE: NodeType[CacheInvalidateInput, NodeResult[CacheInvalidateOutput]] = NodeType(
    "INFER.CACHE.INVALIDATE", CacheInvalidateInput, NodeResult[CacheInvalidateOutput], decodes_input=True
)
"""Drop cached values by key, tag or namespace."""


class CacheStore(Protocol):
    """Keeps cache entries. It is given checked input: plain JSON values, and keys whose namespace is set."""

    async def lookup(self, key: CacheKey) -> CacheLookupOutput:
        """Give a copy of the key's value, unless there is none or it has expired."""

    async def write(self, key: CacheKey, value: JsonValue, *, ttl: float | None, tags: Sequence[str]) -> None:
        """Replace the key's value, lifetime and tags. A `ttl` of `None` never ends; 0 is already over."""

    async def invalidate(self, selector: CacheSelector) -> int:
        """Drop the entries that match, and say how many of them were live."""


class InMemoryCacheStore:
    """A cache in this process. Past either limit, expired entries go first, then those used longest ago."""

    def __init__(self, *, max_entries: float = 1000, max_bytes: float = 64 * 1024 * 1024) -> None:
        LIMIT.check("max_entries", max_entries)
        LIMIT.check("max_bytes", max_bytes)
        self._max_entries = max_entries
        self._max_bytes = max_bytes
        self._bytes = 0
        self._next_expiry = math.inf  # no entry expires before this
        # Each entry is its value as JSON text, the time when it expires, and its tags.
        self._entries: OrderedDict[CacheKey, tuple[bytes, float, frozenset[str]]] = OrderedDict()

    async def lookup(self, key: CacheKey) -> CacheLookupOutput:
        """Give a copy of the key's value, unless there is none or it has expired."""
        if key not in self._entries or self._entries[key][1] <= anyio.current_time():
            self._drop(key)
            return CacheLookupOutput(hit=False)
        self._entries.move_to_end(key)
        return CacheLookupOutput(hit=True, value=json.loads(self._entries[key][0]))

    async def write(self, key: CacheKey, value: JsonValue, *, ttl: float | None, tags: Sequence[str]) -> None:
        """Replace the key's value, lifetime and tags."""
        text = dump_json(value)
        if len(text) > self._max_bytes:
            raise InferError(
                f"The value is {len(text)} bytes, and the cache's max_bytes is {self._max_bytes}.",
                code="CACHE_VALUE_TOO_LARGE",
            )
        self._drop(key)
        if ttl == 0:
            return
        self._entries[key] = (text, math.inf if ttl is None else anyio.current_time() + ttl, frozenset(tags))
        self._bytes += len(text)
        self._next_expiry = min(self._next_expiry, self._entries[key][1])
        if self._is_over_a_limit() and self._next_expiry <= (now := anyio.current_time()):
            for expired in [key for key, entry in self._entries.items() if entry[1] <= now]:
                self._drop(expired)
            self._next_expiry = min((entry[1] for entry in self._entries.values()), default=math.inf)
        while self._is_over_a_limit():
            self._drop(next(iter(self._entries)))

    async def invalidate(self, selector: CacheSelector) -> int:
        """Drop the entries that match, and say how many of them were live."""
        if selector.key is not None:
            keys = [selector.key]
        elif selector.type == "tag":
            keys = [key for key, (_, _, tags) in self._entries.items() if selector.tag in tags]
        else:
            keys = [key for key in self._entries if key.namespace == selector.namespace]
        return sum(map(self._drop, keys))

    def _is_over_a_limit(self) -> bool:
        return len(self._entries) > self._max_entries or self._bytes > self._max_bytes

    def _drop(self, key: CacheKey) -> bool:
        text, expires, _ = self._entries.pop(key, (b"", -math.inf, ()))
        self._bytes -= len(text)
        return expires > anyio.current_time()


def _stored(key: CacheKey) -> CacheKey:
    require(key.scope and key.key, "a cache key needs a scope and a key that are not empty")
    return replace(key, namespace=key.namespace or "")


async def lookup(input: CacheLookupInput, store: CacheStore) -> CacheLookupOutput:
    """Run LOOKUP."""
    return await store.lookup(_stored(input.key))


async def write(input: CacheWriteInput, store: CacheStore) -> CacheWriteOutput:
    """Run WRITE."""
    tags = tuple(dict.fromkeys(input.tags or ()))
    require(all(tags), "a tag must not be empty")
    await store.write(_stored(input.key), input.value, ttl=input.ttl, tags=tags)
    return CacheWriteOutput(written=True, key=input.key)


async def invalidate(input: CacheInvalidateInput, store: CacheStore) -> CacheInvalidateOutput:
    """Run INVALIDATE."""
    selector = input.selector
    given = [field for field in ("key", "tag", "namespace") if getattr(selector, field) is not None]
    require(
        given == [selector.type],
        f"a selector of type {selector.type} takes `{selector.type}` and nothing else",
    )
    if selector.key is not None:
        selector = replace(selector, key=_stored(selector.key))
    return CacheInvalidateOutput(invalidated=await store.invalidate(selector))
