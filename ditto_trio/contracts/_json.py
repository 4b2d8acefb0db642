"""Values to JSON and back.

pydantic decodes and validates. Encoding is a short walk of our own, because pydantic forgets the wire names
of a contract that sits in an `Any` field, turns NaN into null, and cannot leave out only optional nulls.
"""

import dataclasses
import functools
import json
import math
from collections import deque
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar, overload

from ditto_trio._support.contract import ABSENT, DURATION_FIELDS, Contract, JsonValue, wire_name
from ditto_trio._support.nulls import MayBeNull, null_field
from ditto_trio._support.text import well_formed

from ._errors import ContractError

if TYPE_CHECKING:
    from pydantic import TypeAdapter, ValidationError

T = TypeVar("T")

_SCALARS = frozenset({str, int, bool, type(None)})
_PROBLEMS_SHOWN = 3


def to_json(value: object) -> JsonValue:
    """Give a copy of `value` made of dicts, lists and scalars, or raise `ContractError`.

    It takes contracts, dataclasses, and whatever pydantic can serialise. NaN, infinity and iterators are
    refused.
    """
    try:
        return _encode(value)
    except RecursionError:
        raise ContractError("The value is not JSON: it contains itself or is nested too deeply.") from None


@overload
def from_json(type: type[T], data: object, *, ignore_unknown: bool = False, lenient: bool = False) -> T: ...
@overload
def from_json(type: object, data: object, *, ignore_unknown: bool = False, lenient: bool = False) -> Any: ...
def from_json(type: Any, data: object, *, ignore_unknown: bool = False, lenient: bool = False) -> Any:
    """Build a `type` from data in wire shape, or raise a `ContractError` that names the wrong field.

    `data` may hold contracts anywhere, and shares nothing with the result. Nothing is coerced: `"1"` is not
    a number. A key that a contract does not have is an error unless `ignore_unknown` is set.

    `lenient` is for what a model wrote. It also takes whatever meets the type's JSON Schema, such as `5.0`
    for an `int`, and replaces lone surrogates.
    """
    plain = well_formed(to_json(data)) if lenient else to_json(data)
    if type is Any or type is object:
        return plain
    try:
        return _decode(type, plain, ignore_unknown, strict=True)
    except ContractError:
        if not lenient or not _meets_schema(type, plain):
            raise
    # Strict mode also refuses a date's text once a validator of the user's has passed it on.
    return _decode(type, plain, ignore_unknown, strict=False)


def _decode(type: Any, plain: JsonValue, ignore_unknown: bool, *, strict: bool) -> Any:
    from pydantic import ValidationError

    try:
        extra = "ignore" if ignore_unknown else None
        return adapter(type).validate_json(json.dumps(plain), strict=strict, extra=extra)  # type: ignore[arg-type]
    except ValidationError as error:
        name = getattr(type, "__name__", "value")
        # Not chained: pydantic's message quotes the input, which may hold a secret.
        raise ContractError(f"Invalid {name}: {_describe(error, plain)}") from None


def _meets_schema(type: Any, plain: JsonValue) -> bool:
    from jsonschema import Draft202012Validator
    from referencing import Registry

    return Draft202012Validator(json_schema(type), registry=Registry()).is_valid(plain)


def json_schema(type: Any) -> dict[str, JsonValue]:
    """Give the JSON Schema of the data that `from_json` accepts for `type`."""
    return adapter(type).json_schema()


@functools.lru_cache(maxsize=1024)
def adapter(type: Any) -> "TypeAdapter[Any]":
    """Give pydantic's adapter for `type`, built once."""
    from pydantic import PydanticUserError, TypeAdapter

    try:
        return TypeAdapter(type)
    except PydanticUserError as error:
        raise ContractError(f"{type!r} has no JSON form. Use a dataclass or JSON types.") from error


