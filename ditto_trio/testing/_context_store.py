"""The rules that every context state store keeps."""

from functools import partial

import anyio

from ditto_trio.contracts import Reference
from ditto_trio.workers.context import Context, ContextItem, ContextScope, ContextStateStore, StoredContext

from ._conformance import (
    AWKWARD_TEXTS,
    AWKWARD_VALUES,
    OpenStore,
    cancel_after,
    check_rules,
    code_of,
    expect,
    new_id,
)

_Store = ContextStateStore


async def check_context_store(open_store: OpenStore[ContextStateStore]) -> None:
    """Check a `ContextStateStore`, and raise an `AssertionError` that names the first broken rule.

    `open_store()` gives an async context manager for a store. Every store that it gives must hold the same
    data, as two replicas would. The checks write scopes of their own, and leave them to expire.
    """
    rules = [
        _what_is_written_is_read_back,
        _a_write_needs_the_current_version,
        _what_is_stored_is_a_copy,
        _scopes_stay_apart_whatever_their_text,
        _racing_writers_lose_no_update,
        _a_cancelled_write_is_whole_or_absent,
    ]
    await check_rules(open_store, rules)


def _new_scope() -> ContextScope:
    return ContextScope(session_id=new_id())


def _holding(*contents: object) -> Context:
    return Context(items=tuple(ContextItem(id=str(n), content=content) for n, content in enumerate(contents)))


async def _read(store: _Store, scope: ContextScope) -> StoredContext:
    stored = await store.get(scope)
    if stored is None:
        raise AssertionError("a scope that was written holds nothing")
    return stored


async def _what_is_written_is_read_back(store: _Store, replica: _Store) -> None:
    source = Reference(uri="urn:x", media_type="text/plain")
    items = [
        ContextItem(id=str(n), content=value, source=source, metadata={"snake_key": value})
        for n, value in enumerate(AWKWARD_VALUES)
    ]
    for context in (Context(items=tuple(items)), _holding()):
        scope = _new_scope()
        expect("a scope that was never written", await store.get(scope), None)
        written = await store.compare_and_set(scope, None, context)
        expect("what compare_and_set gives", written.context, context)
        expect("what a replica gets", await replica.get(scope), written)


async def _a_write_needs_the_current_version(store: _Store, replica: _Store) -> None:
    scope = _new_scope()

    async def expect_conflict(what: str, version: str | None) -> None:
        expect(what, await code_of(replica.compare_and_set(scope, version, _holding(0))), "STATE_CONFLICT")

    await expect_conflict("a version of a scope that holds nothing", "1")
    await expect_conflict("an empty version of a scope that holds nothing", "")
    first = await store.compare_and_set(scope, None, _holding(1))
    second = await store.compare_and_set(scope, first.version, _holding(1))
    expect("whether the same context got a new version", second.version != first.version, True)
    await expect_conflict("creating a scope that exists", None)
    await expect_conflict("an old version", first.version)
    expect("the scope after refused writes", await store.get(scope), second)


async def _what_is_stored_is_a_copy(store: _Store, replica: _Store) -> None:
    scope, content = _new_scope(), [1]
    await store.compare_and_set(scope, None, _holding(content))
    content.append(2)
    (await _read(store, scope)).context.items[0].content.append(3)
    expect(
        "the scope after its values were changed outside", (await _read(store, scope)).context, _holding([1])
    )


async def _scopes_stay_apart_whatever_their_text(store: _Store, replica: _Store) -> None:
    own = new_id()
    scopes = [
        *(ContextScope(session_id=own, turn_id=text) for text in AWKWARD_TEXTS),
        ContextScope(session_id=own, turn_id="a", invocation_id="b"),
        ContextScope(session_id=own, invocation_id="a"),
        ContextScope(session_id=f"{own}:a"),
        ContextScope(session_id=own),
        ContextScope(turn_id=own),
    ]
    for n, scope in enumerate(scopes):
        expect(f"{scope!r:.200} before its first write", await store.get(scope), None)
        await store.compare_and_set(scope, None, _holding(n))
    for n, scope in enumerate(scopes):
        expect(f"{scope!r:.200}", (await _read(replica, scope)).context, _holding(n))


async def _racing_writers_lose_no_update(store: _Store, replica: _Store) -> None:
    scope = _new_scope()
    await store.compare_and_set(scope, None, _holding(0))

    async def add_five(writer: _Store) -> None:
        added = 0
        while added < 5:
            stored = await _read(writer, scope)
            more = _holding(stored.context.items[0].content + 1)
            code = await code_of(writer.compare_and_set(scope, stored.version, more))
            expect("a write that lost a race", code or "STATE_CONFLICT", "STATE_CONFLICT")
            added += code is None

    async with anyio.create_task_group() as group:
        for writer in (store, replica) * 3:
            group.start_soon(add_five, writer)
    expect("a counter after 30 increments", (await _read(store, scope)).context, _holding(30))


async def _a_cancelled_write_is_whole_or_absent(store: _Store, replica: _Store) -> None:
    scope = _new_scope()
    before = await store.compare_and_set(scope, None, _holding())
    for waits in range(12):
        context = _holding(waits, "x" * 50_000, waits)
        await cancel_after(waits, partial(store.compare_and_set, scope, before.version, context))
        after = await _read(replica, scope)
        expect("the scope", after.context, before.context if after.version == before.version else context)
        # This conflicts if the cancelled write was still on its way.
        before = await store.compare_and_set(scope, after.version, _holding())
