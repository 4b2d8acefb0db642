"""Between a message's content and the text that a model reads or writes."""

import json
import math
import re

from ditto_trio.contracts import JsonValue

_PART_FIELDS = {"text": "text", "json": "data", "reference": "reference"}
_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)


def json_text(value: JsonValue) -> str:
    """Give plain JSON data as a model should read it."""
    return json.dumps(value, ensure_ascii=False)


def is_part(part: JsonValue) -> bool:
    """Say whether this is one of `Message`'s own three kinds of part, and not data that looks like one."""
    kind = part.get("type") if isinstance(part, dict) and len(part) == 2 else None
    return isinstance(kind, str) and _PART_FIELDS.get(kind) in part


def text_of(content: JsonValue) -> str:
    """Give any content as text: a string as it is, parts one to a line, and other data as JSON."""
    if isinstance(content, str):
        return content
    if isinstance(content, list) and content and all(map(is_part, content)):
        values = [(part["type"], part[_PART_FIELDS[part["type"]]]) for part in content]
        return "\n".join(text_of(value) if kind == "text" else json_text(value) for kind, value in values)
    return "" if content is None else json_text(content)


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
    """Parse a reply that is JSON, bare or in one code fence, or raise `ValueError`."""
    fenced = _FENCED.fullmatch(text.strip())
    return parse_json(fenced[1] if fenced else text)
