"""Model and tool calls, in the words of OpenTelemetry's GenAI conventions. No content is ever recorded."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ditto_trio._support.contract import wire_name
from ditto_trio._support.dialects import VENDORS
from ditto_trio.runtime import StepRecord
from ditto_trio.workers import infer, interaction

MODEL_NODES = frozenset(
    node.name for node in (infer.SAMPLE, infer.TRAJECTORY, infer.REFLECT, infer.DELIBERATE)
)

_SETTINGS = {
    "gen_ai.request.max_tokens": "max_tokens",
    "gen_ai.request.seed": "seed",
    "gen_ai.request.stop_sequences": "stop",
    "gen_ai.request.temperature": "temperature",
    "gen_ai.request.top_k": "top_k",
    "gen_ai.request.top_p": "top_p",
}
_COUNTS = {
    "gen_ai.usage.input_tokens": "input_tokens",
    "gen_ai.usage.output_tokens": "output_tokens",
    "gen_ai.usage.cache_read.input_tokens": "cached_input_tokens",
    "gen_ai.usage.cache_creation.input_tokens": "cache_write_tokens",
    "gen_ai.usage.reasoning.output_tokens": "reasoning_tokens",
}


class Operation(NamedTuple):
    """`error` is the code of a tool's failure, which to the graph is only data."""

    name: str
    attributes: dict[str, Any]
    error: str | None = None


def operation_of(step: StepRecord) -> Operation | None:
    """Describe a step that has ended, if it called a model or a tool."""
    if not step.attempts:
        return None
    if step.node in MODEL_NODES:
        return _model_call(step.input, _get(step.output, "output"), _get(step.output, "error", "usage"))
    if step.node == interaction.TOOL.name:
        return _tool_call(step.input, step.output, "function")
    if step.node == interaction.MCP.name and _get(step.input, "operation") == "invoke":
        return _tool_call(step.input, _get(step.output, "result"), "extension")
    return None


def _model_call(request: object, reply: object, rejected_usage: object) -> Operation:
    # The reply knows best what was asked for: a default may have been filled in, or a fallback used.
    model = _get(reply, "requested_model") or _get(reply, "model") or _get(request, "model", "model")
    provider = _get(reply, "vendor") or _get(reply, "provider") or _get(request, "model", "provider")
    vendor = VENDORS.get(provider) if isinstance(provider, str) else None
    usage = _get(reply, "usage") or rejected_usage
    finish = _get(reply, "finish_reason")
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": (vendor and vendor.otel_name) or provider,
        "gen_ai.request.model": model,
        "gen_ai.output.type": None if _get(request, "output_schema") is None else "json",
        "gen_ai.response.model": _get(reply, "model"),
        "gen_ai.response.finish_reasons": finish and ["tool_call" if finish == "action_request" else finish],
        **{name: _get(request, "generation", field) for name, field in _SETTINGS.items()},
        **{name: _get(usage, field) for name, field in _COUNTS.items()},
    }
    return Operation(f"chat {model}" if model else "chat", attributes)


def _tool_call(request: object, result: object, kind: str) -> Operation:
    name, status = _get(request, "call", "name"), _get(result, "status")
    attributes = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": name,
        "gen_ai.tool.call.id": _get(request, "call", "id"),
        "gen_ai.tool.type": kind,
    }
    error = None if status in (None, "success", "cancelled") else _get(result, "error", "code") or status
    return Operation(f"execute_tool {name}" if name else "execute_tool", attributes, error)


def _get(value: Any, *path: str) -> Any:
    """Follow fields through contracts, or through the same data in wire shape."""
    for name in path:
        value = value.get(wire_name(name)) if isinstance(value, Mapping) else getattr(value, name, None)
    return value
