"""What RETRIEVAL.SEARCH takes and gives, and the port behind it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import TypeAlias, TypeVar

from ditto_trio._support.contract import Contract
from ditto_trio._support.rules import whole
from ditto_trio.contracts import (
    ContractError,
    DittoError,
    JsonObject,
    JsonValue,
    NodeResult,
    NodeType,
    from_json,
)
from ditto_trio.runtime import WorkerContext

T = TypeVar("T")

MAX_LIMIT = 10_000
LIMIT_RULE = whole(1, MAX_LIMIT)


class RetrievalError(DittoError):
    """A failure that the caller of a search should see. Its code and message become the node's error."""

    code = "RETRIEVAL_BACKEND_ERROR"


@dataclass(frozen=True, slots=True, kw_only=True)
class RetrievalQuery(Contract):
    """What to look for: usually text, or for a vector provider a ready vector."""

    content: JsonValue
    metadata: JsonObject | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class RetrievalTarget(Contract):
    """Where to look. `name` picks the providers; the other fields mean what those providers say."""

    name: str
    type: str | None = None
    namespace: str | None = None
    metadata: JsonObject | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class SearchInput(Contract):
    """A search of one target. A provider always gets it with a `strategy` and a `limit`."""

    query: RetrievalQuery
    target: RetrievalTarget
    strategy: str | None = None
    filter: JsonObject | None = None
    limit: int | None = None
    options: JsonObject | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class CandidateSource(Contract):
    """Where a candidate came from: a target's name, and a path, key or URL within it."""

    target: str | None = None
    ref: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Candidate(Contract):
    """One thing that a search found. Scores compare only within one search.

    `metadata` describes the thing, and `match_metadata` how this search matched it.
    """

    content: JsonValue
    id: str | None = None
    score: float | None = None
    source: CandidateSource | None = None
    metadata: JsonObject | None = None
    match_metadata: JsonObject | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class SearchOutput(Contract):
    """The candidates, best first, with the target and the strategy that gave them."""

    candidates: tuple[Candidate, ...]
    target: RetrievalTarget
    strategy: str | None = None
    metadata: JsonObject | None = None


SearchProvider: TypeAlias = Callable[[SearchInput, WorkerContext], Awaitable[SearchOutput]]
"""An async function that searches. It echoes its input's target, and keeps within the limit."""

SEARCH = NodeType(
    "RETRIEVAL.SEARCH", SearchInput, NodeResult[SearchOutput], idempotent=True, decodes_input=True
)
"""Search a registered target."""


async def ask_provider(provider: SearchProvider, input: SearchInput, ctx: WorkerContext) -> SearchOutput:
    """Run a provider on its own copy of `input`, and hold it to the port's rules."""
    output = checked(SearchOutput, await provider(from_json(SearchInput, input), ctx))
    if output.target != input.target or output.strategy not in (None, input.strategy):
        raise bad_output("another target or strategy than it was asked for")
    if len(output.candidates) > (input.limit or MAX_LIMIT):
        raise bad_output(f"more than the {input.limit} candidates asked for")
    return replace(output, strategy=input.strategy)


def checked(type: type[T], output: object, *, ignore_unknown: bool = False) -> T:
    """Give a copy of what a backend returned, if it has the right shape."""
    try:
        return from_json(type, output, ignore_unknown=ignore_unknown)
    except ContractError as error:
        raise bad_output(f"an output of the wrong shape ({error})") from None


def bad_output(what: str) -> RetrievalError:
    return RetrievalError(f"The search backend gave {what}.", code="RETRIEVAL_INVALID_BACKEND_OUTPUT")
