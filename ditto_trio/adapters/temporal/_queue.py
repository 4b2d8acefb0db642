"""Temporal as the dispatcher of a job queue.

The store holds the truth, and Temporal only says when to look at it. News is stored before it is signalled,
and a worker signals whatever a dead process did not.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import timedelta
from typing import Any, Self

from temporalio.client import Client
from temporalio.service import RPCError

from ditto_trio._support.kept import kept
from ditto_trio._support.rules import TEXT
from ditto_trio.checkpoints import CheckpointError, SqlCheckpointStore
from ditto_trio.jobs import JobQueue, Ticket

from ._server import Server, order_for
from ._thread import call_on, loop_in_a_thread
from ._workflow import Visits

_FIRST_HEARTBEAT_TIMEOUT = 3.0  # until a worker has said what its lease is
_RPC_TIMEOUT = timedelta(seconds=5)
_WORKFLOW_TASK_TIMEOUT = timedelta(seconds=3)  # what a worker's death can cost a workflow


class TemporalJobQueue(JobQueue):
    """A `JobQueue` whose queueing, timers and retries are Temporal's. Open it with `async with`.

    Steps are still kept in `store`. The names of its task queues begin with `task_queue`; give each store a
    name of its own. `options`, such as `tls=` and `api_key=`, go to the SDK's `Client.connect`.
    """

    def __init__(
        self,
        store: SqlCheckpointStore,
        address: str = "localhost:7233",
        *,
        namespace: str = "default",
        task_queue: str = "ditto",
        **options: Any,
    ) -> None:
        options["namespace"] = TEXT.check("namespace", namespace)
        self._temporal = _Temporal(
            TEXT.check("address", address), TEXT.check("task_queue", task_queue), options
        )
        self._stack = AsyncExitStack()
        super().__init__(store, dispatcher=self._temporal)

    async def __aenter__(self) -> Self:
        await super().__aenter__()
        await self._stack.enter_async_context(kept(self._temporal.connected()))
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._stack.aclose()


class _Temporal:
    def __init__(self, address: str, task_queue: str, options: dict[str, Any]) -> None:
        self.name = f"temporal:{task_queue}"
        self._address = address
        self._task_queue = task_queue
        self._options = options
        self._link: tuple[asyncio.AbstractEventLoop, Client] | None = None

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        async with loop_in_a_thread() as loop:
            try:
                self._link = loop, await call_on(loop, lambda: Client.connect(self._address, **self._options))
            except RuntimeError as error:
                message = f"Cannot connect to Temporal at {self._address}. Check the server and the address."
                raise CheckpointError(message, code="STORE_UNAVAILABLE") from error
            try:
                yield
            finally:
                self._link = None

    async def wake(self, ticket: Ticket) -> None:
        loop, client = self._open_link()
        try:
            await call_on(
                loop,
                lambda: client.start_workflow(
                    Visits.run,
                    order_for(ticket, self._task_queue, lease=_FIRST_HEARTBEAT_TIMEOUT),
                    id=f"{self._task_queue}/{ticket.name}/{ticket.kind}/{ticket.id}",
                    task_queue=self._task_queue,
                    task_timeout=_WORKFLOW_TASK_TIMEOUT,
                    start_signal="wake",
                    rpc_timeout=_RPC_TIMEOUT,
                ),
            )
        except RPCError as error:
            message = f"Temporal at {self._address} did not take a request: {error.message}"
            raise CheckpointError(message, code="STORE_UNAVAILABLE") from error

    async def serve(
        self,
        visit: Callable[[Ticket], Awaitable[Ticket | None]],
        versions: Mapping[str, str],
        *,
        concurrency: int,
        lease: float,
        until: Callable[[], Awaitable[None]],
    ) -> None:
        loop, client = self._open_link()
        await Server(loop, client, self._task_queue, visit, lease).serve(versions, concurrency, until)

    def _open_link(self) -> tuple[asyncio.AbstractEventLoop, Client]:
        if self._link is None:
            message = "The TemporalJobQueue is not open. Use it inside its `async with` block."
            raise CheckpointError(message, code="STORE_CLOSED")
        return self._link
