"""Whatever a tool returns, as JSON of a bounded size.

The tool has run by now, so no value is refused. The work is bounded by the limit, not by the value's size.
"""

import codecs
import dataclasses
import json
import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, MappingView
from decimal import Decimal
from itertools import islice
from typing import Any

from ditto_trio._support.contract import Contract, wire_name
from ditto_trio._support.messages import content_of, is_media
from ditto_trio._support.text import well_formed
from ditto_trio.contracts import ContractError, JsonValue, Media, to_json

MAX_RESULT_CHARS = 200_000
"""How many characters of one result a model is sent."""

_MAX_DEPTH = 150  # pydantic reads JSON to a depth of 200
_MAX_INTEGER_BITS = 14_000  # Python writes integers of up to 4,300 digits
_MAX_MEDIA_BYTES = 10 * 1024 * 1024
_BYTES_SHOWN = 32


def is_parts(content: JsonValue) -> bool:
    """Say whether content is a list of a message's parts."""
    return isinstance(content, list) and all(isinstance(item, dict) and "type" in item for item in content)


def as_parts(content: JsonValue) -> list[JsonValue]:
    """Give any content as a list of a message's parts."""
    if content is None:
        return []
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return content if is_parts(content) else [{"type": "json", "data": content}]


def render(content: object, structured: object, max_chars: int | None) -> tuple[JsonValue, JsonValue]:
    """Give a result's two values in JSON form, with any `Media` in them as parts of the content.

    If they pass `max_chars`, which media do not count towards, give their start as text instead.
    """
    walk = _Walk(math.inf if max_chars is None else max_chars)
    content = walk.content(content)
    structured = None if structured is None else walk.value(structured)
    if walk.met_media:
        content = content_of(content) or content
        if (parts := content_of(structured)) is not None:
            content, structured = as_parts(content) + parts, None
    if max_chars is None:
        return content, structured
    media = [part for part in content if _holds_media(part)] if is_parts(content) else []
    words = [part for part in content if not _holds_media(part)] if media else content
    text = "\n".join(_texts(words) + _texts(structured))
    if walk.left >= 0 and len(text) <= max_chars:
        return content, structured
    note = f"\n[The result is cut here, because it is longer than {max_chars} characters. Ask for less.]"
    text = text[: max(0, max_chars - len(note))] + note
    return ([*as_parts(text), *media] if media else text), None


def with_media(part: JsonValue) -> JsonValue:
    """Give an MCP server's image, sound or file as the part of a `Media`, and any other part as it is."""
    if (blob := _mcp_blob(part)) is None:
        return part
    media_type, data = blob
    try:
        return to_json(Media.from_part({"type": "media", "mediaType": media_type, "data": data}))
    except ContractError:
        return {"type": "text", "text": "[media that could not be read]"}


def _mcp_blob(part: Any) -> tuple[object, str] | None:
    block = part.get("data") if isinstance(part, dict) and part.get("type") == "json" else None
    if not isinstance(block, dict):
        return None
    if block.get("type") in ("image", "audio") and "mimeType" in block:
        media_type, data = block["mimeType"], block.get("data")
    elif block.get("type") == "resource" and isinstance(resource := block.get("resource"), dict):
        media_type, data = resource.get("mimeType", "application/octet-stream"), resource.get("blob")
    else:
        return None
    return (media_type, data) if isinstance(data, str) else None


def _holds_media(part: object) -> bool:
    return is_media(part) or _mcp_blob(part) is not None


def _texts(value: JsonValue) -> list[str]:
    if value is None or isinstance(value, str):
        return [] if value is None else [value]
    if is_parts(value) and all(
        part["type"] == "text" and isinstance(part.get("text"), str) for part in value
    ):
        return [part["text"] for part in value]
    return [json.dumps(value, ensure_ascii=False, separators=(",", ":"))]


