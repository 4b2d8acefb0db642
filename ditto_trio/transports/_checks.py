"""Checks of the options that the transports share."""

from ditto_trio._support.rules import DELAY, SECONDS
from ditto_trio.contracts import ConfigError

BODY_LIMIT = 2**20

BYTES = DELAY._replace(expects="a number of bytes, 0 or more")
SOME_BYTES = SECONDS._replace(expects="a number of bytes, 1 or more")


def check_token(token: str) -> str:
    if not isinstance(token, str) or not token.strip():
        raise ConfigError("The worker token must not be blank. Both ends need the same one.")
    if token != token.strip() or not token.isascii() or not token.isprintable():
        raise ConfigError(
            "The worker token has a space or a line break at an end, or a character that HTTP does not allow."
        )
    return token
