"""A message's content: as text that a model reads or writes, as parts, and as a number of tokens."""

import dataclasses
import json
import math
import re
from collections.abc import Mapping

from ditto_trio.contracts import JsonValue, Media, Message, from_json, to_json

from .memo import Memo
from .text import well_formed

# Vendors scale an image down, to about this many tokens at most. A long document can be more.
MEDIA_TOKENS = 1600

_ROLES = ("system", "user", "assistant", "tool")
_PART_FIELDS = {"text": "text", "json": "data", "reference": "reference"}
# A vendor's own part for media: its type, and the fields of which it has one.
_VENDOR_MEDIA = {
    "image_url": ("image_url",),
    "video_url": ("video_url",),
    "input_audio": ("input_audio",),
    "file": ("file",),
    "input_image": ("image_url", "file_id"),
    "input_file": ("file_data", "file_url", "file_id"),
    "image": ("source",),
    "document": ("source",),
}
_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)

_encode = json.JSONEncoder(ensure_ascii=False).encode
_checked: Memo[Message] = Memo()


def json_text(value: JsonValue) -> str:
    """Give plain JSON data as a model should read it."""
    return _encode(value)


def checked_message(message: object) -> Message:
    """Give a valid message of plain, well-formed data that shares nothing mutable with the given one.

    The same object gives the same result, at next to no cost, for as long as neither has been changed.
    """
    if not isinstance(message, Message):
        return from_json(Message, well_formed(to_json(message)))
    content, metadata = message.content, message.metadata
    bare = metadata is None and message.name is None and message.role in _ROLES
    if bare and type(content) is str and content.isascii():
        return message  # nothing in it can change
    known = _checked.get(message)
    if known is not None and known.content == content and known.metadata == metadata:
        return known
    copy = copy_of(message)
    usual = isinstance(copy.name, str | None) and isinstance(copy.metadata, dict | None)
    return _checked.keep(message, copy if usual and copy.role in _ROLES else from_json(Message, copy))


def copy_of(message: Message) -> Message:
    """Give a message of plain, well-formed data. Text is shared, which makes comparing the two quick."""

    def plain(value: object) -> JsonValue:
        if value is None:
            return None
        mended = well_formed(value if type(value) is str else to_json(value))
        return value if type(value) is str and mended == value else mended

    content, name, metadata = map(plain, (message.content, message.name, message.metadata))
    return Message(role=message.role, content=content, name=name, metadata=metadata)


def is_part(part: JsonValue) -> bool:
    """Say whether this is a text, JSON or reference part, and not data that looks like one."""
    kind = part.get("type") if isinstance(part, dict) and len(part) == 2 else None
    return isinstance(kind, str) and _PART_FIELDS.get(kind) in part


def is_media(part: JsonValue) -> bool:
    """Say whether this is a `Media`, the part that one is stored as, or a vendor's own part for media."""
    if not isinstance(part, dict):
        return isinstance(part, Media)
    kind = part.get("type")
    if not isinstance(kind, str):
        return isinstance(part.get("inlineData") or part.get("fileData"), dict)
    if kind == "media":
        named = isinstance(part.get("data" if "mediaType" in part and "url" not in part else "url"), str)
        return named and part.keys() <= {"type", "mediaType", "data", "url", "name"}
    # Data may use the same words, as in {"type": "file", "file": "notes.txt"}.
    shape = str if kind in ("input_image", "input_file") else dict
    return any(isinstance(part.get(field), shape) for field in _VENDOR_MEDIA.get(kind, ()))


def media_in(content: JsonValue) -> list[JsonValue]:
    """Give the media parts of a message's content."""
    return list(filter(is_media, content if isinstance(content, list | tuple) else [content]))


def placeholder(media: Mapping[str, JsonValue]) -> str:
    """Give the few words that stand for a media part where it cannot be shown."""
    return f"[{' '.join(filter(None, [media.get('mediaType', 'media'), media.get('name')]))}]"


