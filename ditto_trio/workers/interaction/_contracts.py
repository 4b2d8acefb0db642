"""The four INTERACTION nodes, with their inputs, outputs and errors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeAlias

from ditto_trio._support.contract import Contract
from ditto_trio._support.nulls import MayBeNull
from ditto_trio.contracts import (
    DittoError,
    ErrorInfo,
    JsonObject,
    JsonValue,
    Message,
    NodeType,
    Reference,
    ToolCall,
)

Status: TypeAlias = Literal["success", "failed", "cancelled", "timeout", "unknown"]


class InteractionError(DittoError):
    """A call names no registered tool or server, or a tool, a server or a sink broke its contract.

    The codes are UNKNOWN_TOOL, UNKNOWN_MCP_SERVER, MCP_UNAVAILABLE, MCP_DISCOVERY_LIMIT and INVALID_RESULT.
    """

    code = "INVALID_RESULT"


class ToolError(DittoError):
    """Raise this in a tool to give a failed result. The model reads the message, so say what to do."""

    code = "TOOL_ERROR"

    def __init__(self, message: str, *, code: str | None = None, retryable: bool | None = None) -> None:
        super().__init__(message, code=code)
        self.retryable = retryable


class _Result(MayBeNull):
    """A success may be null, which JSON must then spell out."""

    __slots__ = ()

    def _null_field(self: Any) -> str | None:
        empty = self.content is None and self.structured_content is None and self.references is None
        return "content" if empty and self.status == "success" else None


class _WrittenResult(_Result):
    """Tells `content=None`, which is a value, from a result in which the content was forgotten."""

    __slots__ = ("_has_content",)
    _has_content: bool

    def __new__(cls, **fields: object) -> Self:
        self = super().__new__(cls)
        object.__setattr__(self, "_has_content", "content" in fields or "structured_content" in fields)
        return self

    def _null_field(self) -> str | None:
        return super()._null_field() if getattr(self, "_has_content", True) else None


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolResult(_WrittenResult):
    """What a tool gives when a plain value is not enough.

    A success needs `content` or `structured_content`, which may be `None`, or `references`. Any other status
    needs `error`.
    """

    status: Status = "success"
    content: JsonValue = None
    structured_content: JsonValue = None
    references: Sequence[Reference] | None = None
    error: ErrorInfo | None = None
    metadata: JsonObject | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class ExternalResult(_Result):
    """The outcome of one call. `source` is the tool's name, or `<server>:<tool>` for MCP."""

    call_id: str
    source: str
    status: Status
    content: JsonValue = None
    structured_content: JsonValue = None
    references: tuple[Reference, ...] | None = None
    error: ErrorInfo | None = None
    metadata: JsonObject | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Observation(Contract):
    """An `ExternalResult` whose content has become a tool message."""

    call_id: str
    source: str
    status: Status
    message: Message
    structured_content: JsonValue = None
    references: tuple[Reference, ...] | None = None
    error: ErrorInfo | None = None
    metadata: JsonObject | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolInput(Contract):
    """The input of `TOOL`. With `max_chars`, a longer result is cut before it is stored or sent."""

    call: ToolCall
    max_chars: int | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class ObserveInput(Contract):
    """The input of `OBSERVE`."""

    result: ExternalResult


@dataclass(frozen=True, slots=True, kw_only=True)
class McpInput(Contract):
    """The input of `MCP`. `"invoke"` needs `server` and `call`; `"discover"` with no server visits all."""

    operation: Literal["discover", "invoke"]
    server: str | None = None
    call: ToolCall | None = None
    max_chars: int | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class McpCapability(Contract):
    """A tool that an MCP server offers."""

    server: str
    name: str
    description: str | None = None
    input_schema: JsonObject | None = None
    output_schema: JsonObject | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class McpOutput(Contract):
    """The output of `MCP`: `capabilities` after `"discover"`, and `result` after `"invoke"`."""

    operation: Literal["discover", "invoke"]
    capabilities: tuple[McpCapability, ...] | None = None
    result: ExternalResult | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Artifact(Contract):
    """A named file or object that goes with an output."""

    name: str
    reference: Reference


@dataclass(frozen=True, slots=True, kw_only=True)
class OutputInput(Contract):
    """The input of `OUTPUT`. A sink can use `delivery_id` to recognise a repeat."""

    delivery_id: str
    message: Message
    artifacts: Sequence[Artifact] | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class OutputReceipt(Contract):
    """A sink's answer. A status other than `"accepted"` needs `error`."""

    delivery_id: str
    status: Literal["accepted", "rejected", "unknown"]
    artifacts: tuple[Artifact, ...] | None = None
    error: ErrorInfo | None = None
    metadata: JsonObject | None = None


def _only_discovers(input: Any) -> bool:
    operation = input.get("operation") if isinstance(input, Mapping) else getattr(input, "operation", None)
    return operation == "discover"


TOOL = NodeType("INTERACTION.ACT.TOOL", ToolInput, ExternalResult, decodes_input=True)
"""Run a registered tool."""

MCP = NodeType("INTERACTION.ACT.MCP", McpInput, McpOutput, decodes_input=True, idempotent=_only_discovers)
"""List the tools of MCP servers, or call one."""

OBSERVE = NodeType("INTERACTION.OBSERVE", ObserveInput, Observation, decodes_input=True, idempotent=True)
"""Turn the result of a call into a message for a model."""

OUTPUT = NodeType("INTERACTION.OUTPUT", OutputInput, OutputReceipt, decodes_input=True)
"""Hand a final message to the application's sink."""
