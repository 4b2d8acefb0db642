"""Values as a checkpoint keeps them: outputs whole, and inputs and graphs as fingerprints."""

import dataclasses
import datetime
import decimal
import enum
import hashlib
import json
import pathlib
import uuid
from collections.abc import Mapping, Set
from contextlib import suppress
from typing import Any

from ditto_trio._support.canonical import dump_json
from ditto_trio._support.contract import Contract
from ditto_trio.contracts import ContractError, JsonValue, NodeResult, NodeType, from_json, to_json
from ditto_trio.runtime import Graph

from ._contracts import CheckpointError

LARGEST_ENTRY = 64 * 2**20

_sorted_json = json.JSONEncoder(sort_keys=True).encode
_PRINTED = (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, pathlib.PurePath, uuid.UUID)


def entry_text(entry: JsonValue) -> str:
    """Give the text that a store keeps, or raise `ContractError`."""
    try:
        text = dump_json(entry)
    except ValueError:
        raise ContractError("It holds an integer that is too long for JSON.") from None
    if len(text) > LARGEST_ENTRY:
        raise ContractError(f"Its JSON is over {LARGEST_ENTRY >> 20} MiB. Store it elsewhere, by reference.")
    return text.decode()


def round_trip(output: object, type: object) -> tuple[JsonValue, Any]:
    """Give an output's JSON and what a resume would make of it, or raise `ContractError` if that differs."""
    try:
        plain = to_json(output)
        restored = from_json(type, plain)
        survives = _survives(output, restored)
    except ContractError:
        raise
    except Exception as error:  # from the value's own serialiser, validator or `==`
        raise ContractError(f"Converting it raised {error.__class__.__name__}.") from error
    if not survives:
        raise ContractError(
            f"This {output.__class__.__qualname__} would not come back from JSON as it is. Declare the exact "
            "output type in the node's NodeType, or return only dicts, lists and scalars."
        )
    return plain, restored


def _survives(value: Any, restored: Any) -> bool:
    """Say whether JSON has lost no more than the difference between a tuple and a list."""
    if value == restored:
        return True
    if isinstance(value, list | tuple) and type(restored) in (list, tuple):
        return type(value) in (list, tuple) and all(map(_survives, value, restored))
    if isinstance(value, Mapping) and isinstance(restored, Mapping):
        return value.keys() == restored.keys() and all(_survives(value[key], restored[key]) for key in value)
    if type(value) is not type(restored) or not dataclasses.is_dataclass(value):
        return False
    if isinstance(value, Contract) and not isinstance(value, NodeResult):  # it is what its JSON says
        return True
    return all(
        _survives(getattr(value, f.name), getattr(restored, f.name)) for f in dataclasses.fields(value)
    )


def given_to(value: object, *, look_inside: bool = True) -> str:
    """Give a fingerprint of as much of a value as is data. It starts with "?" if anything was left out.

    An ordinary object counts by its attributes, if those are all data and `look_inside` is true.
    """
    left_out = []

    def whole(value: Any) -> object:
        if isinstance(value, dict) and any(type(key) is not str for key in value):
            return sorted([given_to(key), describe(item)] for key, item in value.items())
        if type(value) is dict:
            return {key: describe(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [describe(item) for item in value]
        if dataclasses.is_dataclass(type(value)):
            return [describe(getattr(value, field.name)) for field in dataclasses.fields(value)]
        if look_inside and not callable(value) and getattr(value, "__dict__", None):
            with suppress(ContractError):
                return [type(value).__qualname__, fingerprint(vars(value))]
        left_out.append(value)
        return None

    def describe(value: object) -> str:
        try:
            return fingerprint(value)
        except ContractError:
            return fingerprint(whole(value))

    try:
        digest = describe(value)
    except RecursionError:
        return "?"
    return f"?{digest}" if left_out else digest


def shape_of(graph: Graph[Any]) -> str:
    """Give a fingerprint of a graph's id, steps, nodes and edges, in whichever order they were added."""
    steps = sorted((s.id, s.node.name, sorted(s.needs), sorted(s.optional)) for s in graph.steps)
    return fingerprint([graph.id, steps])


def recognise(what: str, value: object, *, opaque: bool = False) -> str:
    """Give the fingerprint of an input, or raise an error that begins with `what`."""
    try:
        return fingerprint(value, opaque=opaque)
    except ContractError as error:
        message = f"{what} is not data, so a resume could not tell whether it has changed. {error}"
        raise CheckpointError(message, code="NOT_STORABLE") from None


def fingerprint(value: object, *, opaque: bool = False) -> str:
    """Give a digest that is the same in every process, or raise `ContractError` for what is not data.

    With `opaque`, things that are not data, such as clients and functions, are allowed, and all count alike.
    """
    with suppress(TypeError, ValueError, RecursionError):  # plain JSON needs no encoder of its own
        return _digest(_sorted_json(value))

    def as_data(value: Any) -> object:
        if isinstance(value, Contract):
            with suppress(ContractError):  # in wire shape, a new optional field changes no fingerprint
                return to_json(value)
        if isinstance(value, Mapping):
            return dict(value)
        if isinstance(value, Set):
            return sorted(fingerprint(item, opaque=opaque) for item in value)
        if isinstance(value, Graph):
            return shape_of(value)
        if isinstance(value, enum.Enum):
            return value.value
        if isinstance(value, bytes | bytearray):
            return value.hex()
        if isinstance(value, (*_PRINTED, NodeType, range)):
            return str(value)
        if dataclasses.is_dataclass(type(value)):
            return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if hasattr(type(value), "model_dump"):
            return value.model_dump()
        if opaque:
            return "opaque"
        raise ContractError(f"It holds a {type(value).__qualname__}. Use dataclasses or JSON types.")

    try:
        text = json.dumps(value, sort_keys=True, default=as_data)
    except (TypeError, ValueError, RecursionError):
        raise ContractError("It contains itself, or has a mapping whose keys are not strings.") from None
    return _digest(text)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def clues_of(hint: object) -> tuple[object, ...]:
    """Give the parts of a plan's `hint=`, of which the first counts most."""
    return hint if isinstance(hint, tuple) and hint else (hint,)
