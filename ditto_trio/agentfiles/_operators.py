"""The operators of expressions. Values behave as in JavaScript, except that nothing is coerced."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from ditto_trio.contracts import JsonValue

MAX_EFFORT = 2_000_000
MAX_RESULT_DEPTH = 200
_CHARACTERS_PER_VALUE = 64


class Refusal(Exception):
    """An operator cannot give a result. The expression that called it adds the place."""


class TooMuch(Exception):
    """An evaluation has gone past a limit."""


class Effort:
    """Counts the values that one evaluation handles.

    Evaluating holds up the event loop, and a few nested `$map`s could otherwise do so for years.
    """

    __slots__ = ("_left",)

    def __init__(self) -> None:
        self._left = MAX_EFFORT

    def spend(self, values: int) -> None:
        self._left -= values
        if self._left < 0:
            raise TooMuch(f"This expression handles more than {MAX_EFFORT:,} values. Do that work in a node.")

    def spend_on(self, value: JsonValue) -> None:
        """Count the members of a container, or the length of a string."""
        if isinstance(value, list | dict):
            self.spend(len(value))
        elif isinstance(value, str):
            self.spend(len(value) // _CHARACTERS_PER_VALUE)


def copy(value: JsonValue, effort: Effort, depth: int = 0) -> JsonValue:
    effort.spend_on(value)
    if depth > MAX_RESULT_DEPTH:
        raise TooMuch(f"This expression's value is nested more than {MAX_RESULT_DEPTH} deep.")
    if isinstance(value, list):
        return [copy(item, effort, depth + 1) for item in value]
    if isinstance(value, dict):
        return {key: copy(item, effort, depth + 1) for key, item in value.items()}
    return value


def equal(left: JsonValue, right: JsonValue, effort: Effort) -> bool:
    """Compare deeply. Unlike in Python, `true` is not 1, and 0 is not -0."""
    pairs = [(left, right)]
    while pairs:
        left, right = pairs.pop()
        effort.spend_on(left)
        if isinstance(left, list) and isinstance(right, list) and len(left) == len(right):
            pairs += zip(left, right, strict=True)
        elif isinstance(left, dict) and isinstance(right, dict) and left.keys() == right.keys():
            pairs += ((left[key], right[key]) for key in left)
        elif _is_number(left) and _is_number(right):
            if left != right or _is_negative_zero(left) != _is_negative_zero(right):
                return False
        elif type(left) is not type(right) or isinstance(left, list | dict) or left != right:
            return False
    return True


def as_number(number: float) -> float:
    """Give a whole number as an int. JavaScript has one type for both, so `2.0` must do for a limit."""
    is_whole = number.is_integer() and abs(number) <= 2**53 and not _is_negative_zero(number)
    return int(number) if is_whole else number


def _is_number(value: JsonValue) -> bool:
    return type(value) in (int, float)


def _is_negative_zero(number: float) -> bool:
    return number == 0 and math.copysign(1, number) < 0


def _arithmetic(apply: Callable[[float, float], float]) -> Callable[[float, float], float]:
    def calculate(left: float, right: float) -> float:
        try:
            result = apply(float(left), float(right))
        except OverflowError:
            result = math.inf
        if not math.isfinite(result):
            raise Refusal("The result is too large to be a number.")
        return as_number(result)

    return calculate


def _length(value: str | list[Any]) -> int:
    if isinstance(value, str):  # in UTF-16 units, so an emoji counts twice
        return len(value.encode("utf-16-le", "surrogatepass")) // 2
    return len(value)


def _at(array: list[Any], index: float) -> JsonValue:
    if not array:
        raise Refusal("The array is empty.")
    if index != int(index) or not 0 <= index < len(array):
        raise Refusal(f"The index must be a whole number from 0 to {len(array) - 1}.")
    return array[int(index)]


class Kind(NamedTuple):
    name: str
    types: tuple[type, ...]


BOOLEAN = Kind("a boolean", (bool,))
ARRAY = Kind("an array", (list,))
OBJECT = Kind("an object", (dict,))
_NUMBER = Kind("a number", (int, float))
_SIZED = Kind("a string or an array", (str, list))
_ANY = Kind("any value", (bool, int, float, str, list, dict, type(None)))


class Operator(NamedTuple):
    takes: tuple[Kind, ...]
    apply: Callable[..., JsonValue]
    decided_by: bool | None = None  # a first argument that is the result, whatever the second is
    builds: bool = False  # it makes a new container, whose members count as effort
    compares: bool = False  # it takes the effort as its last argument


OPERATORS = {
    "eq": Operator((_ANY, _ANY), equal, compares=True),
    "ne": Operator((_ANY, _ANY), lambda *arguments: not equal(*arguments), compares=True),
    "lt": Operator((_NUMBER, _NUMBER), operator.lt),
    "lte": Operator((_NUMBER, _NUMBER), operator.le),
    "gt": Operator((_NUMBER, _NUMBER), operator.gt),
    "gte": Operator((_NUMBER, _NUMBER), operator.ge),
    "add": Operator((_NUMBER, _NUMBER), _arithmetic(operator.add)),
    "subtract": Operator((_NUMBER, _NUMBER), _arithmetic(operator.sub)),
    "and": Operator((BOOLEAN, BOOLEAN), operator.and_, decided_by=False),
    "or": Operator((BOOLEAN, BOOLEAN), operator.or_, decided_by=True),
    "not": Operator((BOOLEAN,), operator.not_),
    "length": Operator((_SIZED,), _length),
    "isEmpty": Operator((ARRAY,), operator.not_),
    "first": Operator((ARRAY,), lambda array: _at(array, 0)),
    "dropFirst": Operator((ARRAY,), lambda array: array[1:], builds=True),
    "at": Operator((ARRAY, _NUMBER), _at),
    "append": Operator((ARRAY, _ANY), lambda array, item: [*array, item], builds=True),
    "concat": Operator((ARRAY, ARRAY), operator.add, builds=True),
    "merge": Operator((OBJECT, OBJECT), operator.or_, builds=True),
}
