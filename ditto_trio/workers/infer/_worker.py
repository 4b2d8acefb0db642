"""The INFER worker: defaults, the choice of provider, the deadline, and failures as `NodeResult`s."""

import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import anyio

from ditto_trio._support.http import HttpClient
from ditto_trio._support.rules import SECONDS
from ditto_trio._support.waiting import first_error
from ditto_trio.contracts import DittoError, ErrorInfo, NodeResult, NodeType, from_json
from ditto_trio.runtime import WorkerContext, WorkerDefinition, define_worker

from . import _cache, _judging, _strategies
from ._budget import TokenBudget
from ._checks import check_generation, require
from ._contracts import (
    SAMPLE,
    GenerationConfig,
    InferError,
    ModelConfig,
    ModelProvider,
    SampleInput,
    SampleOutput,
)
from ._model import Model, answer_reader, merge_generation
from ._reasoning_contracts import (
    DELIBERATE,
    REFLECT,
    TRAJECTORY,
    Constraints,
    DeliberateInput,
    DeliberateOutput,
    ReflectInput,
    ReflectOutput,
    TrajectoryInput,
    TrajectoryOutput,
)
from ._trajectory import OutOfBudget, Trajectory

if TYPE_CHECKING:
    import httpx

logger = logging.getLogger("ditto_trio.infer")

