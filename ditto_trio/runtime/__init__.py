"""Graphs, workers, and the runtime that routes the steps of one to the other."""

from ._context import WorkerContext
from ._describe.definition import NodeDefinition, WorkerDefinition, define_node, define_worker, extend_worker
from ._describe.graph import Graph, Results
from ._describe.options import RunOptions
from ._describe.ports import ArtifactStore, Execution, Instrument, Invocation, Transport, WorkerAddress
from ._describe.services import RuntimeServices, create_runtime_services
from ._describe.signal import StopSignal
from ._describe.step_spec import START, Retry, Step, StepOptions, optional
from ._events.fabric import Event, EventFabric, EventFailure, LocalEventFabric
from ._loop import Loop
from ._plan import Plan
from ._records.record import (
    GraphRecord,
    PlanRecord,
    RunRecord,
    RunSummary,
    StepRecord,
    StepStatus,
    StopReason,
    SummaryRow,
)
from ._runtime import Runtime
from ._stream import StepEvent, Stream
from ._workers.registry import WorkerHandle, WorkerInfo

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
    "Step",
    "StepEvent",
    "StepOptions",
    "StepRecord",
    "StepStatus",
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
