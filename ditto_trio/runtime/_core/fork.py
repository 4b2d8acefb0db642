"""Running a plan's branches side by side: the mechanism of `gather`, `map`, `race`, `first` and `timeout`.

Invariants:

1. A branch's task never raises, so the task group neither cancels the others nor wraps the error.
2. A fork is *over* once its result or its error is certain. After that no branch starts. `gather` and `map`
   let the running ones finish, within `error_grace`, while `race`, `first` and `timeout` cancel them. All are
   awaited.
3. In a durable run, a winner or a timeout is stored before anything is cancelled for it. On a resume what was
   stored stands, whichever branch comes first this time.
"""

import contextvars
import math
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from typing import Any

import anyio
import anyio.lowlevel

from ditto_trio._support.wakeup import Wakeup
from ditto_trio.contracts import DittoError, RunStoppedError, StepTimeoutError

from .._durable import ForkJournal, Journal, Verdict
from .failures import is_pause, note_others, take_apart, unexpected_cancellation


class Unstored:
    """The journal of a fork that has no checkpoint. Its branches never wait for a person."""

    verdict = Verdict()

    def __init__(self, seconds: float) -> None:
        self.seconds_left = seconds

    def begin(self, index: int) -> None: ...
    def end(self, index: int) -> None: ...
    async def catch_up(self, index: int | None) -> None: ...
    def win(self, index: int) -> None: ...
    def time_out(self) -> None: ...
    def fail(self, index: int) -> None: ...
    def conclude(self) -> None: ...
    def give_up(self, indexes: Collection[int]) -> None: ...

    async def drain(self) -> None:
        await anyio.sleep_forever()

    def diverged(self) -> Exception:
        return unexpected_cancellation(None)


