"""What an argument or a setting may hold. A section declares each key once, with its default and its rule."""

import math
from collections.abc import Callable
from types import MappingProxyType
from typing import Any, NamedTuple, NoReturn, TypeVar, cast, dataclass_transform

from ditto_trio.contracts import ConfigError

from .contract import wire_name

T = TypeVar("T")

_LONGEST_MILLISECONDS = 2**31 - 1


class Rule(NamedTuple):
    """The values that the file may give for a key, and how one becomes the Python value."""

    expects: str
    accepts: Callable[[Any], bool]
    convert: Callable[[Any], Any] = lambda value: value
    expects_in_code: str = ""  # where Python spells it differently from YAML

    def check(self, name: str, value: T) -> T:
        """Give back an argument that was passed in code, or refuse it."""
        if not self.accepts(value):
            raise ConfigError(f"{name} must be {self.expects_in_code or self.expects}, not {value!r}.")
        return value


def whole(low: int, high: int = 2**53) -> Rule:
    """Accept an integer in a range."""
    bounds = f"of at least {low}" if high == 2**53 else f"from {low} to {high}"
    return Rule(f"a whole number {bounds}", lambda value: type(value) is int and low <= value <= high)


def number(low: float, high: float) -> Rule:
    """Accept any number in a range."""
    return Rule(f"a number from {low} to {high}", lambda v: type(v) in (int, float) and low <= v <= high)


def unlimited_or(rule: Rule) -> Rule:
    """Also accept infinity."""
    return Rule(
        f"{rule.expects}, or .inf",
        lambda v: v == math.inf or rule.accepts(v),
        rule.convert,
        f"{rule.expects}, or math.inf for no limit",
    )


def one_of(*choices: str) -> Rule:
    """Accept one of some words, in any letter case."""
    return Rule(f"one of {', '.join(choices)}", lambda v: type(v) is str and v.lower() in choices, str.lower)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _is_finite(value: object) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_finite, value.values() if isinstance(value, dict) else value))
    return value != math.inf


MILLISECONDS = whole(1, _LONGEST_MILLISECONDS)._replace(convert=lambda value: value / 1000)
SECONDS = Rule("a number of seconds above 0", lambda value: _is_number(value) and value > 0)
DELAY = Rule("a number of seconds from 0 up", lambda value: _is_number(value) and value >= 0)
LIMIT = unlimited_or(whole(1))._replace(expects_in_code="a whole number from 1 up, or math.inf for no limit")
TEXT = Rule("a string that is not empty", lambda value: type(value) is str and value != "")
TEXTS = Rule(
    "a list of strings, like [END]",
    lambda v: type(v) is list and all(map(TEXT.accepts, v)),
    tuple,
    'a list of strings, like ["END"]',
)
OBJECT = Rule("a mapping of JSON values", lambda v: type(v) is dict and _is_finite(v), MappingProxyType)


class Setting(NamedTuple):
    """One key of the file: its default, and its rule or the section that it opens."""

    default: Any
    rule: "Rule | type[Section]"
    key: str


def setting(rule: Rule, *, default: T, key: str = "") -> T:
    """Declare a value. Its key in the file is the field's name in camelCase, unless one is given."""
    return Setting(default, rule, key)  # type: ignore[return-value]


def section(default: T, *, key: str = "") -> T:
    """Declare a nested section, with its defaults."""
    return Setting(default, type(default), key)  # type: ignore[return-value, arg-type]


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Section:
    """A frozen group of settings. Not a dataclass, since twenty of those add 10 ms to every import."""

    def __init_subclass__(cls) -> None:
        declared = {name: value for name, value in vars(cls).items() if isinstance(value, Setting)}
        _declared[cls] = {name: s._replace(key=s.key or wire_name(name)) for name, s in declared.items()}

    def __init__(self, **values: Any) -> None:
        vars(self).update({name: values.pop(name, s.default) for name, s in settings_of(type(self)).items()})
        if values:
            raise TypeError(f"{type(self).__name__} has no setting {', '.join(values)}")

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"cannot assign to {name!r}: the configuration is frozen")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in vars(self).items())})"


_declared: dict[type[Section], dict[str, Setting]] = {}


def settings_of(section: type[Section]) -> dict[str, Setting]:
    """Give a section's settings by their Python names."""
    return _declared[section]


def check_overrides(section: type[Section], **options: object) -> None:
    """Hold options that were given in code to the rules of the keys that they override."""
    for name, value in options.items():
        cast(Rule, settings_of(section)[name].rule).check(name, value)
