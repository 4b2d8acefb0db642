"""The interfaces that the runtime calls and other packages implement."""

import math
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from ditto_trio._support.contract import Contract
from ditto_trio.contracts import JsonValue, NodeType, Reference


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkerAddress(Contract):
    """Which replica, of what type, in which process on which machine."""

    worker_id: str
    worker_type: str
    host_id: str
    process_id: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Execution(Contract):
    """The step that a handler works for: `node_id` is its id in the graph, and each graph run has an id."""

    graph_id: str
    run_id: str
    node_id: str


@dataclass(slots=True, kw_only=True)
class Invocation:
    """One attempt at a remote call, as a transport gets it and as it hands it to `Runtime.receive`."""

    id: str
    node: NodeType[Any, Any]
    input: Any = field(repr=False)
    target: WorkerAddress
    source: WorkerAddress | None = None
    execution: Execution | None = None
    idempotency_key: str | None = None
    deadline: float = math.inf
    """What the handler's `ctx.deadline` is to be, in `anyio.current_time`. Advice: it cancels nothing."""
    trace: Mapping[str, str] = field(default_factory=dict)
    """Trace context from the caller's instruments."""
    report: Callable[[Any], Awaitable[None]] | None = None
    """Where the handler's `ctx.report` payloads go. `None` if nobody listens."""
    artifacts: "ArtifactStore | None" = None
    """The calling runtime's store, for payloads that are too large to send inline."""
    stop_confirmed: bool = False
    """Set by the transport once it knows that a cancelled call has ended, or never began."""
    in_doubt: bool = False
    """Whether the step ended as `unknown`, even with an output. `Runtime.receive` sets it, for the transport
    to set on the caller's side."""
    dropped_reports: int = 0
    """Reports that could not be passed on. The transport adds to it, and so do the calls that it leads to."""


class Transport(Protocol):
    """Carries calls to workers in other processes."""

    @property
    def id(self) -> str:
        """The name that `register_remote` refers to."""

    @property
    def available(self) -> bool:
        """False while no call could get through, so that routing looks elsewhere."""

    async def invoke(self, invocation: Invocation) -> Any:
        """Give the remote handler's output, as the node's output type.

        A `TransportError` whose status is `"not_sent"` lets the runtime try another replica; its code is
        `NO_WORKER_AVAILABLE` if the worker was busy, draining or gone. When cancelled, either return the
        output of a handler that had finished, or let the cancellation go on. The step is then recorded as
        `unknown` unless `invocation.stop_confirmed` has been set.
        """


class ArtifactStore(Protocol):
    """Holds payloads that are too large to send inline."""

    async def put(self, value: JsonValue) -> Reference:
        """Store a value under a new reference."""

    async def get(self, reference: Reference) -> JsonValue:
        """Give a stored value, or raise a `DittoError` with the code `ARTIFACT_NOT_FOUND`."""

    async def delete(self, reference: Reference) -> bool:
        """Forget a value, and say whether it was there."""
