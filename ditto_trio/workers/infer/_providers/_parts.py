"""A message's content as one vendor's parts. Media is translated or refused, and is never sent as text."""

import binascii
import mimetypes
import posixpath
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from ditto_trio._support.dialects import Dialect
from ditto_trio._support.messages import is_media, is_part, media_in, text_of, text_of_part
from ditto_trio.contracts import JsonValue, Message

from .._contracts import InferError

_ALIASES = {"image/jpg": "image/jpeg", "audio/mp3": "audio/mpeg", "audio/x-wav": "audio/wav"}
_TEXT_FIELDS = frozenset({"type", "text", "cache_control", "citations", "annotations"})
_TEXT_TYPES = ("text/", "application/json", "application/xml")


class File(NamedTuple):
    """Media of any origin: base64 `data`, or a `url`."""

    media_type: str
    data: str | None = None
    url: str | None = None
    name: str | None = None

    @property
    def address(self) -> str:
        """The URL, or the data as one."""
        return self.url or f"data:{self.media_type};base64,{self.data}"

    @property
    def is_image(self) -> bool:
        """Whether it is a picture."""
        return self.media_type.startswith("image/")


class Format(NamedTuple):
    """How one vendor writes parts."""

    is_native: Callable[[dict[str, Any]], bool]
    text: Callable[[str], JsonValue]
    file: Callable[[File, Dialect], JsonValue]


def parts_of(message: Message, format: Format, dialect: Dialect) -> list[JsonValue] | None:
    """Give content as parts, or None if it is only text."""
    if isinstance(content := message.content, str):
        return None
    listed = content if isinstance(content, list) else [content]

    def is_native(part: JsonValue) -> bool:
        return isinstance(part, dict) and not is_part(part) and format.is_native(part)

    listed_parts = isinstance(content, list) and not all(map(is_part, listed))
    only_parts = listed_parts and all(is_part(p) or is_native(p) or _is_vendor_text(p) for p in listed)
    if not (only_parts or media_in(listed)):
        return None
    parts = []
    for part in listed:
        if is_native(part):
            parts.append(part)
        elif is_media(part):
            parts.append(_translated(part, message, format, dialect))
        elif text := part["text"] if _is_vendor_text(part) or _is_gemini_text(part) else text_of_part(part):
            parts.append(format.text(text))
    return parts


def text_parts(message: Message) -> list[JsonValue] | None:
    """Give an assistant message's content if it is a list of text parts that say more than their text."""
    parts = message.content
    if not isinstance(parts, list) or all(map(is_part, parts)) or not all(map(_is_vendor_text, parts)):
        return None
    return [part | {"type": "text"} for part in parts]


def _is_vendor_text(part: JsonValue) -> bool:
    """Say whether this is a text part as some vendor writes it, perhaps with a mark for its cache."""
    typed = isinstance(part, dict) and part.get("type") in ("text", "input_text", "output_text")
    return typed and isinstance(part.get("text"), str) and part.keys() <= _TEXT_FIELDS


def _is_gemini_text(part: JsonValue) -> bool:
    # Only beside media, since data may well look like this.
    return isinstance(part, dict) and part.keys() == {"text"} and isinstance(part["text"], str)


def split_result(message: Message, parts: list[JsonValue] | None) -> tuple[str, list[JsonValue]]:
    """Give a tool's text, and apart from it the media, for vendors whose results hold only text."""
    if parts is None or not media_in(message.content):
        return text_of(message.content), []
    lines = [part.get("text", "[Media, which follows the results.]") for part in parts]
    return "\n".join(lines), [part for part in parts if "text" not in part]


def _translated(part: JsonValue, message: Message, format: Format, dialect: Dialect) -> JsonValue:
    file = _file_of(part)
    if file is None:
        what = "a file that was uploaded to another vendor"
    elif file.data and file.media_type.startswith(_TEXT_TYPES):
        return format.text(binascii.a2b_base64(file.data).decode("utf-8-sig", "replace"))
    elif not file.media_type.startswith(dialect.media if file.data else dialect.media_urls):
        what = file.media_type if file.data else f"{file.media_type} at a URL"
    elif message.role == "system":
        what = "media in a system message"
    else:
        return format.file(file, dialect)
    # A tool has already run, and its result stays in the history, so that must not fail the call.
    if message.role == "tool":
        return format.text(f"[Left out, since this model cannot take it: {what}]")
    advice = " Pass its bytes as Media(data=...)." if file and file.url and dialect.media else ""
    raise InferError(
        f"This provider cannot take {what}. It takes {', '.join(dialect.media) or 'only text'}.{advice}",
        code="INVALID_INPUT",
    )


def _file_of(part: dict[str, Any]) -> File | None:
    """Read our own part, or any vendor's."""
    match part:
        case {"type": "media"}:
            return _file(part.get("mediaType"), part.get("data"), part.get("url"), part.get("name"))
        case {"inlineData": {"data": data} as inner}:
            return _file(inner.get("mimeType"), data, None)
        case {"fileData": {"fileUri": url} as inner} if "generativelanguage.googleapis.com" not in url:
            return _file(inner.get("mimeType"), None, url)
        case {"source": {"type": "base64", "data": data, "media_type": media_type}}:
            return _file(media_type, data, None)
        case {"source": {"type": "text", "data": text}}:
            return File("text/plain", binascii.b2a_base64(text.encode()).decode())
        case {"type": kind, "source": {"url": url}}:
            return _file("application/pdf" if kind == "document" else None, None, url)
        case {"input_audio": {"data": data, "format": audio}}:
            return _file(f"audio/{audio}", data, None)
        case {"video_url": {"url": url}}:
            return _file("video/mp4", None, url)
        case {"image_url": {"url": url} | (str() as url)}:
            return _file(None, None, url)
        case {"file": {"file_data": url}} | {"file_data": url} | {"file_url": url}:
            return _file("application/pdf", None, url)
    return None


def _file(media_type: str | None, data: str | None, url: str | None, name: str | None = None) -> File:
    if url and url.startswith("data:"):
        head, _, data = url[5:].partition(",")
        media_type, url = head.partition(";")[0], None
    if media_type is None:
        # Not guess_type, which first reads the system's files. A URL with no known ending is mostly an image.
        ending = posixpath.splitext(urlsplit(url or "").path)[1].lower()
        media_type = (mimetypes.common_types | mimetypes.types_map).get(ending, "image/jpeg")
    return File(_ALIASES.get(media_type, media_type), data, url, name)