def _encode(value: Any) -> JsonValue:
    kind: Any = type(value)
    if kind in _SCALARS:
        return value
    if kind is list or kind is tuple:
        return [item if type(item) in _SCALARS else _encode(item) for item in value]
    if isinstance(value, Contract):
        return _encode_contract(value, kind)
    if kind is dict or isinstance(value, Mapping):
        return {_encode_key(key): _encode(item) for key, item in value.items()}
    if isinstance(value, float):
        if not math.isfinite(value):
            raise ContractError(f"{value} is not a JSON number. Use None or a finite number.")
        return float(value)
    if dataclasses.is_dataclass(kind) and not hasattr(kind, "__pydantic_validator__"):
        return {field.name: _encode(getattr(value, field.name)) for field in dataclasses.fields(kind)}
    if isinstance(value, list | tuple | deque):
        return [_encode(item) for item in value]
    if isinstance(value, set | frozenset):  # sorted, or a digest would differ from one process to the next
        return sorted(map(_encode, value), key=json.dumps)
    if isinstance(value, Iterator):  # reading it would use it up, and might never end
        raise ContractError(f"An iterator ({kind.__qualname__}) has no JSON form. Make a list of it.")

    from pydantic_core import to_jsonable_python

    try:
        return _encode(to_jsonable_python(value, inf_nan_mode="constants"))
    except ValueError:
        raise ContractError(f"A value of type {kind.__qualname__} has no JSON form.") from None


def _encode_key(key: object) -> str:
    if type(key) is str:
        return key
    encoded = _encode(key)
    if not isinstance(encoded, str):
        raise ContractError(f"A JSON object's keys must be strings, not {type(key).__name__}.")
    return encoded


def _encode_contract(value: Any, kind: Any) -> JsonValue:
    encoded = {}
    for name, wire, optional in _fields(kind):
        item = getattr(value, name)
        if item is ABSENT or (optional and item is None):
            continue
        if name in DURATION_FIELDS and isinstance(item, int | float):
            # Rounded up, so that a short duration does not become "already over".
            item = math.ceil(round(_encode(item) * 1000, 6))
        encoded[wire] = item if type(item) is str else _encode(item)
    if isinstance(value, MayBeNull) and (null := null_field(value)):
        encoded[null] = None
    return encoded


@functools.cache
def _fields(contract: Any) -> list[tuple[str, str, bool]]:
    return [(f.name, wire_name(f.name), f.default is None) for f in dataclasses.fields(contract)]


def _describe(error: "ValidationError", data: JsonValue) -> str:
    """Say what is wrong and where. Of a union's arms, only the one that came closest is reported."""
    problems = [(_locate(e["loc"], data, e["type"] == "missing"), e) for e in error.errors(include_url=False)]
    distance: dict[tuple[Any, ...], dict[Any, int]] = {}
    for (path, arms), problem in problems:
        for union, arm in arms:
            tag = problem["type"] == "literal_error"
            whole = len(problem["loc"]) == len(union) + 1 and problem["type"].endswith("_type")
            tally = distance.setdefault(union, {})
            tally[arm] = tally.get(arm, 0) + (1000 if whole else 2 if tag and path else 1)
    lines = [
        f"{path or 'the value'}: {_reword(problem['type'], problem['msg'])}"
        for (path, arms), problem in problems
        if all(arm == min(distance[union], key=distance[union].__getitem__) for union, arm in arms)
    ]
    more = len(lines) - _PROBLEMS_SHOWN
    return "; ".join(lines[:_PROBLEMS_SHOWN]) + (f"; and {more} more" if more > 0 else "")


def _locate(loc: tuple[Any, ...], data: JsonValue, missing: bool) -> tuple[str, list[tuple[Any, Any]]]:
    """Split pydantic's location into a path in the data and the union arms that it passes through."""
    path, arms = "", []
    for depth, part in enumerate(loc):
        if isinstance(part, int) and isinstance(data, list) and part < len(data):
            path, data = f"{path}[{part}]", data[part]
        elif isinstance(data, dict) and (part in data or (missing and depth == len(loc) - 1)):
            path, data = f"{path}.{part}", data.get(part)
        else:
            arms.append((loc[:depth], part))
    return path.removeprefix("."), arms


def _reword(kind: str, message: str) -> str:
    if kind in ("unexpected_keyword_argument", "extra_forbidden"):
        return "unknown field"
    if kind == "json_invalid":  # we wrote that text ourselves, so its line and column would tell nothing
        return "it holds a lone surrogate or an enormous number, or is nested too deeply"
    return message[0].lower() + message[1:]
