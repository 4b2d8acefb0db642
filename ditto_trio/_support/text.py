"""Text that every encoder and every vendor accepts."""

from typing import Any, TypeVar, cast

T = TypeVar("T")


def well_formed(value: T) -> T:
    """Give a string, or JSON data, with U+FFFD for each lone surrogate. A pair becomes its character."""
    return cast(T, _mend(value))


def _mend(value: Any) -> Any:
    if isinstance(value, str):
        return (
            value if value.isascii() else value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        )
    if isinstance(value, dict):
        return {_mend(key): _mend(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_mend(item) for item in value]
    return value
