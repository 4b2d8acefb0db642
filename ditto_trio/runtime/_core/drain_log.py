"""Saying in the log what a slow stop is waiting for."""

import logging

logger = logging.getLogger("ditto_trio.runtime")

_NAMES_IN_LOG = 20


def log_wait(who: str, names: list[str]) -> None:
    more = f"; and {len(names) - _NAMES_IN_LOG} more" if len(names) > _NAMES_IN_LOG else ""
    logger.warning("%s and waits for: %s%s", who, "; ".join(sorted(names)[:_NAMES_IN_LOG]), more)
