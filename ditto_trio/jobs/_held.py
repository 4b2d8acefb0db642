"""The runs that this process has claimed: keeping their claims, and passing stops on to them."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, NoReturn, cast

import anyio

from ditto_trio.checkpoints import Checkpoint, CheckpointError, CheckpointStore, RunStatus
from ditto_trio.contracts import DittoError
from ditto_trio.runtime import StopSignal

from ._batches import Batches
from ._claims import Claim, Ending, give_back, stops_for
from ._table import Table

logger = logging.getLogger("ditto_trio.jobs")

# How often to look for news. PostgreSQL also notifies, except through a pooler.
POLL_INTERVALS = {"sqlite": 0.05, "postgres": 0.2}

_STOP_POLL_INTERVAL = 0.2
_RETRY_INTERVAL = 0.1
_SHORTEST_PATIENCE = 2.0
_LARGEST_SHARED = 2**17  # characters that one run may add to a batch


def is_outage(error: DittoError) -> bool:
    return error.code in ("STORE_UNAVAILABLE", "OUTCOME_UNKNOWN")


class Chore:
    """Something to do now and then, and sooner when asked. It outlasts an outage of the store."""

    def __init__(self, what: str, interval: float, do: Callable[[], Awaitable[object]]) -> None:
        self._what = what
        self._interval = interval
        self._do = do
        self._asked = anyio.Event()

    def ask(self) -> None:
        self._asked.set()

    async def repeat(self) -> NoReturn:
        failing = False
        while True:
            self._asked = anyio.Event()
            try:
                await self._do()
                failing = False
            except DittoError as error:
                if not is_outage(error):
                    raise
                if not failing:
                    logger.warning("Cannot %s for now, and will keep trying. %s", self._what, error)
                failing = True
            with anyio.move_on_after(self._interval):
                await self._asked.wait()


class HeldRun:
    """A claimed run, and the store as its `Checkpoint` sees it.

    The claim was made before the checkpoint's call and lasts after it, so here `claim` and `release` leave it
    alone. That lets one transaction release the run, store its result and say when it is next due.
    """

    def __init__(self, holder: "HeldRuns", claimed: Claim) -> None:
        self.claimed = claimed
        self.signal = StopSignal()
        self.renewed_at = anyio.current_time()
        self.changes = 0
        self.before_write: Callable[[], Awaitable[object]] | None = None
        self.released_as: RunStatus | None = None
        self._holder = holder
        self._table = holder.table
        self._lease = holder.lease
        self._unread: Mapping[str, str] | None = claimed.entries

    def __getattr__(self, name: str) -> Any:
        return getattr(self._table.store, name)

    def checkpoint(self, **options: Any) -> Checkpoint:
        return Checkpoint(cast(CheckpointStore, self), self.claimed.run_id, lease=self._lease, **options)

    async def claim(self, run_id: str, owner: str, lease: float) -> Mapping[str, str]:
        entries, self._unread = self._unread, None
        return (await self._table.store.read(run_id))[1] if entries is None else entries

    async def add(self, run_id: str, key: str, value: str) -> str:
        self._unread = None
        return await self._table.store.add(run_id, key, value)

    async def write(self, run_id: str, owner: str, lease: float, entries: Mapping[str, str | None]) -> None:
        if entries and self.before_write is not None:
            await self.before_write()
        self.renewed_at = anyio.current_time()
        size = sum(len(text or "") for text in entries.values())
        shares = len(self._holder.runs) > 1 and size <= _LARGEST_SHARED
        if not (shares and await self._holder.writes.join(run_id, (run_id, self.claimed.owner, entries))):
            await self._table.store.write(run_id, self.claimed.owner, lease, entries)
        self.changes += len(entries)

    async def release(self, run_id: str, owner: str, status: RunStatus | None) -> None:
        self.released_as = status or self.released_as

    async def give_back(self, ending: Ending) -> None:
        """End the claim, even during a cancellation. If the store stays away, the claim lapses instead."""
        run_id, item = self.claimed.run_id, (self.claimed, ending)
        with anyio.move_on_after(max(self._lease, _SHORTEST_PATIENCE), shield=True):
            if len(ending.result or "") <= _LARGEST_SHARED and await self._holder.endings.join(run_id, item):
                return
            while True:
                try:
                    await give_back(self._table, [item], wait=True)
                    return
                except CheckpointError as error:
                    if not is_outage(error):
                        raise
                await anyio.sleep(_RETRY_INTERVAL)
        logger.warning("Run %r could not be given back, so it will be taken up again", run_id)


class HeldRuns:
    """Run `watch.repeat` for as long as any run is held."""

    def __init__(self, table: Table, lease: float) -> None:
        self.runs: set[HeldRun] = set()
        self.watch = Chore("look for stops", min(_STOP_POLL_INTERVAL, lease / 6), self._look)
        self._watching = anyio.Lock()
        self.table = table
        self.lease = lease
        self.writes = Batches[tuple[str, str, Mapping[str, str | None]]](
            partial(table.store.write_many, lease=lease)
        )
        self.endings = Batches[tuple[Claim, Ending]](partial(give_back, table))

    def add(self, claim: Claim) -> HeldRun:
        self.runs.add(run := HeldRun(self, claim))
        return run

    @asynccontextmanager
    async def watched(self) -> AsyncIterator[None]:
        """Watch during a block. Of several blocks, one watches for all, and the next takes over from it."""

        async def take_a_turn() -> None:
            async with self._watching:
                await self.watch.repeat()

        async with anyio.create_task_group() as group:
            group.start_soon(take_a_turn)
            yield
            group.cancel_scope.cancel()

    async def _look(self) -> None:
        if not (runs := [*self.runs]):
            return
        graces = await stops_for(self.table, [run.claimed.run_id for run in runs])
        for run in runs:
            if run.claimed.run_id in graces:
                run.signal.stop(graces[run.claimed.run_id])
        for run in runs:
            # A checkpoint renews the claim more often than this, but only during its call.
            if run in self.runs and anyio.current_time() - run.renewed_at > self.lease / 2:
                try:
                    await run.write(run.claimed.run_id, run.claimed.owner, self.lease, {})
                except CheckpointError as error:
                    if error.code != "CLAIM_LOST":
                        raise
                    run.signal.stop(0)
