"""The JSON text of messages between processes, within limits of size and depth."""

import json

from ditto_trio.contracts import ContractError, JsonObject, JsonValue

from .canonical import dump_json

MAX_DEPTH = 128
MAX_ID_LENGTH = 256


def _refuse_constant(name: str) -> None:
    raise ValueError(name)


_DECODER = json.JSONDecoder(parse_constant=_refuse_constant)


def load(text: bytes | bytearray) -> JsonValue:
    """Parse what a peer sent, or raise `ContractError`."""
    try:
        value = _DECODER.decode(text.decode())
    except (ValueError, RecursionError):
        raise ContractError("it is not JSON") from None
    if text.count(b"[") + text.count(b"{") > MAX_DEPTH and _is_too_deep(value):
        raise ContractError(f"it is nested more than {MAX_DEPTH} deep")
    return value


def _is_too_deep(value: JsonValue) -> bool:
    level = [value] if type(value) in (dict, list) else []
    for _ in range(MAX_DEPTH):
        inner = (item for each in level for item in (each.values() if type(each) is dict else each))
        level = [item for item in inner if type(item) in (dict, list)]
    return bool(level)


def dump(message: JsonObject, limit: float) -> bytes:
    """Give a message's text, or raise `ContractError` if it is too large to send."""
    text = dump_json(message)
    if len(text) > limit:
        raise ContractError(
            f"it takes {len(text)} bytes, and the limit is {limit:.0f}. "
            "Raise the limit at both ends, or give both runtimes an artifact store"
        )
    return text


def is_id(value: object) -> bool:
    return type(value) is str and 0 < len(value) <= MAX_ID_LENGTH
