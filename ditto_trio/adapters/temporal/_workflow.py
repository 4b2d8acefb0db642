"""The one workflow. It has a worker visit a run or a schedule, waits as long as that visit says, and repeats.

Temporal replays this code against the histories of workflows that are open, so any change must keep the
order of its activities and timers. It holds ids and names only; all data stays in the store.
"""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

VISIT = "ditto-visit-v1"

_VISITS_PER_HISTORY = 20  # workers cache no workflow, so they replay its whole history each time
_FIRST_LOOK, _LAST_LOOK = 60.0, 86400.0
_NO_TIMEOUT = timedelta(days=3650)
_RETRIES = RetryPolicy(initial_interval=timedelta(seconds=0.1), maximum_interval=timedelta(seconds=5))


@dataclass
class Order:
    """A visit to make on the task queue `queue`, after `wait` seconds or, if that is `None`, once woken."""

    kind: str
    id: str
    name: str
    queue: str
    wait: float | None
    heartbeat_timeout: float


@workflow.defn(name="ditto-job-v1", sandboxed=False)
class Visits:
    def __init__(self) -> None:
        self._woken = False

    @workflow.signal
    def wake(self) -> None:
        self._woken = True

    @workflow.run
    async def run(self, order: Order) -> None:
        look_again = _FIRST_LOOK
        for _ in range(_VISITS_PER_HISTORY):
            # In case a signal never comes, a visit is made now and then all the same.
            if wait := look_again if order.wait is None else min(order.wait, look_again):
                with suppress(asyncio.TimeoutError):
                    await workflow.wait_condition(lambda: self._woken, timeout=wait)
                look_again = min(4 * look_again, _LAST_LOOK)
            self._woken = False
            following: Order | None = await workflow.execute_activity(
                VISIT,
                order,
                result_type=Order | None,  # type: ignore[arg-type]
                task_queue=order.queue,
                start_to_close_timeout=_NO_TIMEOUT,
                heartbeat_timeout=timedelta(seconds=order.heartbeat_timeout),
                retry_policy=_RETRIES,
            )
            if following is None and not self._woken:
                return
            order = following or order
            if self._woken:
                order.wait = 0
        workflow.continue_as_new(order)
