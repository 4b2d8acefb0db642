"""From a file's bytes to JSON values.

`json` does the parsing. A quick scan goes first, because `json` would build a value of any size, and cannot
say on which line a key is repeated.
"""

import json
import math
import os
import re
from contextlib import suppress
from itertools import islice

from ._faults import BANNED_KEYS, MAX_FAULTS, Place, show
from ._operators import as_number

MAX_BYTES = 16 * 2**20
MAX_VALUES = 100_000
MAX_DEPTH = 64

# A string (a key, if a colon follows), an empty container, or punctuation. An unclosed string matches too,
# or the search would start again at each quote inside it.
_TOKEN = re.compile(
    r'(?P<string>"(?:[^"\\]++|\\.)*+"?)(?P<colon>\s*+:)?|\[\s*+\]|\{\s*+\}'
    r"|(?P<open>[\[{])|(?P<close>[\]}])|(?P<comma>,)",
    re.DOTALL,
)
# Valid JSON has at most a key, two brackets and a comma for each value. `json` stops early on anything else.
_MAX_TOKENS = 5 * MAX_VALUES


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise Place(None).error(f"Cannot read {os.fspath(path)}: {error.strerror}.") from None


def parse(raw: bytes) -> Place:
    """Give the top of the file, with the faults noted that do not keep it from being read."""
    top = Place(None)
    if len(raw) > MAX_BYTES:
        raise top.error(f"The file is larger than {MAX_BYTES >> 20} MiB.", "LIMIT_EXCEEDED")
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise top.error(f"The text on line {line} is not UTF-8. Save the file as UTF-8.") from None
    repeats = _scan(text, top)
    try:
        top.value = json.loads(text, parse_int=_integer, parse_float=lambda digits: as_number(float(digits)))
    except json.JSONDecodeError as error:
        raise top.error(_explain(error)) from None
    line, counted = 1, 0
    for place, position in repeats:
        line, counted = line + text.count("\n", counted, position), position
        place.report(f"The key {show(place.key)} on line {line} is repeated. Keep only one.")
    _check_values(top)
    return top


def _scan(text: str, top: Place) -> list[tuple[Place, int]]:
    """Refuse too many values or levels, and give the keys that are repeated, with their positions."""
    path: list[str | int] = []  # for each open container, the member that is being read
    keys: list[set[str]] = []
    repeats: list[tuple[Place, int]] = []
    values = 1
    for token in islice(_TOKEN.finditer(text), _MAX_TOKENS):
        kind = token.lastgroup
        if kind == "open":
            values += 1
            if len(path) == MAX_DEPTH:
                line = text.count("\n", 0, token.start()) + 1
                message = f"On line {line}, values are nested more than {MAX_DEPTH} deep."
                raise _at(top, path).error(message, "LIMIT_EXCEEDED")
            path.append(0)
            keys.append(set())
        elif not path:
            break
        elif kind == "colon":
            path[-1] = key = _unquote(token["string"])
            if key in keys[-1] and len(repeats) < MAX_FAULTS:
                repeats.append((_at(top, path), token.start()))
            keys[-1].add(key)
        elif kind == "comma":
            values += 1
            if isinstance(path[-1], int):
                path[-1] += 1
        elif kind == "close":
            del path[-1], keys[-1]
        if values > MAX_VALUES:
            raise top.error(f"The file holds more than {MAX_VALUES:,} JSON values.", "LIMIT_EXCEEDED")
    return repeats


def _at(place: Place, path: list[str | int]) -> Place:
    for key in path:
        place = Place(None, place, key)
    return place


def _unquote(string: str) -> str:
    if "\\" in string:
        with suppress(ValueError):  # which the real parse reports
            return str(json.loads(string))
    return string[1:-1]


def _integer(digits: str) -> float:
    number = float(digits)
    return number if digits == "-0" or math.isinf(number) else int(digits)


def _explain(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    where = f"line {error.lineno}, column {error.colno}"
    if not before and not after:
        return "The file is empty."
    if after.startswith("```"):
        return f"There is a Markdown code fence on line {error.lineno}. Keep only the JSON inside it."
    if after.startswith(("//", "/*", "#")):
        return f"There is a comment on {where}. JSON has no comments, so remove it."
    # Python points at the comma from 3.13, and before that at the bracket after it.
    if (before.endswith(",") and after.startswith(("]", "}"))) or "trailing comma" in error.msg:
        line = error.lineno if after.startswith(",") else before.count("\n") + 1
        return f"There is a trailing comma on line {line}. JSON does not allow one, so remove it."
    return f"The file is not JSON. {error.msg.removesuffix(' at')} at {where}."


def _check_values(place: Place) -> None:
    value = place.value
    if isinstance(value, float) and not math.isfinite(value):
        place.report("This number is not finite.")
    elif isinstance(value, dict | list):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            if key in BANNED_KEYS:
                Place(member, place, key).report(f"The key {show(key)} is reserved in JavaScript. Rename it.")
            if isinstance(member, dict | list | float):
                _check_values(Place(member, place, key))
