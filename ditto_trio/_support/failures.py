"""The one way in which a worker's exception becomes a failed `NodeResult`."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from ditto_trio.contracts import DittoError, ErrorInfo, NodeResult

from .waiting import first_error


class ScriptAssertionError(AssertionError):
    """A test's own `assert` that failed inside a scripted function. It is never turned into a result."""


class Failures(NamedTuple):
    """How one worker tells of failures.

    A `DittoError` keeps its text, and its code unless `code_of` gives another. A `TimeoutError` is told as
    `timeout`, if that is given. Any other exception may quote a secret, so it goes to `log` and is told as
    `unexpected`.
    """

    log: logging.Logger
    unexpected: ErrorInfo
    timeout: ErrorInfo | None = None
    code_of: Callable[[DittoError], str] = lambda error: error.code

    def result(self, node: str, error: BaseException) -> NodeResult[Any]:
        """Give the result of a call of `node` that ended with `error`."""
        info = self._describe(node, first_error(error))  # a backend may have a task group of its own
        timed_out = self.timeout is not None and info.code == self.timeout.code
        return NodeResult(node=node, status="timeout" if timed_out else "failed", error=info)

    def _describe(self, node: str, error: BaseException) -> ErrorInfo:
        if isinstance(error, ScriptAssertionError):
            raise error
        if isinstance(error, TimeoutError) and self.timeout is not None:
            return self.timeout
        if isinstance(error, DittoError):
            return ErrorInfo(
                code=self.code_of(error),
                message=str(error),
                retryable=getattr(error, "retryable", None),
                usage=getattr(error, "usage", None),
            )
        self.log.error("%s failed in its backend", node, exc_info=error)
        return self.unexpected
