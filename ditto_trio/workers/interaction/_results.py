"""The rules for what comes back from outside, and the two nodes that only apply them."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Protocol

from ditto_trio._support.nulls import null_field
from ditto_trio._support.text import well_formed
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
from ._rendering import MAX_RESULT_CHARS, as_parts, is_parts, render, with_media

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


def conclude(
    result: ToolResult, call: ToolCall, source: str, max_chars: int | None, ctx: WorkerContext
) -> ExternalResult:
    """Check what a tool or a server gave, put it in JSON form, and say which call it answers.

    A result that is in doubt, or cannot be read, makes the step unknown, so that nothing repeats the call.
    """
    try:
        if not isinstance(result, ToolResult):
            raise ContractError(f"It must be a ToolResult, not {type(result).__name__}.")
        content, structured = _rendered(result, max_chars, drop_repeat=False)
        if content is not None or structured is not None:
            result = replace(result, content=content, structured_content=structured)
        if result.metadata is not None:
            result = replace(result, metadata=render(None, result.metadata, None)[1])
        plain = {**well_formed(to_json(result)), "callId": call.id, "source": source}
        _require_content(plain)
        external = _checked(from_json(ExternalResult, plain))
    except ContractError as error:
        ctx.mark_unknown()
        raise InteractionError(f"{source} ran, but its result is invalid. {error}") from None
    if external.status == "unknown":
        ctx.mark_unknown()
    return external


async def observe(input: ObserveInput, ctx: WorkerContext) -> Observation:
    """Handle OBSERVE."""
    result = from_json(ObserveInput, input).result
    _require_content(input["result"] if isinstance(input, Mapping) else input.result)
    return observation_of(result)


def observation_of(result: ExternalResult, *, max_chars: int | None = MAX_RESULT_CHARS) -> Observation:
    """Give a result's error, content, structured content and references, in that order, as one message.

    Content past `max_chars` is cut, and the message says so.
    """
    result = _checked(result)
    content, structured = _rendered(result, max_chars, drop_repeat=True)
    parts: list[JsonValue] = []
    if result.error and result.status != "success":
        parts.append(
            {"type": "text", "text": f"{result.status}: {result.error.code}: {result.error.message}"}
        )
    if (edit := (result.metadata or {}).get("editedArguments")) is not None:
        told = f"The approver changed the arguments to {json.dumps(edit, ensure_ascii=False)}."
        parts.append({"type": "text", "text": told})
    parts += map(with_media, as_parts(content))
    if null_field(result) or structured is not None:
        parts.append({"type": "json", "data": structured})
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


def _rendered(
    result: ToolResult | ExternalResult, max_chars: int | None, *, drop_repeat: bool
) -> tuple[JsonValue, JsonValue]:
    content, structured = result.content, result.structured_content
    rendered = render(content, structured, max_chars)
    was_cut = structured is not None and rendered[1] is None
    if structured is not None and (was_cut or drop_repeat) and _says_the_same(content, structured):
        return render(content, None, max_chars)
    return rendered


def _says_the_same(content: JsonValue, structured: JsonValue) -> bool:
    """Say whether the text only repeats the structured content, as MCP asks its servers to do."""
    if not is_parts(content):
        return False
    texts = [part.get("text") for part in content if part["type"] == "text"]
    # Servers wrap a value that is no object under one key, and may give each item of a list its own text.
    wraps = (
        isinstance(structured, dict) and len(structured) == 1 and structured.keys() <= {"result", "content"}
    )
    value = next(iter(structured.values())) if wraps else structured
    readings = [[structured], [value], value] if isinstance(value, list) else [[structured], [value]]
    return bool(texts) and any(
        len(texts) == len(items) and all(map(_spells, texts, items)) for items in readings
    )


def _spells(text: Any, value: JsonValue) -> bool:
    try:
        return bool(text == value or json.loads(text) == value)
    except (ValueError, TypeError, RecursionError):
        return False


def _require_content(result: object) -> None:
    """Refuse a success in wire shape that has no content at all. Null is a content."""
    if not isinstance(result, Mapping) or result["status"] != "success":
        return
    if not ("content" in result or "structuredContent" in result or result.get("references") is not None):
        raise ContractError("A success needs content, structuredContent or references.")


def _checked(result: ExternalResult) -> ExternalResult:
    require_text(result.call_id, "callId")
    require_text(result.source, "source")
    error = _checked_error(result.error, needed=result.status != "success")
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
