"""What the MEMORY nodes take and give, and the ports behind them."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import InitVar, dataclass
from typing import TYPE_CHECKING, Literal, Protocol, TypeAlias

from ditto_trio._support.contract import Contract
from ditto_trio.contracts import (
    ABSENT,
    ContractError,
    DittoError,
    JsonObject,
    JsonValue,
    NodeResult,
    NodeType,
)

if TYPE_CHECKING:
    from ditto_trio.runtime import WorkerContext


class MemoryStoreError(DittoError):
    """A failure that a store wants its caller to see. Its code and message become the node's error."""

    code = "MEMORY_BACKEND_ERROR"


@dataclass(frozen=True, slots=True, kw_only=True)
class MemoryDraft(Contract):
    """A memory that is not stored yet. `key` is a name of your own to get it by."""

    content: JsonValue
    key: str | None = None
    metadata: JsonObject | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class MemoryItem(Contract):
    """A stored memory. The store chose its `id`."""

    id: str
    content: JsonValue
    key: str | None = None
    metadata: JsonObject | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class MemorySearchResult(Contract):
    """A memory that a search found. Scores compare only within one search, where higher is better."""

    memory: MemoryItem
    score: float | None = None
    metadata: JsonObject | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class MemoryUpdateEntry(Contract):
    """A change to one memory. What is left out stays; `metadata` is replaced whole; `None` is a content."""

    id: str
    content: JsonValue = ABSENT
    metadata: JsonObject | None = None
    # Named so that it is refused even where unknown keys are ignored, or the change would seem to be made.
    key: InitVar[object] = ABSENT

    def __post_init__(self, key: object) -> None:
        if key is not ABSENT:
            raise ContractError("key: unknown field in an update. A memory's key cannot be changed.")


@dataclass(frozen=True, slots=True, kw_only=True)
class OrderBy(Contract):
    """One field to sort a query by."""

    field: str
    direction: Literal["asc", "desc"] | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class GetInput(Contract):
    """The memories to get, by `ids`, by `keys`, or both."""

    ids: Sequence[str] | None = None
    keys: Sequence[str] | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class QueryInput(Contract):
    """One page of the memories that match `filter`. `cursor` is the previous page's `next_cursor`.

    A page's `next_cursor` marks a place in the order, so it stays good during writes and in other processes.
    A memory that exists throughout, and whose sort fields do not change, appears exactly once. One written
    meanwhile may or may not appear.

    `order_by` also knows the field `created`, which is the default order and breaks ties. Missing values come
    first, then booleans, numbers, and strings by code point.
    """

    filter: JsonObject | None = None
    limit: int | None = None
    cursor: str | None = None
    order_by: Sequence[OrderBy] | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class QueryOutput(Contract):
    """One page of memories. The last page has no `next_cursor`."""

    items: tuple[MemoryItem, ...]
    next_cursor: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class SearchInput(Contract):
    """A search for the memories that best match `query`, among those that match `filter`."""

    query: JsonValue
    strategy: str | None = None
    filter: JsonObject | None = None
    limit: int | None = None
    options: JsonObject | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class WriteInput(Contract):
    """New memories to store."""

    memories: Sequence[MemoryDraft]


@dataclass(frozen=True, slots=True, kw_only=True)
class UpdateInput(Contract):
    """Changes to memories that exist."""

    memories: Sequence[MemoryUpdateEntry]


@dataclass(frozen=True, slots=True, kw_only=True)
class DeleteInput(Contract):
    """The memories to remove."""

    ids: Sequence[str]


@dataclass(frozen=True, slots=True, kw_only=True)
class DeleteOutput(Contract):
    """The ids that this call removed."""

    deleted: tuple[str, ...]


class MemoryStore(Protocol):
    """The database behind a MEMORY worker, which checks every input first and always gives a limit.

    A store may also have `async def search(self, input: SearchInput) -> Sequence[MemorySearchResult]`.

    Each method gives the node's bare output. Raise `MemoryStoreError` for a failure that callers should see.
    """

    async def get(self, input: GetInput, /) -> Sequence[MemoryItem]:
        """Give the memories that have one of the ids or keys, in any order."""

    async def query(self, input: QueryInput, /) -> QueryOutput:
        """Give one page."""

    async def write(self, input: WriteInput, /) -> Sequence[MemoryItem]:
        """Store all the drafts or none, and give a memory for each, in order."""

    async def update(self, input: UpdateInput, /) -> Sequence[MemoryItem]:
        """Make all the changes or none, and give the changed memories, in order."""

    async def delete(self, input: DeleteInput, /) -> DeleteOutput:
        """Remove those of the memories that exist."""


MemorySearchProvider: TypeAlias = Callable[
    [SearchInput, "WorkerContext"], Awaitable[Sequence[MemorySearchResult]]
]
"""An async function that answers MEMORY.SEARCH in place of the store. It may call other nodes."""

_Items: TypeAlias = NodeResult[tuple[MemoryItem, ...]]
_Results: TypeAlias = NodeResult[tuple[MemorySearchResult, ...]]

GET = NodeType("MEMORY.GET", GetInput, _Items, idempotent=True, decodes_input=True)
"""Get memories by id or by key."""

QUERY = NodeType("MEMORY.QUERY", QueryInput, NodeResult[QueryOutput], idempotent=True, decodes_input=True)
"""List one page of the memories that match a filter."""

SEARCH = NodeType("MEMORY.SEARCH", SearchInput, _Results, idempotent=True, decodes_input=True)
"""Find the memories that best match a query."""

WRITE = NodeType("MEMORY.WRITE", WriteInput, _Items, decodes_input=True)
"""Store new memories, all or none."""

UPDATE = NodeType("MEMORY.UPDATE", UpdateInput, _Items, decodes_input=True)
"""Change memories that exist, all or none."""

DELETE = NodeType("MEMORY.DELETE", DeleteInput, NodeResult[DeleteOutput], decodes_input=True)
"""Remove memories."""
