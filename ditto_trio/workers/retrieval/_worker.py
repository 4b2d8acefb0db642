"""The RETRIEVAL worker: it finds the provider for a target and a strategy, and reports failure as data."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType

from ditto_trio._support.failures import Failures
from ditto_trio.contracts import ConfigError, ContractError, DittoError, ErrorInfo, NodeResult, from_json
from ditto_trio.runtime import WorkerContext, WorkerDefinition, define_worker

from ._contracts import (
    LIMIT_RULE,
    SEARCH,
    RetrievalError,
    SearchInput,
    SearchOutput,
    SearchProvider,
    ask_provider,
)

_SHARED_CODES = ("INVALID_INPUT", "INVALID_EMBEDDING", "PERMISSION_DENIED")


@dataclass(frozen=True, slots=True, kw_only=True)
class TargetProviders:
    """The ways to search one target: a provider for each strategy, and the strategy to use by default."""

    default_strategy: str
    providers: Mapping[str, SearchProvider]

    def __post_init__(self) -> None:
        object.__setattr__(self, "providers", MappingProxyType(dict(self.providers)))
        if self.default_strategy not in self.providers:
            raise ConfigError(
                f"default_strategy is {self.default_strategy!r}, which is not among {list(self.providers)}."
            )
        if "rag" in self.providers:
            raise ConfigError("'rag' is a strategy of CONTEXT.SELECT. Name this one for how it searches.")
        for strategy, provider in self.providers.items():
            if not callable(provider):
                raise ConfigError(f"The provider for {strategy!r} must be an async function of (input, ctx).")


def create_retrieval_worker(
    *,
    targets: Mapping[str, TargetProviders],
    search_limit: int | None = None,
    concurrency: int | None = None,
) -> WorkerDefinition:
    """Define a worker for RETRIEVAL.SEARCH over `targets`. `search_limit` is for requests that give none."""
    registry = dict(targets)
    for name, entry in registry.items():
        if not isinstance(entry, TargetProviders):
            raise ConfigError(f"targets[{name!r}] must be a TargetProviders, not a {type(entry).__name__}.")
    if search_limit is not None:
        LIMIT_RULE.check("search_limit", search_limit)

    async def search(data: SearchInput, ctx: WorkerContext) -> NodeResult[SearchOutput]:
        try:
            input = from_json(SearchInput, data)
            if input.limit is None:
                input = replace(input, limit=search_limit or ctx.services.config.retrieval.search_limit)
            strategy, provider = _route(registry, input)
            output = await ask_provider(provider, replace(input, strategy=strategy), ctx)
        except Exception as error:
            return _FAILURES.result(SEARCH.name, error)
        return NodeResult(node=SEARCH.name, status="success", output=output)

    return define_worker("RETRIEVAL", nodes={SEARCH: search}, concurrency=concurrency)


def _route(registry: Mapping[str, TargetProviders], input: SearchInput) -> tuple[str, SearchProvider]:
    if not LIMIT_RULE.accepts(input.limit):
        raise ContractError(f"limit must be {LIMIT_RULE.expects}, not {input.limit}.")
    if not input.target.name.strip():
        raise ContractError("target.name is blank.")
    entry = registry.get(input.target.name)
    if entry is None:
        raise RetrievalError(
            f"There is no target {input.target.name!r}. This worker has {list(registry)}.",
            code="RETRIEVAL_TARGET_NOT_FOUND",
        )
    strategy = entry.default_strategy if input.strategy is None else input.strategy
    if strategy not in entry.providers:
        raise RetrievalError(
            f"The target {input.target.name!r} has no strategy {strategy!r}. It has {list(entry.providers)}.",
            code="RETRIEVAL_STRATEGY_UNSUPPORTED",
        )
    return strategy, entry.providers[strategy]


def _code_of(error: DittoError) -> str:
    if isinstance(error, RetrievalError):
        return error.code
    return f"RETRIEVAL_{error.code}" if error.code in _SHARED_CODES else RetrievalError.code


_FAILURES = Failures(
    log=logging.getLogger("ditto_trio.retrieval"),
    unexpected=ErrorInfo(
        code=RetrievalError.code, message="The search backend failed. The worker's log says why."
    ),
    timeout=ErrorInfo(code="RETRIEVAL_TIMEOUT", message="The search backend did not answer in time."),
    code_of=_code_of,
)
