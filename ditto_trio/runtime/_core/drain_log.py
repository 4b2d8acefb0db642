"""Saying in the log what a slow stop is waiting for."""

import logging
from collections.abc import Callable

import anyio

logger = logging.getLogger("ditto_trio.runtime")

SLOW_DRAIN = 5.0  # seconds until the log names the steps that a drain is waiting for
_NAMES_IN_LOG = 20


def log_wait(who: str, names: list[str]) -> None:
    more = f"; and {len(names) - _NAMES_IN_LOG} more" if len(names) > _NAMES_IN_LOG else ""
    logger.warning("%s and waits for: %s%s", who, "; ".join(sorted(names)[:_NAMES_IN_LOG]), more)


async def log_slow_drain(who: str, done: anyio.Event, running: Callable[[], list[str]]) -> None:
    patience = SLOW_DRAIN
    while True:
        with anyio.move_on_after(patience, shield=True):
            return await done.wait()
        log_wait(who, running())
        patience *= 2
