"""A RAG strategy made of three replaceable services: embed, retrieve and rank."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from ditto_trio._support.contract import Contract
from ditto_trio.contracts import Embedder, JsonObject
from ditto_trio.runtime import WorkerContext

from ._contracts import ContextError, ContextItem, SelectInput, decode
from ._select import Selector
from ._terms import text_of


@dataclass(frozen=True, slots=True, kw_only=True)
class RagCandidate(Contract):
    """An item that was retrieved. `score` and `metadata` are for the ranking service."""

    item: ContextItem
    score: float | None = None
    metadata: JsonObject | None = None


_Candidates = Sequence[RagCandidate]


def create_rag_strategy(
    *,
    retrieve: Callable[[SelectInput, Sequence[float] | None, WorkerContext], Awaitable[_Candidates]],
    embed: Embedder | None = None,
    rank: Callable[[SelectInput, _Candidates, WorkerContext], Awaitable[_Candidates]] | None = None,
) -> Selector:
    """Give a selector for `create_context_worker(rag=...)` that embeds the query, retrieves, and ranks.

    `retrieve(input, vector, ctx)` gets `None` for the vector if there is no `embed`. It and
    `rank(input, candidates, ctx)` give candidates, best first.
    """

    async def select(input: SelectInput, ctx: WorkerContext) -> list[ContextItem]:
        vector = None
        if embed is not None:
            if input.query is None:
                raise ContextError("The RAG strategy needs a query to embed.")
            vectors = await embed([text_of(input.query)])
            if len(vectors) != 1:
                raise ContextError(
                    f"embed gave {len(vectors)} vectors for one text.", code="INVALID_PROVIDER_OUTPUT"
                )
            vector = vectors[0]
        candidates = _checked("retrieve", await retrieve(input, vector, ctx))
        if rank is not None:
            candidates = _checked("rank", await rank(input, candidates, ctx))
        return [candidate.item for candidate in candidates]

    return select


def _checked(service: str, candidates: object) -> list[RagCandidate]:
    blame = f"{service} must give a list of RagCandidate. "
    return decode(list[RagCandidate], candidates, code="INVALID_PROVIDER_OUTPUT", blame=blame)
