"""Replicas: the entries of the router's directory, and the life of a local one's resources."""

import inspect
import logging
import math
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass, field
from typing import Any

import anyio

from ditto_trio.contracts import NodeType

from .._core.failures import take_apart, unexpected_cancellation
from .._describe.definition import Handler, WorkerDefinition
from .._describe.ports import Transport, WorkerAddress
from .._describe.services import RuntimeServices

logger = logging.getLogger("ditto_trio.runtime")


@dataclass(slots=True, kw_only=True, eq=False)
class Replica:
    """One worker that calls can be routed to: local if it has handlers, remote if it has a transport."""

    address: WorkerAddress
    capabilities: Mapping[str, NodeType[Any, Any]]
    concurrency: float
    distance: int  # 0 for this process, 1 for this host, 2 for another
    transport: Transport | None = None
    handlers: Mapping[str, Handler] = field(default_factory=dict)
    services: RuntimeServices
    config: Any = None
    resources: Any = None
    available: bool = True
    active: int = 0
    window: float = math.inf  # these three are explained in router.py
    widen_at: float = 0.0
    widen_by: int = 1
    drained: anyio.Event | None = None  # made when the replica retires, and set when its last call ends

    def has_room(self) -> bool:
        return (
            self.available
            and self.active < self.concurrency
            and (self.transport is None or self.transport.available)
        )


class Keeper:
    """Holds a replica's resources in one task, from their creation until its last call has ended.

    One task enters and exits them, so they may contain cancel scopes, and any task may close the replica.
    """

    def __init__(self, replica: Replica, definition: WorkerDefinition | None) -> None:
        self.replica = replica
        self.ready = anyio.Event()  # also set if starting fails
        self.started = False
        self.disposed = anyio.Event()
        self.failure: BaseException | None = None
        self.has_resources = bool(definition and (definition.resources or definition.dispose))
        self._definition = definition
        self._startup = anyio.CancelScope()
        self._retired = anyio.Event()

    def retire(self) -> None:
        """Dispose once the last call has ended. The replica must be out of the router's directory."""
        if not self.has_resources:  # and so no task
            self.disposed.set()
        elif not self.started:
            self._startup.cancel()
        self._retired.set()

    async def close(self) -> None:
        self.retire()
        await self._last_call()
        await self.disposed.wait()

    async def keep(self, pass_on: Callable[[BaseException], None]) -> None:
        """Be the replica's task. It has no caller to raise an interrupt in, so `pass_on` takes that."""
        try:
            with self._startup:
                async with AsyncExitStack() as stack:
                    await self.create_resources(stack)
                    self.started = True
                    self.ready.set()
                    await self._retired.wait()
                    await self._last_call()
        except BaseException as raised:
            interrupt, _, error = take_apart(raised, anyio.get_cancelled_exc_class())
            if not self.started:
                self.failure = interrupt or error or unexpected_cancellation(raised)
            elif interrupt is not None:
                pass_on(interrupt)
            elif error is None and not self._retired.is_set():
                raise  # asyncio is cancelling all its tasks
            else:
                self.failure = error or unexpected_cancellation(raised)
                logger.error(
                    "The resources of worker %r failed", self.replica.address.worker_id, exc_info=raised
                )
        finally:
            # Resources that crash by themselves end up here too, and must get no more calls.
            self.replica.available = False
            self.ready.set()
            self.disposed.set()

    async def create_resources(self, stack: AsyncExitStack) -> None:
        assert self._definition is not None
        value = self._definition.resources() if self._definition.resources else None
        if isinstance(value, AbstractAsyncContextManager):
            value = await stack.enter_async_context(value)
        elif inspect.isawaitable(value):
            value = await value
        self.replica.resources = value
        stack.push_async_callback(self.dispose, self._definition)

    async def _last_call(self) -> None:
        if self.replica.active:
            self.replica.drained = self.replica.drained or anyio.Event()
            await self.replica.drained.wait()

    async def dispose(self, definition: WorkerDefinition) -> None:
        self.replica.available = False
        if definition.dispose is not None:
            with anyio.CancelScope(shield=True):
                await self._last_call()
                if inspect.isawaitable(pending := definition.dispose(self.replica.resources)):
                    await pending