class Fork:
    """Runs `size` branches, `limit` at a time, until `needed` have succeeded. `None` means all of them."""

    def __init__(
        self,
        run_branch: Callable[[int, Journal | None], Awaitable[Any]],
        size: int,
        needed: int | None,
        limit: float,
        error_grace: float,
        journal: ForkJournal,
    ) -> None:
        self._run_branch = run_branch
        self._needed = needed
        self._error_grace = error_grace
        self._journal = journal
        verdict = self._verdict = journal.verdict
        # Decided in an earlier call. It is over only once the branches have been replayed that far.
        self._decided = verdict.timed_out or verdict.failed is not None or len(verdict.winners) == needed
        self._size = size if verdict.failed is None else verdict.started
        self._limit = limit if verdict.failed is None else math.inf
        self._stored = min(verdict.stored, self._size)
        self._winners = list(verdict.winners)
        self._timed_out = verdict.timed_out
        self._results: dict[int, Any] = {}
        self._errors: dict[int, BaseException] = {}
        self._failed: int | None = None
        self._interrupt: BaseException | None = None
        self._started = 0
        self._live: set[int] = set()
        self._over = verdict.timed_out
        self._became_over = Wakeup()
        self._context = contextvars.copy_context()
        self._group = anyio.create_task_group()

    async def run(self, too_late: Callable[[], StepTimeoutError]) -> list[Any]:
        """Give the results: all in the order of the branches, or the winners' in the order they won."""
        if self._size:
            async with self._group:
                self._start_more()
                await self._supervise()
        if self._interrupt is not None:
            raise self._interrupt
        if self._failed is not None:
            others = [(f"Branch {n}", error) for n, error in self._errors.items() if n != self._failed]
            error = self._errors[self._failed]
            raise note_others(error, [each for each in others if each[1] is not error])
        if self._timed_out:
            raise too_late()
        wanted = range(self._size) if self._needed is None else self._winners
        if self._verdict.failed is not None or len(self._results.keys() & wanted) < (
            self._needed or self._size
        ):
            await anyio.lowlevel.checkpoint()  # raises if the branches were cancelled from outside
            raise self._journal.diverged()
        return [self._results[index] for index in wanted]

    async def _supervise(self) -> None:
        # Branches that hold their places may be waiting for the replay of those behind them.
        while not self._over and self._started < self._stored:
            await self._journal.drain()
            if not self._over and self._started < self._stored:
                self._start_one()
        with anyio.move_on_after(self._journal.seconds_left):
            await self._wait_until_over()
        if not self._over:
            with suppress(DittoError):  # the run is pausing or stopping, and the branch will raise that
                await self._journal.catch_up(None)
                if not self._over:
                    self._timed_out = True
                    self._journal.time_out()
                    return self._end()
            await self._wait_until_over()
        with anyio.move_on_after(math.inf if self._decided else self._error_grace):
            await self._journal.drain()  # the last branch to end cancels this
        self._cancel_the_rest()

    async def _wait_until_over(self) -> None:
        while not self._over:
            await self._became_over.wait()

    def _cancel_the_rest(self) -> None:
        self._journal.give_up(self._live)
        self._group.cancel_scope.cancel()

    def _start_more(self) -> None:
        while self._started < self._size and len(self._live) < self._limit:
            self._start_one()

    def _start_one(self) -> None:
        index = self._started
        self._started += 1
        self._live.add(index)
        # From the caller's context, so that what one branch sets reaches no other.
        self._context.run(self._group.start_soon, self.be_branch, index, self._journal.begin(index))

    async def be_branch(self, index: int, journal: Journal | None) -> None:
        try:
            result = await self._run_branch(index, journal)
            if self._may_win(index):
                await self._journal.catch_up(index)
        except GeneratorExit:
            raise
        except BaseException as raised:
            self._live.remove(index)
            self._unwound(index, raised)
        else:
            self._live.remove(index)
            self._succeeded(index, result)
        if not self._over and anyio.current_effective_deadline() > -math.inf:
            self._start_more()
        if not self._live:
            self._cancel_the_rest()
        self._journal.end(index)

    def _may_win(self, index: int) -> bool:
        return self._needed is not None and not (self._over or self._decided or index in self._winners)

    def _succeeded(self, index: int, result: Any) -> None:
        self._results[index] = result
        if self._may_win(index) and len(self._winners) != self._needed:
            self._winners.append(index)
            self._journal.win(index)
        if len(self._winners) == self._needed and all(each in self._results for each in self._winners):
            self._end()

    def _unwound(self, index: int, raised: BaseException) -> None:
        interrupt, cancelled, error = take_apart(raised, anyio.get_cancelled_exc_class())
        if interrupt is not None:
            self._interrupt = self._interrupt or interrupt
            return self._cancel_the_rest()
        if cancelled and error is None:
            if anyio.current_effective_deadline() == -math.inf:
                return
            error = unexpected_cancellation(raised)
        self._errors[index] = error or raised  # no error means a `Paused`, in a plan inside a step
        if not self._over and (culprit := self._culprit(index)) is not None:
            self._failed = culprit
            while self._started < self._stored:  # these had started before the error came
                self._start_one()
            self._journal.fail(culprit)
            self._end()

    def _culprit(self, index: int) -> int | None:
        """Give the branch whose error the fork raises, if it cannot succeed now that this one has failed."""
        if self._verdict.failed is not None:
            return index if index == self._verdict.failed else None
        # In a step, a question pauses the whole step, so no other branch may win and go on.
        if self._needed is None or index in self._winners or not isinstance(self._errors[index], Exception):
            return index
        if self._decided or self._size - len(self._errors) >= self._needed:
            return None
        # A stop or a pause is no failure of the branch, and must reach the plan in place of one.
        return next((n for n, error in self._errors.items() if _ends_all(error)), next(iter(self._errors)))

    def _end(self) -> None:
        self._over = True
        self._journal.conclude()
        self._became_over.notify()
        if self._needed is not None and not self._decided:
            self._cancel_the_rest()


def _ends_all(error: BaseException) -> bool:
    return isinstance(error, RunStoppedError) or is_pause(error)
