"""The base of every contract, and the rules that turn its fields into wire names."""

import enum
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Final, TypeAlias

# `Any`, because a recursive alias would make every `metadata["key"]` need a cast. `to_json` does the check.
JsonValue: TypeAlias = Any
JsonObject: TypeAlias = Mapping[str, JsonValue]

DURATION_FIELDS = frozenset({"timeout", "ttl"})


class Absent(enum.Enum):
    """The default of a field for which `None` is a value."""

    ABSENT = enum.auto()

    def __repr__(self) -> str:
        return "ABSENT"


ABSENT: Final = Absent.ABSENT


class _FromMilliseconds:
    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        from pydantic_core import core_schema

        milliseconds = core_schema.int_schema(ge=0, le=2**53)
        return core_schema.no_info_after_validator_function(lambda value: value / 1000, milliseconds)


# The type of the fields in DURATION_FIELDS: seconds in Python, whole milliseconds on the wire.
Seconds: TypeAlias = Annotated[float, _FromMilliseconds()]


def wire_name(field: str) -> str:
    """Give the camelCase name that a field has in JSON."""
    head, *rest = field.split("_")
    return head + "".join(map(str.capitalize, rest)) + ("Ms" if field in DURATION_FIELDS else "")


class Contract:
    """The base of a frozen dataclass whose JSON is camelCase, with absent optional fields left out."""

    __slots__ = ()

    # A plain dict, so that defining a contract does not import pydantic.
    __pydantic_config__: ClassVar[dict[str, Any]] = {"alias_generator": wire_name, "extra": "forbid"}
