"""The rules for what comes back from outside, and the two nodes that only apply them."""

import re
from dataclasses import replace
from typing import Protocol

from ditto_trio.contracts import (
    ContractError,
    ErrorInfo,
    JsonValue,
    Message,
    ToolCall,
    from_json,
    to_json,
)
from ditto_trio.runtime import WorkerContext

from ._contracts import (
    ExternalResult,
    InteractionError,
    Observation,
    ObserveInput,
    OutputInput,
    OutputReceipt,
    ToolResult,
)

_MESSAGE_LIMIT = 512


class OutputSink(Protocol):
    """Where `OUTPUT` delivers. The worker neither retries a delivery nor drops a repeated one."""

    async def deliver(self, input: OutputInput, ctx: WorkerContext) -> OutputReceipt:
        """Deliver the message, and give a receipt with the same `delivery_id`."""
        ...


def failure(code: str, message: str, *, retryable: bool | None = None) -> ToolResult:
    """Give a failed result."""
    return ToolResult(status="failed", error=ErrorInfo(code=code, message=message, retryable=retryable))


def require_text(value: str, field: str) -> None:
    """Refuse a blank id or name."""
    if not value.strip():
        raise ContractError(f"{field} must not be blank.")


def stamp(result: ToolResult, call: ToolCall, source: str) -> ExternalResult:
    """Check what a tool or a server gave, and say which call it answers."""
    try:
        if not isinstance(result, ToolResult):
            raise ContractError(f"It must be a ToolResult, not {type(result).__name__}.")
        return _checked(from_json(ExternalResult, {**to_json(result), "callId": call.id, "source": source}))
    except ContractError as error:
        raise InteractionError(f"{source} ran, but its result is invalid. {error}") from None


async def observe(input: ObserveInput, ctx: WorkerContext) -> Observation:
    """Handle OBSERVE."""
    return observation_of(from_json(ObserveInput, input).result)


def observation_of(result: ExternalResult) -> Observation:
    """Give a result's error, content, structured content and references, in that order, as one message."""
    result = _checked(result)
    parts: list[JsonValue] = []
    if result.error and result.status != "success":
        parts.append(
            {"type": "text", "text": f"{result.status}: {result.error.code}: {result.error.message}"}
        )
    parts += _as_parts(result.content)
    if result.structured_content is not None:
        parts.append({"type": "json", "data": result.structured_content})
    parts += [{"type": "reference", "reference": to_json(each)} for each in result.references or ()]
    lone_text = len(parts) == 1 and parts[0]["type"] == "text" and isinstance(parts[0].get("text"), str)
    return Observation(
        call_id=result.call_id,
        source=result.source,
        status=result.status,
        message=Message(role="tool", name=result.source, content=parts[0]["text"] if lone_text else parts),
        structured_content=result.structured_content,
        references=result.references,
        error=result.error,
        metadata=result.metadata,
    )


async def deliver(sink: OutputSink, input: OutputInput, ctx: WorkerContext) -> OutputReceipt:
    """Handle OUTPUT."""
    input = from_json(OutputInput, input)
    require_text(input.delivery_id, "deliveryId")
    answer = await sink.deliver(input, ctx)
    try:
        receipt = from_json(OutputReceipt, answer)
        if receipt.delivery_id != input.delivery_id:
            raise ContractError(f"Its deliveryId is {receipt.delivery_id!r}.")
        return replace(receipt, error=_checked_error(receipt.error, needed=receipt.status != "accepted"))
    except ContractError as error:
        message = f"{input.delivery_id!r} may have been delivered, but the sink's receipt is invalid. {error}"
        raise InteractionError(message) from None


def _as_parts(content: JsonValue) -> list[JsonValue]:
    if content is None:
        return []
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if isinstance(content, list) and all(isinstance(item, dict) and "type" in item for item in content):
        return content
    return [{"type": "json", "data": content}]


def _checked(result: ExternalResult) -> ExternalResult:
    require_text(result.call_id, "callId")
    require_text(result.source, "source")
    succeeded = result.status == "success"
    if (
        succeeded
        and result.content is None
        and result.structured_content is None
        and result.references is None
    ):
        raise ContractError("A success needs content, structuredContent or references.")
    error = _checked_error(result.error, needed=not succeeded)
    return result if error is None else replace(result, error=error)


def _checked_error(error: ErrorInfo | None, *, needed: bool) -> ErrorInfo | None:
    if error is None:
        if needed:
            raise ContractError("A status other than success or accepted needs an error.")
        return None
    if not re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", error.code):
        raise ContractError("error.code must be 1 to 64 letters, digits, '_', '.' or '-'.")
    # Mended, not refused: the effect has happened, and its report must not be lost to a line break.
    message = re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", error.message).strip()
    require_text(message, "error.message")
    clipped = message if len(message) <= _MESSAGE_LIMIT else message[: _MESSAGE_LIMIT - 3] + "..."
    return replace(error, message=clipped)
