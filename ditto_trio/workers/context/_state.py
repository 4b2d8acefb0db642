"""Stored contexts: the store port, its in-memory form, and the queue in front of it."""

import time
import uuid
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Protocol

import anyio
import anyio.lowlevel

from ditto_trio._support.canonical import digest
from ditto_trio._support.contract import Contract
from ditto_trio._support.rules import LIMIT, SECONDS
from ditto_trio.contracts import from_json, to_json

from ._contracts import Context, ContextError, ContextScope


@dataclass(frozen=True, slots=True, kw_only=True)
class StoredContext(Contract):
    """A scope's context, with the version that its last write gave it."""

    version: str
    context: Context


class ContextStateStore(Protocol):
    """Where scoped contexts live. `ditto_trio.testing.check_context_store` checks an implementation."""

    async def get(self, scope: ContextScope) -> StoredContext | None:
        """Give what the scope holds, or `None` if it holds nothing or has expired."""

    async def compare_and_set(
        self, scope: ContextScope, expected_version: str | None, context: Context
    ) -> StoredContext:
        """Store `context` under a new version, if the scope is still at `expected_version`.

        `None` means that the scope must hold nothing. Otherwise raise `ContextError` with the code
        `STATE_CONFLICT`. The comparison and the write are one atomic action.
        """


def scope_key(scope: ContextScope) -> str:
    """Give the key of a scope, the same in every process and in the TypeScript runtime."""
    parts = [scope.session_id, scope.turn_id, scope.invocation_id]
    if "" in parts or not any(parts):
        raise ContextError(
            "A scope needs a session_id, a turn_id or an invocation_id, and none may be empty."
        )
    return f"scope:{digest(parts)}"


def state_conflict_error() -> ContextError:
    """Give the error for a write that lost a race."""
    return ContextError(
        "The scope is not at the expected version: it was written meanwhile, or has expired. Nothing was "
        "changed. Read it and try again.",
        code="STATE_CONFLICT",
    )


class InMemoryContextStore:
    """Scoped contexts in this process.

    A scope expires `ttl` seconds after its last write. Past `max_entries`, the least recently used one goes.
    """

    def __init__(self, *, ttl: float = 3600, max_entries: float = 1000) -> None:
        SECONDS.check("ttl", ttl)
        LIMIT.check("max_entries", max_entries)
        self._ttl = ttl
        self._max_entries = max_entries
        self._entries: OrderedDict[str, tuple[float, str, object]] = OrderedDict()

    async def get(self, scope: ContextScope) -> StoredContext | None:
        """Give a copy of what the scope holds, or `None`."""
        await anyio.lowlevel.checkpoint()
        version, context = self._read(scope_key(scope))
        return (
            None if version is None else StoredContext(version=version, context=from_json(Context, context))
        )

    async def compare_and_set(
        self, scope: ContextScope, expected_version: str | None, context: Context
    ) -> StoredContext:
        """Store a copy of `context`, if the scope is still at `expected_version`."""
        await anyio.lowlevel.checkpoint()
        key, version = scope_key(scope), str(uuid.uuid4())
        if self._read(key)[0] != expected_version:
            raise state_conflict_error()
        self._entries[key] = (time.monotonic() + self._ttl, version, to_json(context))
        if len(self._entries) > self._max_entries:
            self._entries.popitem(last=False)
        return StoredContext(version=version, context=context)

    def _read(self, key: str) -> tuple[str | None, object]:
        entry = self._entries.pop(key, None)
        if entry is None or entry[0] <= time.monotonic():
            return None, None
        self._entries[key] = entry
        return entry[1:]


class ScopeQueue:
    """Lets the calls on one scope take turns, in order of arrival, so that they do not conflict."""

    def __init__(self, max_pending: float) -> None:
        self._max_pending = max_pending
        self._pending = 0
        self._callers: Counter[str] = Counter()
        self._locks: dict[str, anyio.Lock] = {}

    @asynccontextmanager
    async def turn(self, scope: ContextScope) -> AsyncIterator[None]:
        key = scope_key(scope)
        if self._pending >= self._max_pending:
            raise ContextError(
                f"{self._pending} scoped calls are already running or waiting. Try again later, or raise "
                "max_pending.",
                code="QUEUE_FULL",
            )
        self._pending += 1
        self._callers[key] += 1
        try:
            async with self._locks.setdefault(key, anyio.Lock(fast_acquire=True)):
                yield
        finally:
            self._pending -= 1
            self._callers[key] -= 1
            if not self._callers[key]:
                del self._callers[key], self._locks[key]
