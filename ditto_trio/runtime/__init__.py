"""Graphs, workers, and the runtime that routes the steps of one to the other."""

from ._context import WorkerContext
from ._definition import NodeDefinition, WorkerDefinition, define_node, define_worker, extend_worker
from ._events import Event, EventFabric, EventFailure, LocalEventFabric
from ._graph import Graph, Results
from ._loop import Loop
from ._options import RunOptions
from ._plan import Plan
from ._ports import ArtifactStore, Execution, Instrument, Invocation, Transport, WorkerAddress
from ._record import GraphRecord, RunRecord, StepRecord
from ._registry import WorkerHandle, WorkerInfo
from ._runtime import Runtime
from ._services import RuntimeServices, create_runtime_services
from ._signal import StopSignal
from ._steps import START, Retry, Step, StepOptions, optional
from ._stream import StepEvent, Stream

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
    "Results",
    "Retry",
    "RunOptions",
    "RunRecord",
    "Runtime",
    "RuntimeServices",
    "Step",
    "StepEvent",
    "StepOptions",
    "StepRecord",
    "StopSignal",
    "Stream",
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
