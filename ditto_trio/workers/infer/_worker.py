"""The INFER worker: its nodes, and what each replica holds."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from ditto_trio._support.http import HttpClient
from ditto_trio._support.rules import SECONDS
from ditto_trio.contracts import NodeResult, NodeType, from_json
from ditto_trio.runtime import RuntimeServices, WorkerContext, WorkerDefinition, define_worker

from . import _cache, _strategies
from ._budget import TokenBudget
from ._checks import check_generation
from ._contracts import SAMPLE, GenerationConfig
from ._fallback import Choice
from ._node_call import NodeCall, Setup
from ._providers_by_name import ProvidersByName
from ._reasoning_contracts import DELIBERATE, REFLECT, TRAJECTORY

if TYPE_CHECKING:
    import httpx

_Handler = Callable[[Any, WorkerContext], Awaitable[NodeResult[Any]]]


def create_infer_worker(
    *,
    default_provider: str | None = None,
    generation: GenerationConfig | None = None,
    timeout: float | None = None,
    budget: TokenBudget | None = None,
    strategies: Mapping[str, _strategies.StrategyFunction] | None = None,
    cache: _cache.CacheStore | None = None,
    http_client: "httpx.AsyncClient | None" = None,
    concurrency: int | None = None,
) -> WorkerDefinition:
    """Define a worker for SAMPLE, TRAJECTORY, REFLECT, DELIBERATE and the three CACHE nodes.

    `default_provider`, `generation` and `timeout` (seconds for a node call) go over the configured ones.
    Every model call is paid for out of `budget`. `strategies` add to the built-in ones or replace them.
    Without a `cache`, each replica has an `InMemoryCacheStore`. Configured providers use `http_client` if it
    is given, and it stays yours to close.

    The provider is the request's `model.provider`, else `default_provider`, else the configured default, else
    the only one there is. The model is the request's `model.model`, else the configured default if that
    belongs to this provider, else the provider's own. `timeout` includes retries, and is 30 s unless it is
    configured. `concurrency` counts a whole trajectory as one call. Cached values are JSON, and are copied in
    and out.
    """
    if timeout is not None:
        SECONDS.check("timeout", timeout)
    if generation is not None:
        check_generation(generation := from_json(GenerationConfig, generation))
    custom = dict(strategies or {})

    @asynccontextmanager
    async def resources() -> AsyncIterator[_Replica]:
        by_name = ProvidersByName()
        async with HttpClient(client=http_client) as http:

            def choose(name: str | None, services: RuntimeServices) -> Choice:
                return by_name.choose(name or default_provider, services, http)

            store = _cache.InMemoryCacheStore() if cache is None else cache
            yield _Replica(Setup(choose, generation, timeout, budget, custom), store)

    nodes: dict[NodeType[Any, Any], _Handler] = {
        SAMPLE: _model_handler(SAMPLE, NodeCall.sample),
        TRAJECTORY: _model_handler(TRAJECTORY, NodeCall.reason),
        REFLECT: _model_handler(REFLECT, NodeCall.reflect),
        DELIBERATE: _model_handler(DELIBERATE, NodeCall.deliberate),
        _cache.CACHE_LOOKUP: _cache_handler(_cache.CACHE_LOOKUP, _cache.lookup),
        _cache.CACHE_WRITE: _cache_handler(_cache.CACHE_WRITE, _cache.write),
        _cache.CACHE_INVALIDATE: _cache_handler(_cache.CACHE_INVALIDATE, _cache.invalidate),
    }
    return define_worker("INFER", nodes=nodes, resources=resources, concurrency=concurrency)


class _Replica(NamedTuple):
    setup: Setup
    cache: _cache.CacheStore


def _model_handler(node: NodeType[Any, Any], run: Callable[[NodeCall, Any], Awaitable[Any]]) -> _Handler:
    async def handle(raw: Any, ctx: WorkerContext) -> NodeResult[Any]:
        return await NodeCall(ctx, ctx.resources.setup).answer(node, run, raw)

    return handle


def _cache_handler(
    node: NodeType[Any, Any], run: Callable[[Any, _cache.CacheStore], Awaitable[Any]]
) -> _Handler:
    async def handle(raw: Any, ctx: WorkerContext) -> NodeResult[Any]:
        setup, store = ctx.resources
        return await NodeCall(ctx, setup).answer(node, lambda _, input: run(input, store), raw)

    return handle
