"""Graphs, workers, and the runtime that routes the steps of one to the other."""

from typing import TYPE_CHECKING

from ._context import StopAdvice, WorkerContext
from ._core.lifecycle import RuntimeState
from ._define import define_node, define_worker, extend_worker
from ._describe.definition import NodeDefinition, WorkerDefinition
from ._describe.graph import Graph, Results
from ._describe.instrument import Instrument
from ._describe.options import RunOptions
from ._describe.ports import ArtifactStore, Execution, Invocation, Transport, WorkerAddress
from ._describe.services import RuntimeServices, create_runtime_services
from ._describe.signal import StopSignal
from ._describe.step_event import StepEvent
from ._describe.step_spec import START, Needs, Retry, Step, StepOptions, StepSpec, optional
from ._events.fabric import Event, EventFabric, EventFailure, LocalEventFabric
from ._loop import Loop
from ._plan import Plan
from ._records.record import (
    GraphRecord,
    PlanRecord,
    RunRecord,
    StepRecord,
    StepStatus,
    StopReason,
)
from ._runtime import Runtime
from ._stream import Stream
from ._workers.registry import WorkerHandle, WorkerInfo

if TYPE_CHECKING:
    from ._records.summary import RunSummary, SummaryRow
else:
    # Most programs never summarise a record, so these load when they are first named.
    def __getattr__(name):
        if name not in ("RunSummary", "SummaryRow"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from ._records import summary

        return getattr(summary, name)


__all__ = [
    "START",
    "ArtifactStore",
    "Event",
    "EventFabric",
    "EventFailure",
    "Execution",
    "Graph",
    "GraphRecord",
    "Instrument",
    "Invocation",
    "LocalEventFabric",
    "Loop",
    "Needs",
    "NodeDefinition",
    "Plan",
    "PlanRecord",
    "Results",
    "Retry",
    "RunOptions",
    "RunRecord",
    "RunSummary",
    "Runtime",
    "RuntimeServices",
    "RuntimeState",
    "Step",
    "StepEvent",
    "StepOptions",
    "StepRecord",
    "StepSpec",
    "StepStatus",
    "StopAdvice",
    "StopReason",
    "StopSignal",
    "Stream",
    "SummaryRow",
    "Transport",
    "WorkerAddress",
    "WorkerContext",
    "WorkerDefinition",
    "WorkerHandle",
    "WorkerInfo",
    "create_runtime_services",
    "define_node",
    "define_worker",
    "extend_worker",
    "optional",
]
