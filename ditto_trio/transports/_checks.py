"""Checks of the options that the transports share."""

from ditto_trio.contracts import ConfigError


def check_bytes(name: str, value: float, *, least: int = 1) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value >= least:
        raise ConfigError(f"{name} must be a number of bytes, {least} or more, not {value!r}.")
    return value
