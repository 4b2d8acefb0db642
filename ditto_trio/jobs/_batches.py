"""Letting the runs of one worker share transactions, which cost far more than the rows in them.

Invariants:

1. No timer waits for company. A batch is whatever has gathered while the one before it was being stored,
   and in the few turns of the event loop that follow.
2. A batch is only a shortcut. What it leaves out or fails to store, each caller then stores alone. So one
   locked row or one bad value holds up no other run.
3. A caller does not leave while its item is on its way, even if cancelled, so its writes stay in order.
"""

from collections.abc import Awaitable, Callable, Container, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, TypeVar

import anyio

from ditto_trio._support.waiting import wait_despite_cancel
from ditto_trio.checkpoints import CheckpointError

T = TypeVar("T")

_LARGEST_BATCH = 100
_QUIET_TURNS, _MOST_TURNS = 5, 30


async def gather(count: Callable[[], int]) -> None:
    """Let other tasks run until `count()` stops changing. Runs that began together then stay together."""
    counts = [count()]
    while len(counts) <= _QUIET_TURNS or (
        counts[-1 - _QUIET_TURNS] != counts[-1] and len(counts) < _MOST_TURNS
    ):
        await anyio.lowlevel.cancel_shielded_checkpoint()
        counts.append(count())


@dataclass(slots=True, eq=False)
class _Request(Generic[T]):
    run_id: str
    item: T
    settled: anyio.Event
    stored: bool = False
    leads: bool = False


class Batches(Generic[T]):
    """`store(items)` stores what it can without waiting for a lock, and gives the ids of those runs."""

    def __init__(self, store: Callable[[Sequence[T]], Awaitable[Container[str]]]) -> None:
        self._store = store
        self._waiting: dict[str, _Request[T]] = {}
        self._busy = False

    async def join(self, run_id: str, item: T) -> bool:
        """Have an item stored with others, and say whether it was."""
        if run_id in self._waiting:
            return False
        request = self._waiting[run_id] = _Request(run_id, item, anyio.Event(), leads=not self._busy)
        self._busy = True
        try:
            if not request.leads:
                await wait_despite_cancel(request.settled)
        finally:
            if request.leads:
                await self._lead()
        return request.stored

    async def _lead(self) -> None:
        """Store the oldest requests, of which the caller's is the first. Then name the next to do so."""
        batch = [self._waiting.pop(next(iter(self._waiting)))]
        stored: Container[str] = ()
        try:
            await gather(lambda: len(self._waiting))
            others = [run_id for run_id in self._waiting if run_id != batch[0].run_id]
            batch += map(self._waiting.pop, others[:_LARGEST_BATCH])
            with suppress(CheckpointError):
                stored = await self._store([request.item for request in batch])
        finally:
            for request in batch:
                request.stored = request.run_id in stored
                request.settled.set()
            self._busy = bool(self._waiting)
            if following := next(iter(self._waiting.values()), None):
                following.leads = True
                following.settled.set()
