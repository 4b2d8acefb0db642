"""What may be said of an error without giving away its message."""

import traceback
from collections.abc import Callable
from pathlib import PurePath

from ditto_trio.contracts import DittoError

from .waiting import first_error

# By code or by type. Work that somebody chose to end, or that waits for somebody, has not failed.
_NOT_FAILURES = {
    "CANCELLED": "cancelled",
    "Cancelled": "cancelled",
    "CancelledError": "cancelled",
    "RUN_STOPPED": "stopped",
    "RUN_PAUSED": "paused",
    "UNKNOWN_OUTCOME": "paused",
}


class ErrorSummary(Exception):
    """Stands for an error where the error itself cannot go: in a report, and in a record that was loaded."""

    def __init__(self, type: str, code: str | None, raised_at: str | None, message: str | None) -> None:
        super().__init__(type, code, raised_at, message)
        self.type, self.code, self.raised_at, self.message = type, code, raised_at, message

    def __str__(self) -> str:
        return f"{self.type} {self.code}" if self.code else self.type

    @property
    def status(self) -> str:
        """What became of the work that raised it: "failed", "cancelled", "stopped" or "paused"."""
        return _NOT_FAILURES.get(self.code or self.type, "failed")


def summarise(error: BaseException, *, with_message: bool = False) -> ErrorSummary:
    """Give an error's type, code and place. A group is known by its first member."""
    if isinstance(error, ErrorSummary):
        return ErrorSummary(error.type, error.code, error.raised_at, error.message if with_message else None)
    error = first_error(error)
    raised_at = None
    for frame, line in traceback.walk_tb(error.__traceback__):
        if not frame.f_globals.get("__name__", "").startswith("ditto_trio.runtime."):
            raised_at = f"{PurePath(frame.f_code.co_filename).name}:{line} in {frame.f_code.co_name}"
    code = error.code if isinstance(error, DittoError) else None
    return ErrorSummary(type(error).__name__, code, raised_at, text_of(error, str) if with_message else None)


def text_of(value: object, convert: Callable[[object], str]) -> str:
    """Call `str` or `repr`. A run that went wrong is when an object is likely to be too broken for them."""
    try:
        return convert(value)
    except Exception:
        return f"<{type(value).__name__}>"
