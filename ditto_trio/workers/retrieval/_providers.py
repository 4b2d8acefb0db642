"""Providers over injected ports: keyword and vector search, and the two that combine other providers."""

import math
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import anyio

from ditto_trio._support.canonical import digest
from ditto_trio._support.embedding import check_vectors
from ditto_trio._support.fusion import reciprocal_rank_fusion
from ditto_trio._support.rules import whole
from ditto_trio.contracts import ConfigError, ContractError, Embedder, JsonObject
from ditto_trio.runtime import WorkerContext

from ._contracts import (
    LIMIT_RULE,
    Candidate,
    SearchInput,
    SearchOutput,
    SearchProvider,
    ask_provider,
    bad_output,
    checked,
)


def create_keyword_provider(
    search: Callable[[str, SearchInput], Awaitable[Sequence[Candidate]]],
) -> SearchProvider:
    """Give a provider that calls `search(text, input)`, which applies the input's filter and limit."""

    async def provide(input: SearchInput, ctx: WorkerContext) -> SearchOutput:
        return answer(input, checked(list[Candidate], await search(_text(input), input)))

    return provide


def create_vector_provider(
    search: Callable[[Sequence[float], SearchInput], Awaitable[Sequence[Candidate]]],
    *,
    embed: Embedder | None = None,
) -> SearchProvider:
    """Give a provider that calls `search(vector, input)`, which applies the input's filter and limit.

    A query that is a list of numbers is the vector. Text goes through `embed`.
    """

    async def provide(input: SearchInput, ctx: WorkerContext) -> SearchOutput:
        if isinstance(input.query.content, list):
            vectors: Sequence[Sequence[float]] = [input.query.content]
        elif embed is None:
            raise ContractError("This vector provider has no embed=, so its query must be a list of numbers.")
        else:
            vectors = await embed([_text(input)])
        [vector] = check_vectors(vectors, 1)
        return answer(input, checked(list[Candidate], await search(vector, input)))

    return provide


def create_hybrid_provider(
    providers: Mapping[str, SearchProvider],
    *,
    weights: Mapping[str, float] | None = None,
    candidate_limit: int | None = None,
    rrf_k: int | None = None,
) -> SearchProvider:
    """Give a provider that asks all `providers` at once and merges them by reciprocal rank fusion.

    Each is asked for `candidate_limit` candidates, with its name as the strategy, and weighs 1 unless
    `weights` says otherwise. If one fails, the others are cancelled and the search fails.

    A candidate scores the sum of `weight / (rrf_k + rank)`. Two are the same if their ids are or, without
    ids, their contents. A repeat in one list scores once, and takes up its rank. The output's `metadata`
    holds each provider's under its name. `candidate_limit` and `rrf_k` default to the configured 100 and 60.
    """
    branches, weights = dict(providers), dict(weights or {})
    if not branches:
        raise ConfigError("A hybrid provider needs at least one provider.")
    if not all(name in branches and 0 < weight < math.inf for name, weight in weights.items()):
        raise ConfigError(f"weights must map some of {list(branches)} to numbers above 0, not {weights}.")
    if candidate_limit is not None:
        LIMIT_RULE.check("candidate_limit", candidate_limit)
    if rrf_k is not None:
        whole(1).check("rrf_k", rrf_k)

    async def provide(input: SearchInput, ctx: WorkerContext) -> SearchOutput:
        config = ctx.services.config.retrieval.hybrid
        outputs = await _ask_all(branches, _widened(input, candidate_limit or config.candidate_limit), ctx)
        rankings = [output.candidates for output in outputs.values()]
        keys = [[_identity(candidate) for candidate in ranking] for ranking in rankings]
        first: dict[tuple[str, str], Candidate] = {}
        for ranked_keys, ranking in zip(keys, rankings, strict=True):
            for key, candidate in zip(ranked_keys, ranking, strict=True):
                first.setdefault(key, candidate)
        fused = reciprocal_rank_fusion(
            keys, k=rrf_k or config.rrf_k, weights=[weights.get(name, 1) for name in branches]
        )
        best = (replace(first[key], score=score) for key, score in fused[: input.limit])
        metadata = {name: output.metadata for name, output in outputs.items() if output.metadata is not None}
        return answer(input, best, metadata or None)

    return provide


def create_rerank_provider(
    provider: SearchProvider,
    *,
    rerank: Callable[[str, Sequence[Candidate]], Awaitable[Sequence[float]]],
    candidate_limit: int | None = None,
) -> SearchProvider:
    """Give a provider that asks `provider` for `candidate_limit` candidates and keeps those that score best.

    `rerank(text, candidates)` gives one score for each candidate, in order. Higher is better.
    """
    if candidate_limit is not None:
        LIMIT_RULE.check("candidate_limit", candidate_limit)

    async def provide(input: SearchInput, ctx: WorkerContext) -> SearchOutput:
        text = _text(input)
        wide = _widened(input, candidate_limit or ctx.services.config.retrieval.rerank.candidate_limit)
        first = await ask_provider(provider, wide, ctx)
        found = first.candidates
        output = await rerank(text, found) if found else []
        try:
            scored = [replace(each, score=float(score)) for each, score in zip(found, output, strict=True)]
        except (TypeError, ValueError):
            raise bad_output("something other than one rerank score for each candidate") from None
        scored = checked(list[Candidate], scored)  # before trimming, which could hide a NaN
        return answer(
            input, sorted(scored, key=lambda each: -(each.score or 0))[: input.limit], first.metadata
        )

    return provide


def answer(
    input: SearchInput, candidates: Iterable[Candidate], metadata: JsonObject | None = None
) -> SearchOutput:
    return SearchOutput(
        candidates=tuple(candidates), target=input.target, strategy=input.strategy, metadata=metadata
    )


def _text(input: SearchInput) -> str:
    if not isinstance(input.query.content, str) or not input.query.content.strip():
        raise ContractError(f"The strategy {input.strategy!r} needs query.content to be text, and not blank.")
    return input.query.content


def _widened(input: SearchInput, candidate_limit: int) -> SearchInput:
    return replace(input, limit=max(candidate_limit, input.limit or 0))


def _identity(candidate: Candidate) -> tuple[str, str]:
    # Not the source's ref: the passages of one file share it.
    return ("content", digest(candidate.content)) if candidate.id is None else ("id", candidate.id)


async def _ask_all(
    providers: Mapping[str, SearchProvider], input: SearchInput, ctx: WorkerContext
) -> dict[str, SearchOutput]:
    outputs: dict[str, SearchOutput] = {}
    errors: list[Exception] = []

    async def ask(name: str) -> None:
        try:
            outputs[name] = await ask_provider(providers[name], replace(input, strategy=name), ctx)
        except Exception as error:
            errors.append(error)
            group.cancel_scope.cancel()

    async with anyio.create_task_group() as group:
        for name in providers:
            group.start_soon(ask, name)
    if errors:
        raise errors[0]
    return {name: outputs[name] for name in providers}
