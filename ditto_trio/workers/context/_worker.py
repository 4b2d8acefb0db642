"""The CONTEXT worker: four handlers that share one way of reading and writing a scope."""

import math
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace

from ditto_trio._support.rules import LIMIT
from ditto_trio._support.settings import Policy
from ditto_trio.contracts import from_json
from ditto_trio.runtime import WorkerContext, WorkerDefinition, define_worker

from . import _compress, _edit, _select
from ._contracts import (
    COMPRESS,
    LOAD,
    SELECT,
    UPDATE,
    CompressInput,
    Context,
    ContextError,
    ContextScope,
    ContextSelection,
    LoadInput,
    SelectInput,
    SelectStrategy,
    UpdateInput,
    check_ids,
    decode,
)
from ._policy import Budget, ContextPolicy, TokenEstimator, chosen_settings, estimate_tokens, smaller_limit
from ._state import ContextStateStore, InMemoryContextStore, ScopeQueue, StoredContext, state_conflict_error

_Change = Callable[[Context], Awaitable[Context]]
_EMPTY = Context(items=())


def create_context_worker(
    *,
    policy: ContextPolicy | Policy | None = None,
    store: ContextStateStore | None = None,
    max_pending: float | None = None,
    resolver: _edit.ReferenceResolver | None = None,
    estimator: TokenEstimator | None = None,
    selector: _select.Selector | None = None,
    rag: _select.Selector | None = None,
    providers: Mapping[str, _select.Selector] | None = None,
    compressor: _compress.Compressor | None = None,
    concurrency: int | None = None,
) -> WorkerDefinition:
    """Define a worker for LOAD, SELECT, UPDATE and COMPRESS.

    `store` holds scoped contexts; without one, the replicas of this definition share an
    `InMemoryContextStore`. `max_pending` bounds the scoped calls that are running or waiting their turn.
    `selector`, `rag` and `providers` rank for SELECT's three kinds of strategy.

    These parts can be replaced. One that breaks a rule gives INVALID_PROVIDER_OUTPUT.

    - `estimator(item)` counts an item's tokens.
    - `await resolver(reference, ctx)` gives the content of one reference, for LOAD with `resolve_references`.
    - `await selector(input, ctx)` gives items, best first, and may bring new ones. Groups, protection and
      budgets still apply. `rag` and each of `providers` do the same; their selections have the protected
      groups first, and the rest in rank order.
    - `await compressor(input, ctx)` gives a `Context`. It may drop groups and rewrite unprotected items. It
      may not add ids, change a protected item or split a group.

    A resolver or a compressor runs while its scope is locked, so it must not call CONTEXT on that scope.
    """
    if max_pending is not None:
        LIMIT.check("max_pending", max_pending)
    settings = chosen_settings(policy or ContextPolicy())
    scopes = _Scopes(store, max_pending)
    named = dict(providers or {})

    def policy_of(ctx: WorkerContext) -> Policy:
        configured = ctx.services.config.context.policy
        return Policy(**(vars(configured) | settings)) if settings else configured

    def budget_of(ctx: WorkerContext, items_field: str, items: int | None, tokens: int | None) -> Budget:
        limits = policy_of(ctx)
        return Budget(
            smaller_limit(items_field, items, limits.max_items),
            smaller_limit("max_tokens", tokens, limits.max_tokens),
            estimator or estimate_tokens,
        )

    async def load(data: LoadInput, ctx: WorkerContext) -> Context:
        input = decode(LoadInput, data)
        if input.scope is None and (input.sources is None or input.expected_version is not None):
            raise ContextError("LOAD needs sources, a scope or both, and expected_version needs a scope.")

        async def build(stored: Context) -> Context:
            limits = policy_of(ctx)
            context = stored if input.sources is None else _edit.load(input.sources, limits)
            return (
                await _edit.resolve(context, resolver, limits, ctx) if input.resolve_references else context
            )

        if input.scope is None:
            return await build(_EMPTY)
        if input.sources is None:
            return await build(await scopes.read(input.scope, input.expected_version, ctx))
        return await scopes.change(input.scope, input.expected_version, build, ctx, create=True)

    async def update(data: UpdateInput, ctx: WorkerContext) -> Context:
        input = decode(UpdateInput, data)

        async def edit(context: Context) -> Context:
            return _edit.update(context, input, policy_of(ctx))

        return await apply(edit, input, ctx)

    async def compress(data: CompressInput, ctx: WorkerContext) -> Context:
        input = decode(CompressInput, data)
        budget = budget_of(ctx, "max_items", input.max_items, input.max_tokens)

        async def shrink(context: Context) -> Context:
            if compressor is None:
                return _compress.compress(context, budget)
            budget.reserve(_compress.protected_items(context))
            request = CompressInput(
                context=from_json(Context, context),  # a copy, so that the checks see what it changed
                max_items=int(budget.items),
                max_tokens=None if budget.tokens == math.inf else int(budget.tokens),
            )
            return _compress.check_compressed(await compressor(request, ctx), context, budget, policy_of(ctx))

        return await apply(shrink, input, ctx)

    async def select(data: SelectInput, ctx: WorkerContext) -> ContextSelection:
        input = decode(SelectInput, data)
        budget = budget_of(ctx, "limit", input.limit, input.max_tokens)
        ranker = selector_for(input.strategy or SelectStrategy(kind="default"))
        context = _subject(input)
        if isinstance(context, ContextScope):
            context = await scopes.read(context, input.expected_version, ctx)
        if ranker is None:
            ranking = _select.rank(context.items, input)
        else:
            request = replace(input, context=from_json(Context, context), scope=None, expected_version=None)
            ranking = _select.check_ranking(await ranker(request, ctx), context.items, policy_of(ctx))
        items = tuple(_select.choose(context.items, ranking, input, budget))
        ids = tuple(item.id for item in items)
        return ContextSelection(purpose=input.purpose, context=Context(items=items), selected_item_ids=ids)

    def selector_for(strategy: SelectStrategy) -> _select.Selector | None:
        if (strategy.kind == "provider") != bool(strategy.name):
            raise ContextError("A strategy has a name if, and only if, its kind is 'provider'.")
        if strategy.kind == "default":
            return selector
        found = named.get(strategy.name) if strategy.name else rag
        if found is None:
            option = f"providers={{{strategy.name!r}: ...}}" if strategy.name else "rag=..."
            raise ContextError(
                f"This worker has no such strategy. Pass create_context_worker({option}).",
                code="STRATEGY_UNAVAILABLE",
            )
        return found

    async def apply(change: _Change, input: UpdateInput | CompressInput, ctx: WorkerContext) -> Context:
        subject = _subject(input)
        if isinstance(subject, Context):
            return await change(subject)
        return await scopes.change(subject, input.expected_version, change, ctx)

    return define_worker(
        "CONTEXT",
        nodes={LOAD: load, SELECT: select, UPDATE: update, COMPRESS: compress},
        concurrency=concurrency,
    )


