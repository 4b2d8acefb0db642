"""What has become of a step. Its status changes here and nowhere else, and only as `_NEXT` allows.

An *attempt* is one try at a step; a retry, or a move to another replica, is another.

Invariant: doubt is never forgotten. An `unknown` attempt may still be running, so no later one can make the
step `failed` or `cancelled`. One that succeeds leaves the doubt in `unknown_attempts`.
"""

from typing import Any

from ditto_trio._support.nodes import result_in
from ditto_trio.contracts import DittoError, NodeResult

from .._records.record import StepStatus
from .failures import is_pause

_NEXT: dict[StepStatus, set[StepStatus]] = {
    # Without running: its `bind` raised, no worker took it, or a checkpoint knows how it ended.
    "not_started": {"running", "skipped", "failed", "succeeded", "unknown", "paused"},
    # Back to the status before, if the worker refuses the attempt.
    "running": {"succeeded", "failed", "cancelled", "unknown", "paused", "not_started"},
    "failed": {"running", "failed", "unknown"},
    "unknown": {"running", "unknown"},
    "paused": {"cancelled"},  # its question was withdrawn
    "succeeded": set(),
    "cancelled": set(),
    "skipped": set(),
}


_MAY_BE_RESULTS = (NodeResult, dict)


def _is_in_doubt(error: BaseException) -> bool:
    """Say whether the work may have had its effect: a reply was lost, from a worker or from a store."""
    return isinstance(error, DittoError) and error.outcome_unknown and not is_pause(error)


class StepState:
    # Class attributes until they change, which for most steps is never.
    status: StepStatus = "not_started"
    error: BaseException | None = None
    attempts = 0
    unknown_attempts = 0  # before the latest one
    unconfirmed = False  # this attempt left remote work behind whose end nobody has confirmed
    marked_unknown = False  # this attempt is in doubt even if it returns
    paused = False

    def _move(self, status: StepStatus) -> None:
        assert status in _NEXT[self.status], f"a step cannot go from {self.status} to {status}"
        self.status = status

    def _or_unknown(self, status: StepStatus, error: BaseException | None) -> StepStatus:
        doubt = self.status == "unknown" or self.unknown_attempts or self.unconfirmed or self.marked_unknown
        return "unknown" if doubt or (error is not None and _is_in_doubt(error)) else status

    def is_sure_to_have_failed(self, error: BaseException) -> bool:
        return self._or_unknown("failed", error) == "failed"

    def mark_unknown(self) -> None:
        self.marked_unknown = True

    def skip(self) -> None:
        self._move("skipped")

    def begin_attempt(self) -> None:
        if self.status == "not_started":  # nearly always, so it is spared the table
            self.status = "running"
        else:
            self.unknown_attempts += self.status == "unknown"
            self.unconfirmed = self.marked_unknown = False
            self._move("running")
        self.attempts += 1

    def refuse_attempt(self, before: StepStatus) -> None:
        """The attempt never reached a handler, so it does not count."""
        self._move(before)
        self.attempts -= 1
        self.unknown_attempts -= before == "unknown"

    def end_with_output(self, output: Any) -> None:
        if (
            isinstance(output, _MAY_BE_RESULTS)
            and (result := result_in(output))
            and (error := result.exception())
        ):
            self.end_with_error(error)
        elif self.status == "running" and not self.marked_unknown:  # likewise
            self.status, self.error = "succeeded", None
        else:
            self._move("unknown" if self.marked_unknown else "succeeded")
            self.error = None

    def end_with_error(self, error: BaseException) -> None:
        """An attempt, or the whole step, has failed."""
        self._move(self._or_unknown("failed", error))
        self.error = error

    def end_early(self, interrupt: BaseException | None) -> None:
        """The step was paused or cancelled. If it was only waiting, its status stays."""
        if self.status == "running" and self.paused:
            self._move("paused")
        elif self.status == "running":
            self._move(self._or_unknown("cancelled", None))
            self.error = interrupt

    def keep_status(self, stored: StepStatus) -> None:
        if stored != self.status:
            self._move(stored)

    def withdraw(self) -> None:
        if self.status == "paused":
            self._move("cancelled")
