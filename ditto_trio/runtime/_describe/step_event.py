"""What streams and listeners hear of a step."""

from dataclasses import dataclass
from typing import Any, Literal

from ditto_trio._support.contract import Contract

from .._records.record import StepStatus


@dataclass(frozen=True, slots=True, kw_only=True)
class StepEvent(Contract):
    """A step has started, has reported something, or has ended.

    `payload` is what the handler gave to `ctx.report`, or the output of a step that has ended with one.
    A step that is skipped, is restored from a checkpoint, or fails before it reaches a worker, ends without
    having started. What a plan reports has the plan's name as its `graph_id`, and no step.
    """

    kind: Literal["started", "report", "ended"]
    graph_id: str
    run_id: str
    step_id: str
    node: str
    worker_id: str | None = None
    status: StepStatus
    payload: Any = None

    @property
    def error(self) -> BaseException | None:
        """What an ended step raised, or the error of its failed result. It is no part of the event's JSON."""
        return None


class FailedStepEvent(StepEvent):
    """Holds the exception outside the fields, so that events can still be sent on as JSON."""

    __slots__ = ("error",)
