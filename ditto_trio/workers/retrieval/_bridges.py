"""Joining RETRIEVAL to CONTEXT and MEMORY. A bridge goes through the router, so it works remotely too."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from ditto_trio._support.canonical import digest
from ditto_trio.contracts import ConfigError, ContractError, Reference, from_json
from ditto_trio.runtime import WorkerContext
from ditto_trio.workers import context, memory

from ._contracts import (
    MAX_LIMIT,
    SEARCH,
    Candidate,
    CandidateSource,
    RetrievalQuery,
    RetrievalTarget,
    SearchInput,
    SearchOutput,
    SearchProvider,
    bad_output,
    checked,
)
from ._providers import answer

# A corpus must not be able to protect its passages, give them a role, or tie them to a tool call.
_RESERVED_HINTS = frozenset({*context.PROTECTING_HINTS, "role", "messageRole", "messageMetadata", "callId"})


def create_context_bridge(
    *, target: str | RetrievalTarget | None = None, worker_id: str | None = None
) -> context.Selector:
    """Give a strategy for `create_context_worker(rag=...)` that asks RETRIEVAL.SEARCH.

    A request's `corpus` replaces the name of `target`. Of its strategy's `options`, `"strategy"` and
    `"filter"` become those fields of the search, and the rest its options.

    An item has the candidate's `source.ref` as its source, and its metadata and `score`. Keys that would
    protect it, give it a role or tie it to a tool call are left out.
    """
    default = None if target is None else _as_target(target)

    async def select(input: context.SelectInput, ctx: WorkerContext) -> list[context.ContextItem]:
        strategy = input.strategy or context.SelectStrategy(kind="rag")
        corpus = strategy.corpus.uri if isinstance(strategy.corpus, Reference) else strategy.corpus
        where = default if corpus is None else replace(default or _as_target(corpus), name=corpus)
        if where is None or input.query is None:
            raise context.ContextError(
                "The RAG strategy needs a query, and a corpus or the bridge's target=."
            )
        if input.limit == 0:
            return []
        options = dict(strategy.options or {})
        request = SearchInput(
            query=RetrievalQuery(content=input.query),
            target=where,
            strategy=options.pop("strategy", None),
            filter=options.pop("filter", None),
            limit=input.limit and min(input.limit, MAX_LIMIT),
            options=options or None,
        )
        found = (await ctx.invoke(SEARCH, request, worker_id=worker_id)).unwrap()
        return [_context_item(candidate, where) for candidate in found.candidates]

    return select


def _context_item(candidate: Candidate, target: RetrievalTarget) -> context.ContextItem:
    metadata = {key: value for key, value in (candidate.metadata or {}).items() if key not in _RESERVED_HINTS}
    if candidate.score is not None:
        metadata["score"] = candidate.score
    ref = candidate.source.ref if candidate.source else None
    return context.ContextItem(
        id=f"retrieval:{target.name}:{candidate.id or digest(candidate.content)}",
        content=candidate.content,
        source=Reference(uri=ref) if ref else None,
        metadata={**metadata, "sourceType": "retrieval"},
    )


def create_memory_bridge(
    *, target: str | RetrievalTarget, worker_id: str | None = None
) -> memory.MemorySearchProvider:
    """Give a function for `create_memory_worker(search=...)` that asks RETRIEVAL.SEARCH.

    Every candidate must have the id of its memory. Its source's `ref` becomes the memory's key. The
    TypeScript runtime's candidates, whose `content` is the whole memory and whose `ref` is its id, work too.

    Strategy, filter, limit and options pass through. A candidate's `match_metadata` becomes the hit's
    metadata.
    """
    where = _as_target(target)

    async def search(input: memory.SearchInput, ctx: WorkerContext) -> list[memory.MemorySearchResult]:
        request = SearchInput(
            query=RetrievalQuery(content=input.query),
            target=where,
            strategy=input.strategy,
            filter=input.filter,
            limit=input.limit,
            options=input.options,
        )
        found = (await ctx.invoke(SEARCH, request, worker_id=worker_id)).unwrap()
        return [_memory_result(candidate) for candidate in found.candidates]

    return search


def _memory_result(candidate: Candidate) -> memory.MemorySearchResult:
    ref = candidate.source.ref if candidate.source else None
    if _holds_whole_memory(candidate, ref):
        item = checked(memory.MemoryItem, candidate.content, ignore_unknown=True)
        return memory.MemorySearchResult(memory=item, score=candidate.score, metadata=candidate.metadata)
    if not candidate.id:
        raise bad_output("a candidate without an id, which cannot stand for a memory")
    item = memory.MemoryItem(id=candidate.id, key=ref, content=candidate.content, metadata=candidate.metadata)
    return memory.MemorySearchResult(memory=item, score=candidate.score, metadata=candidate.match_metadata)


def _holds_whole_memory(candidate: Candidate, ref: str | None) -> bool:
    content = candidate.content
    if not (isinstance(content, dict) and "content" in content and isinstance(content.get("id"), str)):
        return False
    if candidate.source is not None:
        return ref == content["id"] and candidate.id in (None, ref)
    return candidate.id == content["id"] and content.keys() <= {"id", "key", "content", "metadata"}


def create_memory_provider(
    search: Callable[[memory.SearchInput], Awaitable[Sequence[memory.MemorySearchResult]]],
    *,
    strategy: str | None = None,
) -> SearchProvider:
    """Give a provider that uses a memory store as its corpus: pass the store's `search` method.

    `strategy` is the store's own, such as `"vector"`; `None` is the store's default.
    """
    if not callable(search):
        raise ConfigError("create_memory_provider takes a store's search method, as in store.search.")

    async def provide(input: SearchInput, ctx: WorkerContext) -> SearchOutput:
        if input.target.namespace is not None:
            # Ignoring it would show one tenant another's memories.
            raise ContractError("A memory store has no namespaces. Use a filter on the memories' metadata.")
        request = memory.SearchInput(
            query=input.query.content,
            strategy=strategy,
            filter=input.filter,
            limit=input.limit,
            options=input.options,
        )
        candidates = (
            Candidate(
                id=result.memory.id,
                content=result.memory.content,
                score=result.score,
                source=CandidateSource(target=input.target.name, ref=result.memory.key),
                metadata=result.memory.metadata,
                match_metadata=result.metadata,
            )
            for result in await search(request)
        )
        return answer(input, candidates)

    return provide


def _as_target(target: str | RetrievalTarget) -> RetrievalTarget:
    return RetrievalTarget(name=target) if isinstance(target, str) else from_json(RetrievalTarget, target)
