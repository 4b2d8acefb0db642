"""What the vendors' requests have in common, and the conventions of a history.

A conversation sends the same messages and tools on every turn. So each is turned into a vendor's JSON once,
and a request is joined from those bytes.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import pydantic_core

from ditto_trio._support.canonical import dump_json
from ditto_trio._support.dialects import Dialect
from ditto_trio._support.histories import for_each_message
from ditto_trio._support.memo import Memo
from ditto_trio._support.messages import copy_of, media_in, text_of
from ditto_trio.contracts import JsonValue, Message, to_json

from .._checks import require
from .._contracts import ActionDescriptor, GenerationConfig

T = TypeVar("T")

_messages: Memo[tuple[object, JsonValue, JsonValue, Any]] = Memo()
_actions: Memo[tuple[object, JsonValue, bytes]] = Memo()


class Call(NamedTuple):
    """A model call, with every choice that depends on the dialect or the options already made."""

    model: str
    messages: Sequence[Message]
    actions: Sequence[ActionDescriptor]
    generation: GenerationConfig
    dialect: Dialect
    options: Mapping[str, JsonValue]
    stream: bool
    schema: JsonValue = None  # for the vendor's own schema field
    must_act: bool = False
    cache_prompt: bool = False
    forget_thinking: bool = False


class Request(NamedTuple):
    """A vendor's HTTP request. A field of the body that is `bytes` is JSON already."""

    path: str
    body: dict[str, Any]


def encode_messages(messages: Sequence[Message], encode: Callable[[Message], T]) -> list[T]:
    """Give `encode` of each message. It is called only for those that are new to it, or were changed."""

    def recall(message: Message) -> tuple[JsonValue, JsonValue, T]:
        known = _messages.get(message)
        if not (
            known and known[0] is encode and known[1] == message.content and known[2] == message.metadata
        ):
            copy = copy_of(message)  # to compare with next time
            known = _messages.keep(message, (encode, copy.content, copy.metadata, encode(copy)))
        return known[1:]

    return for_each_message(messages, encode, recall)


def encode_actions(
    actions: Iterable[ActionDescriptor], encode: Callable[[ActionDescriptor, JsonValue], JsonValue]
) -> bytes | None:
    """Give the JSON array of `encode` of each action and its schema, or None if there are no actions."""
    encoded = []
    for action in actions:
        known = _actions.get(action)
        if not (known and known[0] is encode and known[1] == action.input_schema):
            schema = to_json(action.input_schema)
            known = _actions.keep(action, (encode, schema, dump_json(encode(action, schema))))
        encoded.append(known[2])
    return array(encoded) if encoded else None


def items(values: Sequence[JsonValue]) -> bytes:
    """Give values as JSON with commas between, to be joined with others in one array."""
    return pydantic_core.to_json(values)[1:-1]


def array(pieces: Iterable[bytes]) -> bytes:
    """Join what `items` gave."""
    listed = list(filter(None, pieces)) or [b""]
    # The brackets are not put around the whole, which would copy a long history once more.
    listed[0] = b"[" + listed[0]
    listed[-1] += b"]"
    return b",".join(listed)


def alternating(pieces: Iterable[tuple[str, bytes]], field: str) -> bytes:
    """Join roles and their parts into a history whose roles alternate and whose turns are not empty."""
    turns: list[tuple[str, list[bytes]]] = []
    for role, parts in pieces:
        if parts and turns and turns[-1][0] == role:
            turns[-1][1].append(parts)
        elif parts:
            turns.append((role, [parts]))
    shape = b'{"role":"%%b","%b":[%%b]}' % field.encode()
    return array([shape % (role.encode(), b",".join(parts)) for role, parts in turns])


def body_text(body: Mapping[str, Any]) -> bytes:
    """Give the JSON of a request's body, without the fields that are None."""
    plain = {name: value for name, value in body.items() if not isinstance(value, bytes | None)}
    pieces = [dump_json(plain)[:-1]]
    for name, value in body.items():
        if isinstance(value, bytes):
            pieces += b'%b"%b":' % (b"," if plain or len(pieces) > 1 else b"", name.encode()), value
    return b"".join([*pieces, b"}"])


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


def is_empty_reply(message: Message) -> bool:
    """Say whether an assistant message has neither text nor calls."""
    text = message.content if isinstance(message.content, str) else text_of(to_json(message.content))
    return not note(message, "actionRequests") and (not text or text.isspace())


def reply_text(message: Message) -> str:
    """Give an assistant message's text. Some vendors refuse an empty one, and would on every later turn."""
    if is_empty_reply(message):
        return "(interrupted)" if note(message, "interrupted") else "(no reply)"
    return text_of(message.content)


def with_one_system_message(messages: Sequence[Message]) -> Sequence[Message]:
    """Merge the system messages that a history opens with, since many chat templates take only one."""
    leading = list(itertools.takewhile(lambda message: message.role == "system", messages))
    if len(leading) < 2:
        return messages
    contents = [to_json(message.content) for message in leading]
    if any(isinstance(c, list) and (media_in(c) or any(map(_has_cache_mark, c))) for c in contents):
        listed = [c if isinstance(c, list) else [{"type": "text", "text": text_of(c)}] for c in contents]
        merged: JsonValue = list(itertools.chain.from_iterable(listed))
    else:
        merged = "\n\n".join(map(text_of, contents))
    return [Message(role="system", content=merged), *messages[len(leading) :]]


def _has_cache_mark(part: JsonValue) -> bool:
    return isinstance(part, dict) and "cache_control" in part
