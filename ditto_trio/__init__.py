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
    Media,
    Message,
    MissingExtraError,
    MisuseError,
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
    from .agents import Agent
    from .workers.context import create_context_worker
    from .workers.infer import create_infer_worker
    from .workers.interaction import ToolContext, create_interaction_worker
    from .workers.memory import create_memory_worker
else:
    # These are over half of the import time, so each loads when it is first named.
    _HOMES = {
        "Agent": ".agents",
        "ToolContext": ".workers.interaction",
        "create_context_worker": ".workers.context",
        "create_infer_worker": ".workers.infer",
        "create_interaction_worker": ".workers.interaction",
        "create_memory_worker": ".workers.memory",
    }

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES[name], __name__), name)

    def __dir__():
        return {*globals(), *__all__}


__all__ = [
    "ABSENT",
    "START",
    "Agent",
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
    "Media",
    "Message",
    "MissingExtraError",
    "MisuseError",
    "NoWorkerAvailableError",
    "NodeDefinition",
    "NodeResult",
    "NodeType",
    "PermissionDeniedError",
    "Plan",
    "PlanRecord",
    "ProviderConfig",
    "Reference",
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
    "ToolContext",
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
