"""Expressions, compiled to closures. No text of a file is ever run as Python.

Invariants:

1. What an expression may read is checked when it is compiled. Only paths below those roots fail in a run.
2. No operator changes a value, so values are shared within an evaluation. The result is a deep copy.
3. Every evaluation is bounded by one `Effort`.
"""

import enum
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

from ditto_trio.contracts import ABSENT, JsonValue

from ._faults import BANNED_KEYS, Place, kind_of, show
from ._operators import ARRAY, BOOLEAN, OPERATORS, Effort, Kind, Refusal, TooMuch, copy

_FORMS = {"$literal": (), "$ref": ("default",), "$map": (), "$op": ("args",)}  # each with its other fields
_PATH = re.compile(r"[A-Za-z0-9_-]++(?:\.[A-Za-z0-9_-]++){0,255}+")
_INDEX = re.compile(r"0|[1-9][0-9]{0,17}")


class _Skipped(enum.Enum):
    SKIPPED = enum.auto()


SKIPPED = _Skipped.SKIPPED
"""What stands for the value of a node that was skipped."""

# Each root's value. That of "nodes" is a function from a node's id to its value.
Roots: TypeAlias = dict[str, Any]
_Evaluate: TypeAlias = Callable[[Roots, Effort], JsonValue]


class Expression:
    """An expression that may read `config`, the `roots`, and `nodes.ID` for each id in `nodes`."""

    __slots__ = ("_evaluate", "_nodes", "nodes_read", "place", "reads_input")

    def __init__(self, place: Place, roots: Sequence[str], nodes: Collection[str] | None = None) -> None:
        self.place = place
        self.reads_input = False
        self.nodes_read: set[str] = set()
        self._nodes = nodes
        self._evaluate = self._compile(place, ("config", *roots, *(() if nodes is None else ("nodes",))))

    def evaluate(self, roots: Roots, kind: Kind | None = None) -> JsonValue:
        effort = Effort()
        try:
            value = self._evaluate(roots, effort)
            return copy(value if kind is None else _require(kind, value, self.place), effort)
        except TooMuch as error:
            raise self.place.error(str(error), "LIMIT_EXCEEDED") from None

    def holds(self, roots: Roots) -> bool:
        return bool(self.evaluate(roots, BOOLEAN))

    def _compile(self, place: Place, allowed: tuple[str, ...]) -> _Evaluate:
        value = place.value
        if isinstance(value, list):
            items = [self._compile(item, allowed) for item in place.items()]
            return lambda roots, effort: _counted([item(roots, effort) for item in items], effort)
        if not isinstance(value, dict):
            return _constant(value)
        marked = [key for key in value if key.startswith("$")]
        if not marked:
            members = [(key, self._compile(place[key], allowed)) for key in value]
            return lambda roots, effort: _counted({key: get(roots, effort) for key, get in members}, effort)
        form = next((key for key in marked if key in _FORMS), None)
        if form is None:
            advice = place.suggest(marked[0], _FORMS) or ' For data with such a key, use {"$literal": ...}.'
            place[marked[0]].report(f"{show(marked[0])} is no expression.{advice}", "INVALID_EXPRESSION")
            return _constant(None)
        place.has_fields([form], _FORMS[form])
        if form == "$literal":
            return _constant(value[form])
        return {"$ref": self._ref, "$map": self._map, "$op": self._op}[form](place, allowed)

    def _ref(self, place: Place, allowed: tuple[str, ...]) -> _Evaluate:
        default = self._compile(place["default"], allowed) if place["default"].given else None
        target = place["$ref"]
        segments = read_path(target)
        if not segments or not self._may_read(target, segments, allowed):
            return _constant(None)
        root, *path = segments
        node = path.pop(0) if root == "nodes" else None

        def ref(roots: Roots, effort: Effort) -> JsonValue:
            source = roots[root] if node is None else roots[root](node)
            found = ABSENT if source is SKIPPED else follow(source, path)
            if found is not ABSENT:
                return found
            if default is not None:
                return default(roots, effort)
            if source is SKIPPED:
                return None
            raise place.error(
                f'There is no value at {show(target.value)}. If it is optional, add a "default".'
            )

        return ref

    def _may_read(self, target: Place, segments: list[str], allowed: tuple[str, ...]) -> bool:
        root = segments[0]
        if root not in allowed:
            problem = f"{show(root)} cannot be read here. A path starts with one of: {', '.join(allowed)}."
        elif root != "nodes":
            self.reads_input |= root == "input"
            return True
        elif len(segments) == 1:
            problem = 'Name one node, as in "nodes.ID".'
        elif segments[1] in (nodes := self._nodes or ()):
            self.nodes_read.add(segments[1])
            return True
        else:
            advice = target.suggest(segments[1], nodes) or ' A node reads only those in its "dependsOn".'
            problem = f"There is no node {show(segments[1])} to read here.{advice}"
        target.report(problem, "INVALID_REFERENCE")
        return False

    def _map(self, place: Place, allowed: tuple[str, ...]) -> _Evaluate:
        place = place["$map"]
        place.has_fields(["items", "value"])
        items = self._compile(items_place := place["items"], allowed)
        value = self._compile(place["value"], tuple(dict.fromkeys([*allowed, "item", "index"])))

        def map(roots: Roots, effort: Effort) -> JsonValue:
            array = _counted(_require(ARRAY, items(roots, effort), items_place), effort)
            return [value(roots | {"item": item, "index": index}, effort) for index, item in enumerate(array)]

        return map

    def _op(self, place: Place, allowed: tuple[str, ...]) -> _Evaluate:
        places = place["args"].items()
        arguments = [self._compile(each, allowed) for each in places]
        if not place["$op"].names(OPERATORS, "operator", "INVALID_EXPRESSION"):
            return _constant(None)
        name = place["$op"].value
        operator = OPERATORS[name]
        if len(arguments) != len(operator.takes) and (places or place["args"].value in ([], ABSENT)):
            wanted = " and ".join(kind.name for kind in operator.takes)
            problem = f'{show(name)} takes {len(operator.takes)} "args" ({wanted}), not {len(arguments)}.'
            place["args"].report(problem, "INVALID_EXPRESSION")

        def op(roots: Roots, effort: Effort) -> JsonValue:
            values = []
            for argument, kind, where in zip(arguments, operator.takes, places, strict=True):
                value = _require(kind, argument(roots, effort), where)
                if operator.decided_by is not None and value is operator.decided_by:
                    return value
                if isinstance(value, str):
                    effort.spend_on(value)
                values.append(value)
            effort.spend(len(values))
            try:
                result = operator.apply(*values, effort) if operator.compares else operator.apply(*values)
            except Refusal as refusal:
                raise place.error(f"{show(name)} failed. {refusal}") from None
            return _counted(result, effort) if operator.builds else result

        return op


