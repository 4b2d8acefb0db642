"""Checks of the numbers that options take."""

import math

from ditto_trio.contracts import ConfigError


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
