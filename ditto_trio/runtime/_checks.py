"""Checks of what callers pass."""

import inspect
import math

from ditto_trio.contracts import ConfigError, GraphError


def check_count(name: str, value: float) -> float:
    """Give back a limit on a number of things, or refuse it."""
    if value != math.inf and (type(value) is not int or value < 1):
        raise ConfigError(
            f"{name} must be a whole number from 1 up, or math.inf for no limit, not {value!r}."
        )
    return value


def check_seconds(name: str, value: float) -> float:
    """Give back a duration, or refuse it."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not value >= 0:
        raise ConfigError(f"{name} must be a number of seconds from 0 up, not {value!r}.")
    return value


def name_of_function(fn: object, method: str) -> str:
    """Give the name that records and errors know the function of a plan or a stream by, or refuse it."""
    if not callable(fn):
        if inspect.iscoroutine(fn):
            fn.close()  # spares the caller a second complaint, that it was never awaited
        raise GraphError(
            f"{method} takes an async function and its arguments, as in {method}(fn, x), "
            f"not a {type(fn).__name__}."
        )
    return getattr(getattr(fn, "func", fn), "__name__", method)
