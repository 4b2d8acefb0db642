"""The types that several workers share."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from ditto_trio._support.contract import Contract, JsonObject, JsonValue

Embedder: TypeAlias = Callable[[Sequence[str]], Awaitable[Sequence[Sequence[float]]]]
"""An async function that gives one vector for each text, in order."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Reference(Contract):
    """A pointer to content that is stored elsewhere."""

    uri: str
    media_type: str | None = None
    digest: str | None = None


class _WithRoom(Contract):
    __slots__ = ("_done",)  # for _support/histories.py. It is no field, so it is never copied or compared.


@dataclass(frozen=True, slots=True, kw_only=True, weakref_slot=True)
class Message(_WithRoom):
    """One turn of a conversation.

    `content` is a string, any JSON value, or a list of parts: `{"type": "text", "text": ...}`,
    `{"type": "json", "data": ...}`, `{"type": "reference", "reference": ...}` and `Media`, beside which a
    bare string is text. `metadata` carries tool calls and whatever a model vendor needs back on the next
    turn; keep it with the message.
    """

    role: Literal["system", "user", "assistant", "tool"]
    content: JsonValue
    name: str | None = None
    metadata: JsonObject | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolCall(Contract):
    """A request to run a tool, as a model makes it and as a tool receives it."""

    id: str
    name: str
    arguments: JsonObject = field(default_factory=dict)


@dataclass(frozen=True, slots=True, kw_only=True)
class Usage(Contract):
    """The tokens that model calls used. A counter that nobody reported is `None`, never zero.

    Tokens that were read from a vendor's cache, or written to it, are part of `input_tokens`, and reasoning
    is part of `output_tokens`. `cost` is in US dollars. `estimated` marks counts that are partly our guess.
    """

    input_tokens: int | None = None
    output_tokens: int | None = None
    total_tokens: int | None = None
    reasoning_tokens: int | None = None
    cached_input_tokens: int | None = None
    cache_write_tokens: int | None = None
    cost: float | None = None
    estimated: bool | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class ErrorInfo(Contract):
    """A failure as data. `usage` is what a model's reply cost, if it came and was rejected."""

    code: str
    message: str
    retryable: bool | None = None
    usage: Usage | None = None
