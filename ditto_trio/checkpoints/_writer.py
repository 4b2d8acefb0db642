"""The task that makes a claimed run's writes, and keeps its claim alive.

Invariants:

1. Changes reach the store in the order they were put: whatever is pending goes into the next transaction.
   So an output needs no wait of its own. The intent of any step that could depend on it lands with it or
   after it, and that is awaited.
2. The task is shielded, so that cancelling a step never cuts a write short.
3. The changes of a failed write stay pending. While the claim is trusted, an outage is only waited out.
4. The claim is trusted for less than a lease, counted from before the last successful write was sent. So this
   process gives the run up, by its own clock, before the store could give it to another.
"""

import math
import random
import time
import uuid
from collections.abc import Awaitable, Callable, Iterator, Mapping
from functools import partial

import anyio
import anyio.lowlevel

from ._contracts import CheckpointError, CheckpointStore, RunStatus

_SHORTEST_LEASE = 0.25  # an ordinary pause of a process would cost it a shorter one
_TRUSTED_PART = 0.8  # of a lease. The rest is the time that cancelled steps have to end
_RENEWALS_PER_LEASE = 4
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.02, 1.0
_SHORTEST_TIMEOUT, _LONGEST_TIMEOUT = 2.0, 30.0  # of one write
_TURNS_TO_LINGER = 8

_ADVICE = (
    "The store was out of reach, or this process stalled. Move work that blocks the event loop to a thread, "
    "or raise lease=."
)

