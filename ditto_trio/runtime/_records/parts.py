"""What a record is made of: steps, graph runs and plans."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from ditto_trio.contracts import Usage

from .._describe.ports import WorkerAddress

StepStatus: TypeAlias = Literal[
    "not_started", "skipped", "succeeded", "failed", "cancelled", "unknown", "paused", "running"
]
StopReason: TypeAlias = Literal["error", "cancelled", "stopped", "shutdown", "paused"]


@dataclass(slots=True, kw_only=True, eq=False)
class StepRecord:
    """One step of one graph run. Times are seconds since the epoch.

    `"running"` is seen only while the call is in progress, and `"paused"` only in durable runs. `worker` is
    that of the last attempt, and `attempts` counts those that reached a handler or may have.
    `unknown_attempts` counts the earlier ones whose outcome is unknown: they may still be running, even if
    the step then succeeded. `usage` is the `Usage` that its output carries, as those of model calls do.
    `label` is what its graph calls it for people, where the id says little.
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
    unknown_attempts: int = 0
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
