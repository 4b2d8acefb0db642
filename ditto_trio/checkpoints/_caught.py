"""An error that a plan has caught, as JSON, so that its replay takes the same `except` clause.

Rebuilding one imports nothing and calls no `__init__`: its class is looked for among the loaded exceptions.
"""

from contextlib import suppress
from typing import Any

from ditto_trio.contracts import ContractError, JsonObject, to_json


def describe_error(error: BaseException) -> JsonObject:
    """Give an error's classes and text, with those of its arguments and attributes that are plain JSON."""
    described = {
        "classes": [_name(cls) for cls in type(error).__mro__ if issubclass(cls, Exception)],
        "text": str(error),
        "args": [arg if _is_plain(arg) else None for arg in error.args],
        "attributes": {name: value for name, value in vars(error).items() if _is_plain(value)},
    }
    if isinstance(error, BaseExceptionGroup):
        described["members"] = [describe_error(member) for member in error.exceptions]
    copy: JsonObject = to_json(described)
    return copy


def rebuild_error(described: JsonObject) -> Exception:
    """Give an error with the same text, of the nearest class that this process has and can make."""
    args, text = list(described["args"]), described["text"]
    if "members" in described:
        args[1:] = [[rebuild_error(member) for member in described["members"]]]
    loaded = _loaded_classes(Exception, {})
    for cls in (loaded[name] for name in described["classes"] if name in loaded):
        with suppress(Exception):
            error = _make(cls, args, described["attributes"])
            with suppress(Exception):
                if str(error) == text:
                    return error
            # Its text comes from something that was not stored.
            names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
            twin = type(cls.__name__, (cls,), {**names, "__str__": lambda _: text, "_is_twin": True})
            return _make(twin, args, described["attributes"])
    return Exception(text)


def _make(cls: type[Exception], args: list[Any], attributes: JsonObject) -> Exception:
    error = cls.__new__(cls, *args)
    error.args = tuple(args)
    vars(error).update(attributes)
    return error


def _loaded_classes(cls: type[Exception], found: dict[str, type[Exception]]) -> dict[str, type[Exception]]:
    if "_is_twin" not in vars(cls):
        found[_name(cls)] = cls
        for subclass in type.__subclasses__(cls):
            _loaded_classes(subclass, found)
    return found


def _name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _is_plain(value: object) -> bool:
    if value is None or isinstance(value, str | int | float | list | dict):
        with suppress(ContractError):
            return bool(to_json(value) == value)
    return False
