"""What became of every step of a call."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from ditto_trio.contracts import NodeResult, Usage

from .._describe.ports import WorkerAddress

StepStatus: TypeAlias = Literal[
    "not_started", "skipped", "succeeded", "failed", "cancelled", "unknown", "paused", "running"
]
StopReason: TypeAlias = Literal["error", "cancelled", "stopped", "shutdown", "paused"]


@dataclass(slots=True, kw_only=True, eq=False)
class StepRecord:
    """One step of one graph run. Times are seconds since the epoch.

    `"running"` is seen only while the call is in progress, and `"paused"` only in durable runs. `worker` is
    that of the last attempt, and `attempts` counts those that reached a handler or may have. `usage` is the
    `Usage` that its output carries, as those of model calls do. `label` is what its graph calls it for
    people, where the id says little.
    """

    id: str
    node: str
    graph_id: str
    run_id: str
    label: str | None = None
    depends_on: tuple[str, ...] = ()
    status: StepStatus = "not_started"
    input: Any = field(default=None, repr=False)
    output: Any = field(default=None, repr=False)
    error: BaseException | None = None
    worker: WorkerAddress | None = None
    attempts: int = 0
    usage: Usage | None = None
    started_at: float | None = None
    ended_at: float | None = None


@dataclass(slots=True, kw_only=True, eq=False)
class PlanRecord:
    """One run of a plan. `parent` is the plan that started it, if one did, and `error` is what it raised."""

    name: str
    parent: "PlanRecord | None" = field(default=None, repr=False)
    started_at: float
    ended_at: float | None = None
    error: BaseException | None = None


@dataclass(slots=True, kw_only=True, eq=False)
class GraphRecord:
    """One run of a graph. `parent` is the step that started it through `ctx.run` or `ctx.invoke`, if any.

    `stop_reason` and `stopped_at` are as in `RunRecord`, for this graph alone: a plan may outlive its stop.
    `plan` is the plan that ran it, if one did.
    """

    graph_id: str
    run_id: str
    steps: Mapping[str, StepRecord] = field(repr=False)
    parent: StepRecord | None = field(default=None, repr=False)
    plan: PlanRecord | None = field(default=None, repr=False)
    started_at: float
    stop_reason: StopReason | None = None
    stopped_at: float | None = None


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

    def __str__(self) -> str:
        from .table import table

        return table(self)


def usage_of(output: object) -> Usage | None:
    """Give the tokens that an output says it took."""
    usage = getattr(output.output if isinstance(output, NodeResult) else output, "usage", None)
    return usage if isinstance(usage, Usage) else None
