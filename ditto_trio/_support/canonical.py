"""JSON as text. Ids and digests are made from the canonical form, which is the TypeScript runtime's."""

import hashlib
import json
from decimal import Decimal

from ditto_trio.contracts import to_json

from .contract import JsonValue


def canonical_json(value: object) -> str:
    """Give compact JSON with keys sorted, and scalars printed, as JavaScript does it."""
    return _print(to_json(value)).encode(errors="backslashreplace").decode()


def digest(value: object) -> str:
    """Give the SHA-256 of a value's canonical JSON, in hex."""
    return hashlib.sha256(canonical_json(value).encode()).hexdigest()


_compact = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
_print_scalar = json.JSONEncoder(ensure_ascii=False).encode


def _print(value: JsonValue) -> str:
    if isinstance(value, dict):
        keys = sorted(value, key=lambda key: key.encode("utf-16-be", "surrogatepass"))
        return "{" + ",".join(f"{_print_scalar(key)}:{_print(value[key])}" for key in keys) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_print, value)) + "]"
    if isinstance(value, float):
        return _print_float(value)
    return _print_scalar(value)


def _print_float(value: float) -> str:
    if value == 0:
        return "0"
    shortest = Decimal(repr(value)).normalize()
    return format(shortest, "f" if 1e-6 <= abs(value) < 1e21 else "e")


def dump_json(value: JsonValue) -> bytes:
    """Give the compact UTF-8 text of a value that `to_json` made."""
    # A lone surrogate can only stand inside a string, where this handler writes its JSON escape.
    return _compact(value).encode(errors="backslashreplace")
