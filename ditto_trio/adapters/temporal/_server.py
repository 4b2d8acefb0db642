"""Taking activities from Temporal, and making the visits that they ask for.

Invariants:

1. A visit runs on the application's event loop. Its activity, on the SDK's thread, only waits for it, and
   always gets a reply. Only the store can stop a visit; Temporal cannot.
2. A heartbeat is sent only after the application's loop has answered, so a loop that hangs counts as dead.
3. Each name has a task queue, and each version of it another. So a worker is offered only what it can run.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any, TypeAlias, cast

import anyio
from temporalio import activity
from temporalio.client import Client
from temporalio.exceptions import ApplicationError
from temporalio.worker import PollerBehaviorSimpleMaximum, Worker

from ditto_trio._support.threads import thread_safe_access
from ditto_trio.checkpoints import CheckpointError
from ditto_trio.jobs import Ticket

from ._thread import call_on
from ._workflow import VISIT, Order, Visits

Reply: TypeAlias = Future[Order | None]

_LONGEST_HEARTBEAT_TIMEOUT = 10.0
_HEARTBEATS_PER_TIMEOUT = 4
_POLLERS = PollerBehaviorSimpleMaximum(2)


def order_for(ticket: Ticket, task_queue: str, lease: float) -> Order:
    return Order(
        kind=ticket.kind,
        id=ticket.id,
        name=ticket.name,
        queue=_queue_of(task_queue, ticket.name, ticket.version),
        wait=None if ticket.wait == math.inf else ticket.wait,
        heartbeat_timeout=min(lease, _LONGEST_HEARTBEAT_TIMEOUT),
    )


def _queue_of(task_queue: str, name: str, version: str | None) -> str:
    return f"{task_queue}/{name}" if version is None else f"{task_queue}/{name}@{version}"


class Server:
    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        client: Client,
        task_queue: str,
        visit: Callable[[Ticket], Awaitable[Ticket | None]],
        lease: float,
    ) -> None:
        self._loop = loop
        self._client = client
        self._task_queue = task_queue
        self._visit = visit
        self._timeout = min(lease, _LONGEST_HEARTBEAT_TIMEOUT)
        self._call_here, _ = thread_safe_access()
        # The SDK's limit on running activities bounds this.
        self._post, self._posted = anyio.create_memory_object_stream[tuple[Order, Reply]](math.inf)
        self._closing = asyncio.Event()

    # On the application's loop

    async def serve(
        self, versions: Mapping[str, str], concurrency: int, until: Callable[[], Awaitable[None]]
    ) -> None:
        async def close_when_asked() -> None:
            try:
                await until()
            finally:
                self._post.close()
                self._loop.call_soon_threadsafe(self._closing.set)

        async def poll() -> None:
            with anyio.CancelScope(shield=True):  # it ends once `_closing` is set and every reply is in
                await call_on(self._loop, partial(self._poll, versions, concurrency))

        async def take_orders() -> None:
            with self._posted, anyio.CancelScope(shield=True):  # every order gets its task, and so a reply
                async for order, reply in self._posted:
                    group.start_soon(self._answer, order, reply, name=f"{order.kind} {order.id}")

        async with anyio.create_task_group() as group:
            for task in (close_when_asked, poll, take_orders):
                group.start_soon(task)

    def _hand_in(self, order: Order, reply: Reply) -> None:
        try:
            self._post.send_nowait((order, reply))
        except (anyio.BrokenResourceError, anyio.ClosedResourceError):  # it is for another worker now
            reply.set_result(replace(order, wait=0))

    async def _answer(self, order: Order, reply: Reply) -> None:
        try:
            following = await self._visit(Ticket(kind=cast(Any, order.kind), id=order.id, name=order.name))
            reply.set_result(order_for(following, self._task_queue, self._timeout) if following else None)
        except CheckpointError as error:  # Temporal tries again
            reply.set_exception(ApplicationError(str(error), type=error.code))
        finally:
            if not reply.done():
                reply.set_result(replace(order, wait=0))

    # On the SDK's thread

    async def _poll(self, versions: Mapping[str, str], concurrency: int) -> None:
        queues = [_queue_of(self._task_queue, name, v) for name in versions for v in (None, versions[name])]
        workers = [
            # With no cache, a run that waits holds no memory here, and no run is tied to this process.
            Worker(self._client, task_queue=self._task_queue, workflows=[Visits], max_cached_workflows=0),
            *(
                Worker(
                    self._client,
                    task_queue=queue,
                    activities=[self._wait_for_the_visit],
                    max_concurrent_activities=concurrency,
                    activity_task_poller_behavior=_POLLERS,
                    max_heartbeat_throttle_interval=timedelta(
                        seconds=self._timeout / _HEARTBEATS_PER_TIMEOUT
                    ),
                    graceful_shutdown_timeout=timedelta(days=365),
                )
                for queue in queues
            ),
        ]
        running = [asyncio.create_task(worker.run()) for worker in workers]
        closing = asyncio.create_task(self._closing.wait())
        await asyncio.wait([*running, closing], return_when=asyncio.FIRST_COMPLETED)
        closing.cancel()
        failed = [task.exception() for task in running if task.done()]
        alive = (worker for worker, task in zip(workers, running, strict=True) if not task.done())
        await asyncio.gather(*(worker.shutdown() for worker in alive), *running, return_exceptions=True)
        if failed:
            message = f"Temporal refused this worker: {failed[0]}"
            raise CheckpointError(message, code="STORE_UNAVAILABLE") from failed[0]

    @activity.defn(name=VISIT)
    async def _wait_for_the_visit(self, order: Order) -> Order | None:
        if order.heartbeat_timeout > self._timeout:  # whoever started the run could not know our lease
            return replace(order, wait=0, heartbeat_timeout=self._timeout)
        reply = self._ask(partial(self._hand_in, order))
        try:
            while not (
                await asyncio.wait([reply], timeout=order.heartbeat_timeout / _HEARTBEATS_PER_TIMEOUT)
            )[0]:
                await self._ask(lambda alive: alive.set_result(None))
                activity.heartbeat()
            return reply.result()
        finally:
            reply.cancel()

    def _ask(self, question: Callable[[Reply], None]) -> asyncio.Future[Order | None]:
        reply: Reply = Future()
        reply.set_running_or_notify_cancel()  # or cancelling the activity would make setting it an error
        self._call_here(partial(question, reply))
        return asyncio.wrap_future(reply)