_STATUS: dict[str, Any] = {"TIMEOUT": "timeout", "CANCELLED": "cancelled"}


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
    """
    if timeout is not None:
        SECONDS.check("timeout", timeout)
    if generation is not None:
        check_generation(generation := from_json(GenerationConfig, generation))
    custom = dict(strategies or {})

    @asynccontextmanager
    async def resources() -> AsyncIterator[_Replica]:
        async with HttpClient(client=http_client) as http:
            store = _cache.InMemoryCacheStore() if cache is None else cache
            yield _Replica(http, store, default_provider, generation, timeout, budget, custom)

    nodes: dict[NodeType[Any, Any], Callable[[_Call, Any], Awaitable[Any]]] = {
        SAMPLE: _Call.sample,
        TRAJECTORY: _Call.reason,
        REFLECT: _Call.reflect,
        DELIBERATE: _Call.deliberate,
        _cache.CACHE_LOOKUP: lambda call, input: _cache.lookup(input, call.replica.cache),
        _cache.CACHE_WRITE: lambda call, input: _cache.write(input, call.replica.cache),
        _cache.CACHE_INVALIDATE: lambda call, input: _cache.invalidate(input, call.replica.cache),
    }
    return define_worker(
        "INFER",
        nodes={node: _handler(node, run) for node, run in nodes.items()},
        resources=resources,
        concurrency=concurrency,
    )


class _Replica(NamedTuple):
    http: HttpClient
    cache: _cache.CacheStore
    default_provider: str | None
    generation: GenerationConfig | None
    timeout: float | None
    budget: TokenBudget | None
    strategies: Mapping[str, _strategies.StrategyFunction]


def _handler(
    node: NodeType[Any, Any], run: Callable[["_Call", Any], Awaitable[Any]]
) -> Callable[[Any, WorkerContext], Awaitable[NodeResult[Any]]]:
    async def handle(raw: Any, ctx: WorkerContext) -> NodeResult[Any]:
        call = _Call(ctx)
        try:
            input = from_json(node.input, raw)
            timeout = call.timeout(input)
            with anyio.move_on_after(timeout):
                return NodeResult(node=node.name, status="success", output=await run(call, input))
            advice = "Raise the worker's timeout=, runtime.timeoutMs or a trajectory's constraints.timeout."
            error = ErrorInfo(code="TIMEOUT", message=f"It did not finish in {timeout:g} s. {advice}")
        except Exception as failure:
            error = _describe(failure, node)
        status = _STATUS.get(error.code, "failed")
        partial = call.trajectory and call.trajectory._output("error" if status == "failed" else status)
        return NodeResult(node=node.name, status=status, output=partial, error=error)

    return handle


def _describe(failure: BaseException, node: NodeType[Any, Any]) -> ErrorInfo:
    failure = first_error(failure)  # a strategy or a provider may have a nursery of its own
    if isinstance(failure, DittoError):
        return ErrorInfo(
            code=failure.code, message=str(failure), retryable=getattr(failure, "retryable", None)
        )
    logger.error("%s failed", node, exc_info=failure)
    message = f"A provider, strategy or store raised {type(failure).__name__}. The worker's log has more."
    return ErrorInfo(code="EXECUTION_FAILED", message=message)


class _Call:
    """One call of a node. It keeps the trajectory, whose steps outlive a failure."""

    def __init__(self, ctx: WorkerContext) -> None:
        self.ctx = ctx
        self.config = ctx.services.config
        self.replica: _Replica = ctx.resources
        self.trajectory: Trajectory | None = None

    def timeout(self, input: object) -> float:
        if isinstance(input, TrajectoryInput):
            if input.constraints and input.constraints.timeout is not None:
                require(input.constraints.timeout > 0, "constraints.timeout must be above 0")
                return input.constraints.timeout
            if self.replica.timeout is None and self.config.infer.constraints.timeout < math.inf:
                return self.config.infer.constraints.timeout
        return self.replica.timeout or self.config.timeout

    async def sample(self, input: SampleInput) -> SampleOutput:
        read = answer_reader(input.output_schema)
        request = replace(input, generation=self._generation(input.generation))
        return read(await self._model(input).call(request, self.ctx.report))

    async def reflect(self, input: ReflectInput) -> ReflectOutput:
        request = _judging.reflect_request(input, self._generation(input.generation))
        return _judging.read_reflection(input, await self._model(input).call(request, self.ctx.report))

    async def deliberate(self, input: DeliberateInput) -> DeliberateOutput:
        defaults = self.config.infer.deliberate
        input = replace(input, mode=input.mode or defaults.mode)
        if input.mode == "select" and input.select_count is None:
            input = replace(input, select_count=min(defaults.select_count, len(input.candidates)))
        request = _judging.deliberate_request(input, self._generation(input.generation, defaults.generation))
        return _judging.read_decision(input, await self._model(input).call(request, self.ctx.report))

    async def reason(self, input: TrajectoryInput) -> TrajectoryOutput:
        defaults, asked = self.config.infer, input.constraints or Constraints()
        limits = defaults.constraints
        max_steps = limits.max_steps if asked.max_steps is None else asked.max_steps
        tokens = limits.max_total_tokens if asked.max_total_tokens is None else asked.max_total_tokens
        require(input.messages, "messages must not be empty")
        require(max_steps >= 1 and tokens >= 1, "constraints.maxSteps and .maxTotalTokens must be at least 1")
        strategy = self._strategy(input)
        trajectory = self.trajectory = Trajectory(
            input,
            self._model(input),
            self.ctx.report,
            generation=self._generation(input.generation),
            judging=self._generation(input.generation, defaults.deliberate.generation),
            max_steps=max_steps,
            budget=None if tokens == math.inf else TokenBudget(int(tokens)),
        )
        try:
            await trajectory._finish(await strategy(trajectory))
        except* OutOfBudget:
            pass
        return trajectory._output()

    def _strategy(self, input: TrajectoryInput) -> _strategies.StrategyFunction:
        name = input.strategy.name
        if name in self.replica.strategies:
            return self.replica.strategies[name]
        if name in _strategies.BUILT_IN:
            return _strategies.built_in(input.strategy, self.config.infer.strategies)
        known = ", ".join({**_strategies.BUILT_IN, **self.replica.strategies})
        raise InferError(f"There is no strategy {name!r}. The worker has {known}.", code="UNKNOWN_STRATEGY")

    def _generation(self, asked: GenerationConfig | None, for_node: object = None) -> GenerationConfig:
        if asked is not None:
            check_generation(asked)
        return merge_generation(self.config.infer.generation, for_node, self.replica.generation, asked)

    def _model(self, input: SampleInput | TrajectoryInput | ReflectInput | DeliberateInput) -> Model:
        asked, default, services = input.model or ModelConfig(), self.config.model, self.ctx.services
        require(asked.model is None or asked.model.strip(), "model.model must not be blank")
        name = self._provider_name(
            asked.provider or self.replica.default_provider or (default and default.provider)
        )
        configured = self.config.providers.get(name)
        provider: ModelProvider | None = services.providers.get(name)
        if provider is None:
            from ._providers import HttpProvider

            provider = HttpProvider(name, self.config.providers[name], services.sandbox, self.replica.http)
        # The default model belongs to the default provider.
        owner = default if default and default.provider == name else configured
        fallback = owner.model if owner else None
        model = Model(provider, replace(asked, provider=name, model=asked.model or fallback), input.metadata)
        if self.replica.budget is not None:
            model.limit(self.replica.budget)
        return model

    def _provider_name(self, name: str | None) -> str:
        known = list({**self.config.providers, **self.ctx.services.providers})
        if name in known or (name is None and len(known) == 1):
            return name or known[0]
        if not known:
            problem = (
                "No model provider is set up. Name one in DITTO_SHARED_PROVIDERS and pass "
                "config=load_config(), or pass Runtime(providers=...)"
            )
        elif name is None:
            problem = (
                f"Choose one of {', '.join(known)} with model.provider or DITTO_WORKER_INFER_MODEL_PROVIDER"
            )
        else:
            problem = f"There is no provider {name!r}. The worker has {', '.join(known)}"
        raise InferError(f"{problem}.", code="PROVIDER_NOT_FOUND")
