"""What the CONTEXT nodes take and give."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias, TypeVar

from ditto_trio._support.contract import Contract
from ditto_trio.contracts import (
    ContractError,
    DittoError,
    JsonObject,
    JsonValue,
    Message,
    NodeType,
    Reference,
    from_json,
)

T = TypeVar("T")


class ContextError(DittoError):
    """A CONTEXT node or a state store refused a call. `code` says why."""

    code = "INVALID_INPUT"


@dataclass(frozen=True, slots=True, kw_only=True)
class ContextItem(Contract):
    """One entry of a working set. `metadata` holds the hints that SELECT and COMPRESS go by.

    SELECT and COMPRESS score an item by these keys of its metadata, or of a loaded message's. A flag counts
    only if it is exactly `True`.

    - `priority` and `relevance` add 100 and 10 times their value. SELECT adds 1000 times the share of the
      query's terms that the item holds.
    - `retrievable` takes 10 off in COMPRESS.
    - In SELECT for `"memory"`, `memoryCandidate`, `reusable` and `stable` add 500, 100 and 50. `private`, or
      `memoryEligible` set to `False`, keeps the item's whole group out, under every strategy.
    """

    id: str
    content: JsonValue
    source: Reference | None = None
    metadata: JsonObject | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Context(Contract):
    """The working set of a turn: items with unique ids, oldest first."""

    items: tuple[ContextItem, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class ContextIngress(Contract):
    """Another node's output on its way into a context."""

    id: str
    source_node: str
    content: JsonValue
    reference: Reference | None = None
    metadata: JsonObject | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class ContextScope(Contract):
    """The name of a stored context. Give at least one field; all three together are the key."""

    session_id: str | None = None
    turn_id: str | None = None
    invocation_id: str | None = None


ContextSource: TypeAlias = ContextItem | Message | Reference


@dataclass(frozen=True, slots=True, kw_only=True)
class LoadInput(Contract):
    """Make a context of `sources`. With a `scope` it is stored; a `scope` alone reads what was stored.

    A `ContextItem` among the sources stays as it is. A `Message` gets the id `message:<hash>`, with `:2`,
    `:3` and so on for a repeat, and has `role`, `name` and `messageMetadata` in its metadata. A `Reference`
    gets the id `reference:<hash>`, a reference part as its content, and itself as its `source`.
    """

    sources: Sequence[ContextSource] | None = None
    resolve_references: bool | None = None
    scope: ContextScope | None = None
    expected_version: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class UpdateInput(Contract):
    """Apply `remove_ids`, `add` and `ingress`, in that order, to a `context` or to a `scope`'s.

    `add` takes what `LoadInput.sources` does. A `ContextIngress` keeps its id and its content; its
    `reference` becomes the item's `source`, and `sourceNode` goes in the metadata.
    """

    context: Context | None = None
    remove_ids: Sequence[str] | None = None
    add: Sequence[ContextSource] | None = None
    ingress: Sequence[ContextIngress] | None = None
    scope: ContextScope | None = None
    expected_version: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class SelectStrategy(Contract):
    """Who ranks for SELECT. `corpus` goes with `"rag"`, `name` with `"provider"`, `options` with either."""

    kind: Literal["default", "rag", "provider"]
    corpus: str | Reference | None = None
    name: str | None = None
    options: JsonObject | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class SelectInput(Contract):
    """Choose what of a `context`, or of a `scope`'s, to show a model or to remember."""

    context: Context | None = None
    purpose: Literal["infer", "memory"]
    query: JsonValue = None
    limit: int | None = None
    max_tokens: int | None = None
    strategy: SelectStrategy | None = None
    scope: ContextScope | None = None
    expected_version: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class ContextSelection(Contract):
    """What SELECT chose."""

    purpose: Literal["infer", "memory"]
    context: Context
    selected_item_ids: tuple[str, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class CompressInput(Contract):
    """Shrink a `context`, or a `scope`'s, until it fits the budgets."""

    context: Context | None = None
    max_items: int | None = None
    max_tokens: int | None = None
    scope: ContextScope | None = None
    expected_version: str | None = None


def _lacks(field: str, input: object) -> bool:
    return (input.get(field) if isinstance(input, Mapping) else getattr(input, field, None)) is None


LOAD = NodeType(
    "CONTEXT.LOAD",
    LoadInput,
    Context,
    decodes_input=True,
    idempotent=lambda input: _lacks("scope", input) or _lacks("sources", input),
)
"""Make a context from messages, references and items, or read a stored one."""

SELECT = NodeType("CONTEXT.SELECT", SelectInput, ContextSelection, decodes_input=True, idempotent=True)
"""Choose items within a budget. It never changes a stored context."""

UPDATE = NodeType(
    "CONTEXT.UPDATE",
    UpdateInput,
    Context,
    decodes_input=True,
    idempotent=lambda input: _lacks("scope", input),
)
"""Remove and add items."""

COMPRESS = NodeType(
    "CONTEXT.COMPRESS",
    CompressInput,
    Context,
    decodes_input=True,
    idempotent=lambda input: _lacks("scope", input),
)
"""Drop the least valuable items until a context fits its budgets."""


def decode(type: type[T], data: object, *, code: str = "INVALID_INPUT", blame: str = "") -> T:
    """Give a checked deep copy of `data`, or raise a `ContextError` that starts with `blame`."""
    try:
        return from_json(type, data)
    except ContractError as error:
        raise ContextError(f"{blame}{error}", code=code) from None


def check_ids(context: Context, *, code: str = "INVALID_INPUT", blame: str = "") -> None:
    """Refuse a context with an empty or a repeated id."""
    seen = {""}
    for place, item in enumerate(context.items):
        if item.id in seen:
            raise ContextError(
                f"{blame}items[{place}] has the id {item.id!r}. Every item needs its own, non-empty id.",
                code=code,
            )
        seen.add(item.id)
