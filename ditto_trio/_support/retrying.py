"""Trying an HTTP request again after passing trouble."""

import email.utils
import logging
import random
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import TypeVar

import anyio

T = TypeVar("T")

FIRST_BACKOFF = 0.5
LONGEST_BACKOFF = 8.0

_logger = logging.getLogger("ditto_trio.http")


def is_passing(status: int) -> bool:
    """Say whether a request that got this status may succeed later."""
    return status in (408, 429) or status >= 500


def retry_after(headers: Mapping[str, str]) -> float | None:
    """Give the seconds that a reply's headers ask us to wait."""
    header = headers.get("retry-after", "")
    with suppress(ValueError):
        return seconds if (seconds := float(header)) >= 0 else None
    with suppress(ValueError, OverflowError):
        if date := email.utils.parsedate_tz(header):
            return max(email.utils.mktime_tz(date) - time.time(), 0)
    return None


def _is_retryable(error: Exception) -> bool:
    return bool(getattr(error, "retryable", False))


async def with_retries(
    attempt: Callable[[], Awaitable[T]],
    *,
    max_retries: int = 2,
    may_retry: Callable[[Exception], bool] = _is_retryable,
    log: logging.Logger = _logger,
) -> T:
    """Call `attempt` again while it raises an error whose `retryable` is true.

    The wait is the error's `retry_after`, or else doubles each time. If it would pass the caller's deadline,
    the error is raised at once.
    """
    for retries in range(max_retries):
        try:
            return await attempt()
        except Exception as error:
            wait = getattr(error, "retry_after", None)
            if wait is None:
                wait = min(FIRST_BACKOFF * 2**retries, LONGEST_BACKOFF) * random.uniform(0.5, 1)
            if not may_retry(error) or anyio.current_time() + wait >= anyio.current_effective_deadline():
                raise
            log.info("Trying again in %.1f s: %s", wait, error)
        await anyio.sleep(wait)
    return await attempt()