def content_of(value: object) -> list[JsonValue] | None:
    """Give a value that holds `Media` objects, at any depth, as message parts. Give None if it holds none."""
    found: list[Media] = []

    def lift(item: object) -> object:
        if isinstance(item, Media):
            found.append(item)
            return placeholder(item)
        if isinstance(item, list | tuple):
            return [lift(child) for child in item]
        if isinstance(item, Mapping):
            return {key: lift(child) for key, child in item.items()}
        if dataclasses.is_dataclass(item) and not isinstance(item, type):
            return {field.name: lift(getattr(item, field.name)) for field in dataclasses.fields(item)}
        return lift(dict(item)) if hasattr(type(item), "model_fields") else item  # type: ignore[call-overload]

    items = list(value) if isinstance(value, list | tuple) else [value]
    in_order = all(isinstance(item, str | Media) or is_part(item) for item in items)
    try:
        rest = lift(value)
    except RecursionError:
        return None
    if not found:
        return None
    parts = items if in_order else [{"type": "json", "data": rest}, *found]
    return [{"type": "text", "text": part} if isinstance(part, str) else to_json(part) for part in parts]


def lift_media(data: JsonValue) -> tuple[JsonValue, list[JsonValue]]:
    """Give plain JSON data with a placeholder for each media part, at any depth, and those parts."""
    found = []

    def lift(item: JsonValue) -> JsonValue:
        if is_media(item):
            found.append(item)
            return placeholder(item)
        if isinstance(item, dict):
            return {key: lift(child) for key, child in item.items()}
        return [lift(child) for child in item] if isinstance(item, list) else item

    return lift(data), found


def without_media(content: JsonValue) -> tuple[JsonValue, int]:
    """Give content with a placeholder for each media part, and the number of those."""
    if isinstance(content, str) or not (media := media_in(content)):
        return content, 0
    return text_of(content), len(media)


def text_of(content: JsonValue) -> str:
    """Give any content as text: a string as it is, parts one to a line, and other data as JSON."""
    if isinstance(content, str):
        return content
    if is_media(content):
        return placeholder(content)
    if isinstance(content, list | tuple) and content and (all(map(is_part, content)) or media_in(content)):
        return "\n".join(map(text_of_part, content))
    return "" if content is None else json_text(content)


def text_of_part(part: JsonValue) -> str:
    """Give one item of a list of parts as text."""
    if not is_part(part):
        return text_of(part)
    value = part[_PART_FIELDS[part["type"]]]
    return text_of(value) if part["type"] == "text" else json_text(value)


def estimate_tokens(message: Message) -> int:
    """Guess a message's size: a token for four bytes of its text and calls, and a fixed sum for media."""
    content, media = without_media(message.content)
    text = text_of(content)
    if message.metadata and (calls := message.metadata.get("actionRequests")):
        text += json_text(calls)
    size = len(text) if text.isascii() else len(text.encode(errors="replace"))
    return math.ceil(size / 4) + media * MEDIA_TOKENS


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError("not a JSON number")
    return number


_decode = json.JSONDecoder(parse_float=_finite, parse_constant=_finite).decode


def parse_json(text: str) -> JsonValue:
    """Parse strict JSON, or raise `ValueError`."""
    try:
        return _decode(text)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def parse_answer(text: str) -> JsonValue:
    """Parse a reply that is JSON, bare or in a code fence, perhaps after thoughts; or raise `ValueError`."""
    text = text.strip()
    try:
        return _parse_fenced(text)
    except ValueError:
        # Some chat templates write the opening tag themselves, so only the closing one is sure to come.
        if "</think>" not in text:
            raise
    return _parse_fenced(text.partition("</think>")[2].strip())


def _parse_fenced(text: str) -> JsonValue:
    fenced = _FENCED.fullmatch(text)
    return well_formed(parse_json(fenced[1] if fenced else text))