def read_path(place: Place) -> list[str]:
    """Give the segments of a dot path, or none if it is wrong."""
    is_path = isinstance(place.value, str) and _PATH.fullmatch(place.value)
    if not place.expect(is_path, 'a path of names and indexes, like "items.0.id"', "INVALID_REFERENCE"):
        return []
    segments: list[str] = place.value.split(".")
    if banned := BANNED_KEYS.intersection(segments):
        place.report(
            f"{show(min(banned))} is reserved in JavaScript, and cannot be read.", "INVALID_REFERENCE"
        )
    return segments


def follow(value: JsonValue, path: Sequence[str]) -> JsonValue:
    """Give what is at `path`, or `ABSENT`."""
    for segment in path:
        if isinstance(value, dict) and segment in value:
            value = value[segment]
        elif isinstance(value, list) and segment == "length":
            value = len(value)
        elif isinstance(value, list) and _INDEX.fullmatch(segment) and int(segment) < len(value):
            value = value[int(segment)]
        else:
            return ABSENT
    return value


def _constant(value: JsonValue) -> _Evaluate:
    return lambda roots, effort: value


def _counted(container: JsonValue, effort: Effort) -> JsonValue:
    effort.spend(len(container))
    return container


def _require(kind: Kind, value: JsonValue, place: Place) -> JsonValue:
    if type(value) not in kind.types:
        raise place.error(f"This must give {kind.name}, and gave {kind_of(value)}.")
    return value
