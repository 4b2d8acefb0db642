"""Checks of the options that the transports share."""

from ditto_trio.contracts import ConfigError

BODY_LIMIT = 2**20


def check_bytes(name: str, value: float, *, least: int = 1) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value >= least:
        raise ConfigError(f"{name} must be a number of bytes, {least} or more, not {value!r}.")
    return value


def check_token(token: str) -> str:
    if not isinstance(token, str) or not token.strip():
        raise ConfigError("The worker token must not be blank. Both ends need the same one.")
    if token != token.strip() or not token.isascii() or not token.isprintable():
        raise ConfigError(
            "The worker token has a space or a line break at an end, or a character that HTTP does not allow."
        )
    return token
