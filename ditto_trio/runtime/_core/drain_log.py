"""Saying in the log what a slow stop is waiting for."""

import logging
from typing import Protocol

import anyio

logger = logging.getLogger("ditto_trio.runtime")

SLOW_DRAIN = 5.0  # seconds until the log names the steps that a drain is waiting for
_NAMES_IN_LOG = 20


class Draining(Protocol):
    """A call that has been halted."""

    kind: str
    name: str
    done: anyio.Event

    def running_steps(self) -> list[str]: ...


def log_wait(who: str, names: list[str]) -> None:
    more = f"; and {len(names) - _NAMES_IN_LOG} more" if len(names) > _NAMES_IN_LOG else ""
    logger.warning("%s and waits for: %s%s", who, "; ".join(sorted(names)[:_NAMES_IN_LOG]), more)


async def log_slow_drain(call: Draining, reason: str) -> None:
    patience = SLOW_DRAIN
    while True:
        with anyio.move_on_after(patience, shield=True):
            return await call.done.wait()
        log_wait(f"The {call.kind} {call.name!r} is stopping ({reason})", call.running_steps())
        patience *= 2
