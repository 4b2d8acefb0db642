"""The types that every other package speaks in: messages, node types, results, errors, and their JSON."""

from ditto_trio._support.contract import ABSENT, JsonObject, JsonValue

from ._common import Embedder, ErrorInfo, Message, Reference, ToolCall, Usage
from ._errors import (
    ConfigError,
    ContractError,
    DittoError,
    GraphError,
    LoopLimitError,
    MissingExtraError,
    MisuseError,
    NoWorkerAvailableError,
    PermissionDeniedError,
    RunStoppedError,
    RuntimeClosedError,
    StepTimeoutError,
    TransportError,
)
from ._json import from_json, json_schema, to_json
from ._media import Media
from ._node import NodeResult, NodeType

__all__ = [
    "ABSENT",
    "ConfigError",
    "ContractError",
    "DittoError",
    "Embedder",
    "ErrorInfo",
    "GraphError",
    "JsonObject",
    "JsonValue",
    "LoopLimitError",
    "Media",
    "Message",
    "MissingExtraError",
    "MisuseError",
    "NoWorkerAvailableError",
    "NodeResult",
    "NodeType",
    "PermissionDeniedError",
    "Reference",
    "RunStoppedError",
    "RuntimeClosedError",
    "StepTimeoutError",
    "ToolCall",
    "TransportError",
    "Usage",
    "from_json",
    "json_schema",
    "to_json",
]