def _subject(input: SelectInput | UpdateInput | CompressInput) -> Context | ContextScope:
    if input.scope is not None and input.context is None:
        return input.scope
    if input.context is None or input.scope is not None or input.expected_version is not None:
        raise ContextError("Give either a context, or a scope and perhaps an expected_version.")
    check_ids(input.context, blame="context.")
    return input.context


class _Scopes:
    """Each call on a scope waits its turn, reads once, and writes at most once."""

    def __init__(self, store: ContextStateStore | None, max_pending: float | None) -> None:
        self._store = store
        self._max_pending = max_pending
        self._queue: ScopeQueue | None = None

    async def read(self, scope: ContextScope, expected: str | None, ctx: WorkerContext) -> Context:
        store, queue = self._parts(ctx)
        async with queue.turn(scope):
            return _existing(await _get(store, scope, expected))

    async def change(
        self,
        scope: ContextScope,
        expected: str | None,
        change: _Change,
        ctx: WorkerContext,
        *,
        create: bool = False,
    ) -> Context:
        store, queue = self._parts(ctx)
        async with queue.turn(scope):
            stored = await _get(store, scope, expected)
            context = await change(_EMPTY if create else _existing(stored))
            await store.compare_and_set(scope, stored.version if stored else None, context)
            return context

    def _parts(self, ctx: WorkerContext) -> tuple[ContextStateStore, ScopeQueue]:
        # Made on first use, because a definition does not know its runtime's configuration before.
        config = ctx.services.config.context
        if self._store is None:
            cache = config.local_cache
            self._store = InMemoryContextStore(ttl=cache.ttl, max_entries=cache.max_entries)
        if self._queue is None:
            self._queue = ScopeQueue(self._max_pending or config.queue.max_pending)
        return self._store, self._queue


async def _get(store: ContextStateStore, scope: ContextScope, expected: str | None) -> StoredContext | None:
    stored = await store.get(scope)
    if stored is not None:
        blame = "The state store gave something unusable. "
        stored = decode(StoredContext, stored, code="INVALID_STATE", blame=blame)
        check_ids(stored.context, code="INVALID_STATE", blame=blame)
    if expected is not None and (stored is None or stored.version != expected):
        raise state_conflict_error()
    return stored


def _existing(stored: StoredContext | None) -> Context:
    if stored is None:
        raise ContextError(
            "This scope holds no context: it was never loaded, has expired, or is in another process's "
            "in-memory store. LOAD sources into it first.",
            code="CONTEXT_NOT_FOUND",
        )
    return stored.context
