"""An agent runtime on structured concurrency, for trio and asyncio."""

import importlib
import logging
from typing import TYPE_CHECKING

from .config import DefaultModel, ProviderConfig, RuntimeConfig, SandboxPolicy, load_config
from .contracts import (
    ABSENT,
    ConfigError,
    ContractError,
    DittoError,
    Embedder,
    ErrorInfo,
    GraphError,
    JsonObject,
    JsonValue,
    LoopLimitError,
    Message,
    MissingExtraError,
    NodeResult,
    NodeType,
    NoWorkerAvailableError,
    PermissionDeniedError,
    Reference,
    RunStoppedError,
    RuntimeClosedError,
    StepTimeoutError,
    ToolCall,
    TransportError,
    Usage,
    from_json,
    to_json,
)
from .runtime import (
    START,
    ArtifactStore,
    Event,
    EventFabric,
    EventFailure,
    Execution,
    Graph,
    GraphRecord,
    Instrument,
    Invocation,
    LocalEventFabric,
    Loop,
    NodeDefinition,
    Plan,
    PlanRecord,
    Results,
    Retry,
    RunOptions,
    RunRecord,
    Runtime,
    RuntimeServices,
    Step,
    StepEvent,
    StepOptions,
    StepRecord,
    StopSignal,
    Stream,
    Transport,
    WorkerAddress,
    WorkerContext,
    WorkerDefinition,
    WorkerHandle,
    WorkerInfo,
    create_runtime_services,
    define_node,
    define_worker,
    extend_worker,
    optional,
)

if TYPE_CHECKING:
    from .workers.context import create_context_worker
    from .workers.infer import create_infer_worker
    from .workers.interaction import create_interaction_worker
    from .workers.memory import create_memory_worker
else:
    # The built-in workers are nearly half of the import time, so each loads when it is first named.
    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        worker = name.removeprefix("create_").removesuffix("_worker")
        return getattr(importlib.import_module(f".workers.{worker}", __name__), name)

    def __dir__():
        return {*globals(), *__all__}


__all__ = [
    "ABSENT",
    "START",
    "ArtifactStore",
    "ConfigError",
    "ContractError",
    "DefaultModel",
    "DittoError",
    "Embedder",
    "ErrorInfo",
    "Event",
    "EventFabric",
    "EventFailure",
    "Execution",
    "Graph",
    "GraphError",
    "GraphRecord",
    "Instrument",
    "Invocation",
    "JsonObject",
    "JsonValue",
    "LocalEventFabric",
    "Loop",
    "LoopLimitError",
    "Message",
    "MissingExtraError",
    "NoWorkerAvailableError",
    "NodeDefinition",
    "NodeResult",
    "NodeType",
    "PermissionDeniedError",
    "Plan",
    "ProviderConfig",
    "Reference",
    "PlanRecord",
    "Results",
    "Retry",
    "RunOptions",
    "RunRecord",
    "RunStoppedError",
    "Runtime",
    "RuntimeClosedError",
    "RuntimeConfig",
    "RuntimeServices",
    "SandboxPolicy",
    "Step",
    "StepEvent",
    "StepOptions",
    "StepRecord",
    "StepTimeoutError",
    "StopSignal",
    "Stream",
    "ToolCall",
    "Transport",
    "TransportError",
    "Usage",
    "WorkerAddress",
    "WorkerContext",
    "WorkerDefinition",
    "WorkerHandle",
    "WorkerInfo",
    "create_context_worker",
    "create_infer_worker",
    "create_interaction_worker",
    "create_memory_worker",
    "create_runtime_services",
    "define_node",
    "define_worker",
    "extend_worker",
    "from_json",
    "load_config",
    "optional",
    "to_json",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())