# Unlike the event loop's clock, this one goes on while the machine is suspended.
_now = partial(time.clock_gettime, getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class Writer:
    def __init__(self, store: CheckpointStore, run_id: str, lease: float) -> None:
        self._store = store
        self._run_id = run_id
        self._lease = max(lease, _SHORTEST_LEASE)
        self._renewal_interval = lease / _RENEWALS_PER_LEASE
        self._owner = uuid.uuid4().hex
        self._pending: dict[str, str | None] = {}
        self._subjects: list[Callable[[], str]] = []
        self._wanted = anyio.Event()
        self._next_write: anyio.Event | None = None
        self._closing = False
        self._status: RunStatus | None = None
        self._on_failure: Callable[[CheckpointError], object] = lambda error: None
        self._trusted_until = 0.0
        self._given_up = False
        self._outage: CheckpointError | None = None  # why changes are being held, if they are

    async def claim(self) -> Mapping[str, str]:
        entries = await self._store.claim(self._run_id, self._owner, self._lease)
        # Counting from the reply is safe here, as no step starts before a write has renewed the claim.
        self._trust_from(_now())
        return entries

    def put(self, key: str, text: str | None, subject: Callable[[], str] | None = None) -> None:
        """Have an entry written at once, without waiting for it. An error will name its `subject`."""
        self._pending[key] = text
        if subject is not None:
            self._subjects.append(subject)
        self._wanted.set()

    def written(self) -> Awaitable[None]:
        """Wait until what has just been put is stored, or until `on_failure` has been told why not."""
        self._next_write = self._next_write or anyio.Event()
        return self._wait_for(self._next_write)

    def close(self, status: RunStatus | None) -> None:
        """Have `run` write what is left, release the run and return."""
        self._closing, self._status = True, status
        self._wanted.set()

    async def run(self, on_failure: Callable[[CheckpointError], object]) -> None:
        """Write until closed. If `on_failure` is given CLAIM_LOST, it must cancel the running steps."""
        self._on_failure = on_failure
        with anyio.CancelScope(shield=True):
            async with anyio.create_task_group() as group:
                group.start_soon(self._keep_time)  # in a task of its own, because a write may hang
                await self._write_until_closed()
                group.cancel_scope.cancel()
            status = "failed" if self._pending else self._status
            if self._given_up and status == "failed":
                status = "interrupted"
            for backoff in _backoffs():
                error = await self._attempt(self._store.release(self._run_id, self._owner, status))
                if not _may_pass(error) or self._given_up or _now() > self._trusted_until:
                    return  # if it has failed, nothing is lost: the claim lapses
                await anyio.sleep(backoff)

    # Writing

    async def _write_until_closed(self) -> None:
        last = False
        while not last:
            await self._wanted.wait()
            await self._linger()
            self._wanted, last = anyio.Event(), self._closing
            if self._pending or not last:
                await self._write_through_outages()

    async def _linger(self) -> None:
        """Give the next step's intent a moment to join an output, so that both cost one transaction."""
        for _ in range(_TURNS_TO_LINGER):
            if self._next_write is not None or self._closing:
                return
            await anyio.lowlevel.cancel_shielded_checkpoint()

    async def _write_through_outages(self) -> None:
        waiting = []
        for backoff in _backoffs():
            waiting.append(self._next_write)
            self._next_write = None
            if not _may_pass(await self._write()) or not self._check_the_clock():
                break
            await anyio.sleep(min(backoff, self._renewal_interval))
        for event in filter(None, waiting):
            event.set()

    async def _write(self) -> Exception | None:
        changes, subjects = self._pending, self._subjects
        self._pending, self._subjects = {}, []
        self._check_the_clock()  # or a renewal after a freeze would hide that the claim had lapsed
        sent_at = _now()
        error = await self._attempt(self._store.write(self._run_id, self._owner, self._lease, changes))
        if error is None:
            self._trust_from(sent_at)
            self._outage = None
        elif isinstance(error, CheckpointError) and error.code == "CLAIM_LOST":
            self._given_up = True
            self._on_failure(error)
        elif changes:  # a renewal that fails is just made again
            self._pending, self._subjects = changes | self._pending, subjects + self._subjects
            self._outage = self._explain(error, subjects)
            if not _may_pass(error) or self._given_up:
                self._on_failure(self._outage)
        return error

    async def _attempt(self, write: Awaitable[None]) -> Exception | None:
        with anyio.move_on_after(min(max(self._lease, _SHORTEST_TIMEOUT), _LONGEST_TIMEOUT)):
            try:
                await write
            except Exception as error:
                return error
            return None
        return TimeoutError()

    def _explain(self, error: Exception, subjects: list[Callable[[], str]]) -> CheckpointError:
        what = f"{subjects[0]()} could not be stored in run" if subjects else "The store failed in run"
        why = error if isinstance(error, CheckpointError) else f"The store raised {type(error).__name__}."
        explained = CheckpointError(
            f"{what} {self._run_id!r}, so no more steps start. {why} Call again once the store works.",
            code="STORE_UNAVAILABLE",
        )
        explained.__cause__ = error
        return explained

    # Keeping time

    def _trust_from(self, moment: float) -> None:
        self._trusted_until = moment + self._lease * _TRUSTED_PART

    async def _wait_for(self, write: anyio.Event) -> None:
        await write.wait()
        self._check_the_clock()  # the process may have been frozen since, and a step is about to start

    async def _keep_time(self) -> None:
        while True:
            left = max(self._trusted_until - _now(), 0) if self._check_the_clock() else math.inf
            await anyio.sleep(min(left, self._renewal_interval))
            self._wanted.set()  # a write renews the claim, even one with no changes

    def _check_the_clock(self) -> bool:
        """Give the run up if its claim is about to lapse. Say whether it is still ours."""
        if not self._given_up and _now() >= self._trusted_until:
            self._given_up = True
            if self._outage is not None:
                self._on_failure(self._outage)
            if not self._closing:  # otherwise no step runs, and the store judges the last write
                message = (
                    f"Run {self._run_id!r} could not renew its claim within its lease of {self._lease:g} s, "
                    f"so its steps were cancelled. {self._outage or _ADVICE}"
                )
                self._on_failure(CheckpointError(message, code="CLAIM_LOST"))
        return not self._given_up


def _may_pass(error: Exception | None) -> bool:
    """Say whether an error is an outage. Writing the same again is harmless, even if the first one landed."""
    if isinstance(error, CheckpointError):
        return error.code in ("STORE_UNAVAILABLE", "OUTCOME_UNKNOWN")
    return isinstance(error, ConnectionError | TimeoutError)


def _backoffs() -> Iterator[float]:
    longest = _FIRST_BACKOFF
    while True:
        yield random.uniform(longest / 2, longest)
        longest = min(2 * longest, _LONGEST_BACKOFF)
