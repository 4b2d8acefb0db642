"""What the vendors' requests have in common: the history's conventions, and schemas in their dialects."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ditto_trio.contracts import JsonValue, Message

from .._checks import require
from .._text import is_part, text_of

_STRUCTURE = frozenset({"type", "enum", "const", "description", "title", "required", "$ref"})
_TYPING = frozenset({"type", "enum", "const", "$ref", "anyOf", "oneOf"})
_OPENING = frozenset({"patternProperties", "allOf"})


class Request(NamedTuple):
    """A vendor's HTTP request."""

    path: str
    headers: dict[str, str]
    body: dict[str, Any]


def present(**fields: JsonValue) -> dict[str, JsonValue]:
    """Give the fields that are not None."""
    return {name: value for name, value in fields.items() if value is not None}


def note(message: Message, key: str) -> JsonValue:
    """Give an entry of a message's metadata, or None."""
    return message.metadata.get(key) if message.metadata else None


def calls_of(message: Message) -> list[dict[str, JsonValue]]:
    """Give the actions that an assistant message asked for."""
    calls: list[dict[str, JsonValue]] = note(message, "actionRequests") or []
    shaped = isinstance(calls, list) and all(
        isinstance(call, dict) and isinstance(call.get("id"), str) and "name" in call for call in calls
    )
    require(shaped, "metadata.actionRequests must be a list of {id, name, arguments}")
    return calls


def answered_id(message: Message) -> str:
    """Give the id of the call that a tool message answers."""
    id: str = note(message, "actionRequestId")
    require(
        isinstance(id, str), "a tool message needs metadata.actionRequestId, the id of the call it answers"
    )
    return id


def replay_of(message: Message, kind: str) -> JsonValue:
    """Give what this kind of vendor wants back with an assistant message, or None."""
    replay = note(message, "replay")
    return replay.get(kind) if isinstance(replay, dict) else None


def acceptable(messages: Sequence[Message]) -> Iterator[Message]:
    """Give a history with interrupted replies in a form that every vendor takes."""
    for message in messages:
        if note(message, "interrupted") and not text_of(message.content).strip() and not calls_of(message):
            yield replace(message, content="(interrupted)")
        else:
            yield message
    # Left last, it would be a prefill, which many models refuse.
    if messages[-1].role == "assistant" and note(messages[-1], "interrupted"):
        yield Message(role="user", content="Continue.")


def native_parts(
    content: JsonValue, is_native: Callable[[dict[str, Any]], bool], text_part: Callable[[str], JsonValue]
) -> list[JsonValue] | None:
    """Give content as a vendor's parts, if it holds any of theirs, such as an image."""
    if not isinstance(content, list) or all(map(is_part, content)):
        return None
    if not all(is_part(part) or (isinstance(part, dict) and is_native(part)) for part in content):
        return None
    return [text_part(text_of([part])) if is_part(part) else part for part in content]


def add_turn(turns: list[dict[str, Any]], role: str, field: str, parts: list[JsonValue]) -> None:
    """Append to a history whose roles must alternate and whose turns must not be empty."""
    if turns and turns[-1]["role"] == role:
        turns[-1][field].extend(parts)
    elif parts:
        turns.append({"role": role, field: list(parts)})


def closed_schema(schema: JsonValue, *, keep: Collection[str] = (), all_required: bool = False) -> JsonValue:
    """Give a schema as constrained decoding needs it, or None if that would rule out answers that it wants.

    Objects take no other keys, and limits other than `keep` are left for the check of the reply.
    """

    def close(node: JsonValue) -> JsonValue:
        if not isinstance(node, dict) or not node.keys() & _TYPING:
            raise ValueError("any value")
        if "$ref" in node and "$defs" not in node:
            return {"$ref": node["$ref"]}
        closed = {key: value for key, value in node.items() if key in _STRUCTURE or key in keep}
        if arms := node.get("anyOf") or node.get("oneOf"):
            closed["anyOf"] = [close(arm) for arm in arms]
        if "$defs" in node:
            closed["$defs"] = {name: close(child) for name, child in node["$defs"].items()}
        if "array" in node.get("type", ""):
            closed["items"] = close(node.get("items"))
        if "object" in node.get("type", ""):
            properties = node.get("properties")
            if not properties or node.get("additionalProperties") or node.keys() & _OPENING:
                raise ValueError("an open mapping")
            closed["properties"] = {name: close(child) for name, child in properties.items()}
            closed["additionalProperties"] = False
            if all_required:
                # In place of a field that has a default, the model can write that default.
                optional = properties.keys() - node.get("required", ())
                if any("default" not in properties[name] for name in optional):
                    raise ValueError("an optional field")
                closed["required"] = list(properties)
        return closed

    try:
        return None if "definitions" in schema else close(schema)
    except ValueError:
        return None
