"""What can be wrong with an agent file, and the places that it can be wrong at."""

import difflib
import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ditto_trio._support.contract import Contract
from ditto_trio.contracts import ABSENT, DittoError, JsonValue

MAX_FAULTS = 1000
BANNED_KEYS = frozenset({"__proto__", "prototype", "constructor"})
ID = r"[A-Za-z_][A-Za-z0-9_-]*"

_LONGEST_SHOWN = 80
_LONGEST_KEY_SHOWN = 200
_MOST_TO_COMPARE = 40  # looking for a similar name is slow


@dataclass(frozen=True, slots=True, kw_only=True)
class Diagnostic(Contract):
    """One fault. `path` is a JSON pointer into the file, which is empty for the file as a whole."""

    code: str
    path: str
    message: str
    graph_id: str | None = None
    node_id: str | None = None

    def __str__(self) -> str:
        where = f" at {json.dumps(self.path)[1:-1]}" if self.path else ""
        return f"{self.code}{where}: {self.message}"


class AgentFileError(DittoError):
    """An agent file is wrong, or an expression or a `require` failed in a run. `code` is the first one's."""

    code = "INVALID_VALUE"

    def __init__(
        self, message: str, *, code: str | None = None, diagnostics: Sequence[Diagnostic] = ()
    ) -> None:
        super().__init__(message, code=code)
        self.diagnostics = tuple(diagnostics)


def error_of(diagnostics: Sequence[Diagnostic]) -> AgentFileError:
    return AgentFileError("\n".join(map(str, diagnostics)), code=diagnostics[0].code, diagnostics=diagnostics)


class Place:
    """A value in the file, with the way to it. All places of a file report to one list of faults.

    A method that expects some kind of value reports any other kind, and gives an empty value so that checking
    can go on. It is silent about a value that is missing: `has_fields` reports those that are required.
    """

    __slots__ = ("faults", "key", "parent", "value")

    def __init__(self, value: JsonValue, parent: "Place | None" = None, key: str | int = "") -> None:
        self.value = value
        self.parent = parent
        self.key = key
        self.faults: list[Diagnostic] = [] if parent is None else parent.faults

    def __getitem__(self, key: str) -> "Place":
        return Place(self.value.get(key, ABSENT) if isinstance(self.value, dict) else ABSENT, self, key)

    @property
    def given(self) -> bool:
        return self.value is not ABSENT

    def diagnostic(self, message: str, code: str = "INVALID_VALUE") -> Diagnostic:
        way: list[Place] = []
        place = self
        while place.parent is not None:
            way.insert(0, place)
            place = place.parent
        keys = [str(place.key)[:_LONGEST_KEY_SHOWN] for place in way]
        graph_id = keys[1] if len(keys) > 1 and keys[0] == "graphs" else None
        node_id = way[3]["id"].value if graph_id and len(keys) > 3 and keys[2] == "nodes" else None
        return Diagnostic(
            code=code,
            path="".join("/" + key.replace("~", "~0").replace("/", "~1") for key in keys),
            message=message,
            graph_id=graph_id,
            node_id=node_id if isinstance(node_id, str) else None,
        )

    def error(self, message: str, code: str = "INVALID_VALUE") -> AgentFileError:
        """Give an error to raise now."""
        return error_of([self.diagnostic(message, code)])

    def report(self, message: str, code: str = "INVALID_VALUE") -> None:
        """Note a fault, for `raise_faults` to raise with the others."""
        self.faults.append(self.diagnostic(message, code))
        if len(self.faults) >= MAX_FAULTS:
            enough = f"Checking stopped after {MAX_FAULTS} faults. There may be more."
            raise error_of([*self.faults, Diagnostic(code="LIMIT_EXCEEDED", path="", message=enough)])

    def suggest(self, name: str, known: Collection[str]) -> str:
        """Give a sentence that offers a similar name, if there is one and it is cheap to find."""
        if max(len(known), len(self.faults), len(name)) > _MOST_TO_COMPARE:
            return ""
        by_lower = {each.lower(): each for each in known if len(each) <= _MOST_TO_COMPARE}
        close = difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=0.7)
        return f" Did you mean {show(by_lower[close[0]])}?" if close else ""

    def raise_faults(self) -> None:
        if self.faults:
            raise error_of(self.faults)

    def expect(self, holds: object, what: str, code: str = "INVALID_VALUE") -> bool:
        if self.given and not holds:
            self.report(f"Expected {what}, not {show(self.value)}.", code)
        return self.given and bool(holds)

    def has_fields(self, required: Sequence[str], optional: Sequence[str] = ()) -> bool:
        """Report missing and unknown fields, and say whether this is an object at all."""
        if not self.expect(isinstance(self.value, dict), "an object"):
            return False
        known = [*required, *optional]
        for key in self.value:
            if key not in known:
                advice = self.suggest(key, known) or f" The fields here are {', '.join(known)}."
                self[key].report(f"There is no field {show(key)}.{advice}", "UNKNOWN_FIELD")
        for key in required:
            if key not in self.value:
                self[key].report(f"The field {show(key)} is missing.")
        return True

    def items(self, *, may_be_empty: bool = True) -> list["Place"]:
        what = "an array" if may_be_empty else "an array that is not empty"
        if not self.expect(isinstance(self.value, list) and (may_be_empty or self.value), what):
            return []
        return [Place(item, self, index) for index, item in enumerate(self.value)]

    def members(self, *, named_by_ids: bool = True) -> Iterator[tuple[str, "Place"]]:
        if self.expect(isinstance(self.value, dict), "an object"):
            for key in self.value:
                if named_by_ids:
                    Place(key, self, key).id()
                yield key, self[key]

    def text(self) -> str:
        is_text = isinstance(self.value, str) and self.value.strip()
        return self.value if self.expect(is_text, "a string that is not blank") else ""

    def id(self) -> str:
        """Give a string even if it is no id, so that what refers to it is not reported as well."""
        is_text = isinstance(self.value, str)
        what = "an id (a letter or _, then letters, digits, _ or -)"
        if self.expect(is_text and re.fullmatch(ID, self.value), what) and self.value in BANNED_KEYS:
            self.report(f"{show(self.value)} is reserved in JavaScript. Choose another name.")
        return self.value if is_text else ""

    def count(self) -> int:
        is_count = type(self.value) is int and self.value >= 1
        return self.value if self.expect(is_count, "a whole number from 1 up") else 1

    def names(self, known: Collection[str], what: str, code: str) -> bool:
        """Say whether this is one of the `known` names."""
        if not self.expect(isinstance(self.value, str), f"the name of a {what}"):
            return False
        if self.value not in known:
            self.report(f"There is no {what} {show(self.value)}.{self.suggest(self.value, known)}", code)
        return self.value in known


def show(value: Any) -> str:
    """Give a value of the file as a message shows it: short, and on one line."""
    if isinstance(value, dict | list):
        return kind_of(value)
    if isinstance(value, str) and len(value) > _LONGEST_SHOWN:
        value = value[:_LONGEST_SHOWN] + "..."
    return json.dumps(value, ensure_ascii=isinstance(value, str) and not value.isprintable())


def kind_of(value: Any) -> str:
    """Say what a value is without showing it. What flows through a run may be secret."""
    if isinstance(value, list):
        return "an array" if value else "an empty array"
    if isinstance(value, dict):
        return "an object"
    return {bool: "a boolean", str: "a string", type(None): "null"}.get(type(value), "a number")