class _Walk:
    """One pass over a value, which stops reading once `left` is below zero."""

    def __init__(self, max_chars: float) -> None:
        self.left = max_chars
        self.met_media = False
        self._media_left = math.inf if max_chars == math.inf else _MAX_MEDIA_BYTES
        self._inside: set[int] = set()

    def content(self, content: object) -> JsonValue:
        """Read a result's content. Only here is plain data that looks like media taken for media."""
        if not isinstance(content, list) or not any(map(_holds_media, content)):
            return None if content is None else self.value(content)
        parts = [self._media(part) if _holds_media(part) else self.value(part) for part in content]
        return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]

    def _media(self, part: Any) -> JsonValue:
        blob = _mcp_blob(part)
        size = len(blob[1] if blob else part.get("data", "")) * 3 // 4
        if size > self._media_left:
            return (
                f"[media of {size} bytes, left out because a result may hold {_MAX_MEDIA_BYTES} bytes of it]"
            )
        self._media_left -= size
        self.met_media = self.met_media or isinstance(part, Media)
        return part

    def value(self, value: Any) -> JsonValue:
        if type(value) is str:
            return self._text(value)
        if value is None or type(value) is bool or (type(value) is int and abs(value) < 2**64):
            self.left -= 1
            return value
        if isinstance(value, float):
            self.left -= 1
            return float(value) if math.isfinite(value) else json.dumps(value)
        if id(value) in self._inside or len(self._inside) > _MAX_DEPTH:
            return self._text("<contains itself, or is nested too deeply>")
        self._inside.add(id(value))
        try:
            return self._other(value)
        except Exception:  # its own code, such as __str__ or a generator's body, may raise anything
            return self._text(f"<a value of type {type(value).__name__} that could not be read>")
        finally:
            self._inside.remove(id(value))

    def _other(self, value: Any) -> JsonValue:
        kind = type(value)
        if isinstance(value, Media):
            return self._media(value)
        if isinstance(value, Mapping):
            return self._object(value.items())
        if isinstance(value, list | tuple | deque | range | MappingView):
            return self._array(value)  # type: ignore[arg-type]
        if isinstance(value, set | frozenset):
            return sorted(self._array(value), key=json.dumps)
        if isinstance(value, Iterator):
            items = self._array(islice(value, MAX_RESULT_CHARS + 1))  # it may never end
            return items if len(items) <= MAX_RESULT_CHARS else [*items[:-1], "<cut here: there is more>"]
        if isinstance(value, bytes | bytearray | memoryview):
            return self._bytes(value)
        if kind is int:
            self.left -= min(value.bit_length(), _MAX_INTEGER_BITS) // 4
            return value if value.bit_length() <= _MAX_INTEGER_BITS else f"{Decimal(value):.15e}"
        if hasattr(value, "tolist"):  # the arrays and numbers of numpy and its like
            return self._array(value) if getattr(value, "ndim", 0) else self.value(value.tolist())
        if not isinstance(value, Contract) and dataclasses.is_dataclass(kind) and not _is_pydantic(kind):
            return self._object(
                (field.name, getattr(value, field.name)) for field in dataclasses.fields(kind)
            )
        if hasattr(kind, "model_fields") and content_of(value) is not None:  # its JSON would hide the media
            return self._object((name, getattr(value, name)) for name in value.model_dump(by_alias=False))
        return self.value(_simpler(value))

    def _text(self, text: str) -> str:
        kept = text if len(text) <= self.left else text[: max(0, int(self.left))]
        self.left -= len(text) or 1
        return well_formed(kept)

    def _bytes(self, data: bytes | bytearray | memoryview) -> str:
        start = bytes(data if self.left == math.inf else data[: 4 * max(0, int(self.left)) + 4])
        try:
            return self._text(codecs.getincrementaldecoder("utf-8")().decode(start, len(start) >= len(data)))
        except UnicodeDecodeError:
            shown = start[:_BYTES_SHOWN].hex() + ("..." if len(data) > _BYTES_SHOWN else "")
            return self._text(f"<{len(data)} bytes that are not text, in hexadecimal: {shown}>")

    def _array(self, items: Iterable[Any]) -> list[JsonValue]:
        rendered = []
        for item in items:
            if self.left < 0:
                break
            rendered.append(self.value(item))
            self.left -= not rendered[-1] and isinstance(rendered[-1], list | dict)
        return rendered

    def _object(self, items: Iterable[tuple[Any, Any]]) -> JsonValue:
        pairs = []
        for key, item in items:
            if self.left < 0:
                break
            pairs.append([self.value(key), self.value(item)])
        named = {
            key if isinstance(key, str) else json.dumps(key, ensure_ascii=False): item for key, item in pairs
        }
        return named if len(named) == len(pairs) else pairs  # 1 and "1" are different keys


def _is_pydantic(kind: type) -> bool:
    return hasattr(kind, "__pydantic_validator__")


def _simpler(value: Any) -> object:
    """Give the JSON form of a value, or else its fields, or else its text."""
    kind: Any = type(value)
    try:
        return to_json(value)
    except (ContractError, TypeError):
        if _is_pydantic(kind):
            return value.__pydantic_serializer__.to_python(value, by_alias=True, warnings=False)
        if dataclasses.is_dataclass(kind):
            return {wire_name(field.name): getattr(value, field.name) for field in dataclasses.fields(kind)}
    says_nothing = kind.__str__ is object.__str__ and kind.__repr__ is object.__repr__
    return f"<a value of type {kind.__name__}>" if says_nothing else str(value)
