"""A worker: what `JobQueue.work` does until its runtime closes.

Invariants:

1. A run has a task only during an attempt. One that waits is a row in the store, and nothing else.
2. Notifications only make a worker look sooner. It finds everything by polling too.
3. Once the runtime begins to close, nothing is claimed. Running steps end, no new ones start, and each run
   goes back to the queue, where another worker finds it at once.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import anyio
from anyio.abc import TaskGroup

from ditto_trio._support.kept import without_groups
from ditto_trio.contracts import ConfigError, MissingExtraError
from ditto_trio.runtime import Runtime

from . import _schedules
from ._attempt import Attempt
from ._batches import gather
from ._claims import Wanted, any_due, claim_due
from ._contracts import Dispatcher, Ticket
from ._held import POLL_INTERVALS, Chore, HeldRun, HeldRuns, logger
from ._job import NamedJob
from ._schema import CHANNEL
from ._table import Table

_CLOSE_POLL_INTERVAL = 0.05
_SCHEDULE_POLL_INTERVAL = 0.5
_LONGEST_SWEEP_INTERVAL = 60.0
_ANNOUNCE_PATIENCE = 5.0
_SHORTEST_WAIT = 0.2  # before a dispatcher returns to a run that could not be claimed


class Worker:
    def __init__(
        self, table: Table, runtime: Runtime, jobs: Mapping[str, NamedJob], concurrency: int, lease: float
    ) -> None:
        self._table = table
        self._runtime = runtime
        self._jobs = jobs
        self._versions = {name: named.job.version or "" for name, named in jobs.items()}
        self._concurrency = concurrency
        self._lease = lease
        self._held = HeldRuns(table, lease)
        self._backlog = False  # whether the last claim was given all that it asked for
        self._notified = False
        self._slots = anyio.Semaphore(concurrency)
        self._claiming = anyio.Lock()
        self._unfit: set[str] = set()  # schedules that this machine cannot fire
        self._look: Chore  # for runs to claim, or for news to pass on

    async def work(self, dispatcher: Dispatcher | None, retention: float) -> None:
        await self._table.prepare()
        interval = POLL_INTERVALS[self._table.store.dialect]
        try:
            async with anyio.create_task_group() as chores:
                if retention < math.inf:
                    every = min(max(retention / 2, interval), _LONGEST_SWEEP_INTERVAL)
                    chores.start_soon(Chore("delete old runs", every, partial(self._sweep, retention)).repeat)
                chores.start_soon(self._held.watch.repeat)
                chores.start_soon(self._table.store.listen, CHANNEL, self._hear)
                if dispatcher is None:
                    await self._take_from_the_table(interval)
                else:
                    await self._take_from(dispatcher, interval, chores)
                chores.cancel_scope.cancel()
        except BaseExceptionGroup as group:
            raise without_groups(group) from None

    def _hear(self, topic: str) -> None:
        self._notified |= topic == "work"
        (self._look if topic == "work" else self._held.watch).ask()

    async def _hand_over_on_close(self) -> None:
        while self._runtime.state == "open":  # noqa: ASYNC110 (a runtime has no event for this)
            await anyio.sleep(_CLOSE_POLL_INTERVAL)
        for run in self._held.runs:
            run.signal.stop()

    def _wanted(self, limit: int) -> Wanted:
        return Wanted(self._versions, limit, suspects=not any(run.claimed.suspect for run in self._held.runs))

    async def _attempt(self, run: HeldRun) -> None:
        try:
            await Attempt(self._runtime, self._jobs[run.claimed.name], run).make()
        finally:
            self._held.runs.remove(run)
            self._look.ask()

    async def _sweep(self, retention: float) -> None:
        while await self._table.delete_old("finished", retention, [*self._jobs]):
            pass

    async def _fire(self, schedule_id: str) -> tuple[str, float] | None:
        try:
            return await _schedules.fire(self._table, schedule_id)
        except (ConfigError, MissingExtraError) as error:  # this machine lacks the library or the time zone
            logger.error("This worker cannot fire the schedule %r. %s", schedule_id, error)
            self._unfit.add(schedule_id)
            return None

    # With the table as the queue

    async def _take_from_the_table(self, interval: float) -> None:
        async with anyio.create_task_group() as attempts, anyio.create_task_group() as intake:
            self._look = Chore("claim runs", interval, partial(self._claim, attempts))
            intake.start_soon(self._look.repeat)
            intake.start_soon(Chore("fire schedules", _SCHEDULE_POLL_INTERVAL, self._fire_due).repeat)
            await self._hand_over_on_close()
            intake.cancel_scope.cancel()

    async def _claim(self, attempts: TaskGroup) -> None:
        if self._backlog:
            await gather(lambda: len(self._held.runs))
        wanted = self._wanted(self._concurrency - len(self._held.runs))
        if not wanted.limit or self._runtime.state != "open":
            return
        likely, self._notified = self._backlog or self._notified, False
        if likely or await any_due(self._table, wanted):
            claims = await claim_due(self._table, wanted, self._lease)
            self._backlog = len(claims) == wanted.limit
            for claim in claims:
                attempts.start_soon(self._attempt, self._held.add(claim), name=f"run {claim.run_id}")

    async def _fire_due(self) -> None:
        for schedule_id in await _schedules.due(self._table, [*self._jobs]):
            if schedule_id not in self._unfit:
                await self._fire(schedule_id)

    # With a dispatcher

    async def _take_from(self, dispatcher: Dispatcher, interval: float, chores: TaskGroup) -> None:
        async def wake_schedules() -> None:
            for schedule in await _schedules.list_all(self._table):
                if schedule.name in self._jobs:
                    await dispatcher.wake(Ticket(kind="schedule", id=schedule.id, name=schedule.name))

        self._look = Chore("pass news on", interval, partial(announce, self._table, dispatcher))
        chores.start_soon(self._look.repeat)
        # In case a process died between storing a schedule and telling the dispatcher.
        chores.start_soon(Chore("pass schedules on", 600, wake_schedules).repeat)
        await dispatcher.serve(
            self._visit,
            self._versions,
            concurrency=self._concurrency,
            lease=self._lease,
            until=self._hand_over_on_close,
        )

    async def _visit(self, ticket: Ticket) -> Ticket | None:
        if ticket.kind == "schedule":
            if (fired := await self._fire(ticket.id)) and fired[0] == ticket.name:
                return replace(ticket, wait=fired[1])
            return replace(ticket, wait=math.inf) if ticket.id in self._unfit else None
        async with self._slots:
            async with self._claiming:  # or two suspects could be taken at once
                wanted = self._wanted(1)._replace(run_id=ticket.id)
                is_open = self._runtime.state == "open"
                claims = await claim_due(self._table, wanted, self._lease) if is_open else []
                runs = [*map(self._held.add, claims)]
            for run in runs:
                await self._attempt(run)
        following = await self._table.next_ticket(ticket.id)
        if following is None or runs:
            return following
        return replace(following, wait=max(following.wait, _SHORTEST_WAIT))


async def announce(table: Table, dispatcher: Dispatcher, run_id: str | None = None) -> None:
    """Tell a dispatcher of the runs that have been started, woken or stopped, or of just one."""
    while news := await table.take_news(_ANNOUNCE_PATIENCE, run_id):
        for ticket, receipt in news:
            await dispatcher.wake(ticket)
            await table.announced(ticket.id, receipt)
        if run_id is not None:
            return
