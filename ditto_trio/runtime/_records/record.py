"""What became of every step of a call."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ditto_trio.contracts import NodeResult, Usage

from .parts import GraphRecord, PlanRecord, StepRecord, StepStatus, StopReason

if TYPE_CHECKING:
    from .summary import RunSummary

__all__ = [
    "GraphRecord",
    "PlanRecord",
    "RunRecord",
    "StepRecord",
    "StepStatus",
    "StopReason",
    "usage_of",
]


@dataclass(slots=True, kw_only=True, eq=False)
class RunRecord:
    """Pass one as `record=`, and read it afterwards, however the call ended.

    `steps` is for the latest top-level graph, and `graphs` holds every graph run, nested ones too, in the
    order they began. `stop_reason` is `None` for a call that ran to its end; otherwise `stopped_at` is when
    it was first told to stop. `error` is what the call raised, unless that was a cancellation.
    Printing a record gives a table.
    """

    steps: Mapping[str, StepRecord] = field(default_factory=dict)
    graphs: list[GraphRecord] = field(default_factory=list, repr=False)
    stop_reason: StopReason | None = None
    stopped_at: float | None = None
    error: BaseException | None = None

    def summary(self) -> "RunSummary":
        """Give the run as a tree of plans, graphs and steps, as the table and the timeline show it."""
        from .summary import summarise_run  # most programs never need it, or the table

        return summarise_run(self.graphs, self.stop_reason, self.stopped_at, self.error)

    def __str__(self) -> str:
        from .table import table_of

        return table_of(self.summary())


def usage_of(output: object) -> Usage | None:
    """Give the tokens that an output says it took. A failed result keeps them in its error."""
    if isinstance(output, NodeResult):
        return usage_of(output.output) or usage_of(output.error)
    usage = getattr(output, "usage", None)
    return usage if isinstance(usage, Usage) else None
