"""The task that makes a claimed run's writes, and keeps its claim alive.

Invariants:

1. Changes reach the store in the order they were put: whatever is pending goes into the next transaction.
   So an output needs no wait of its own. The intent of any step that could depend on it lands with it or
   after it, and that is awaited.
2. The task is shielded, so that cancelling a step never cuts a write short.
3. The changes of a failed write stay pending, and go with the next one.
"""

import uuid
from collections.abc import Awaitable, Callable, Mapping

import anyio
import anyio.lowlevel

from ._contracts import CheckpointError, CheckpointStore, RunStatus

_WRITE_TIMEOUT = 30.0
_RENEWALS_PER_LEASE = 4
_TURNS_TO_LINGER = 8


class Writer:
    def __init__(self, store: CheckpointStore, run_id: str, lease: float) -> None:
        self._store = store
        self._run_id = run_id
        self._lease = lease
        self._owner = uuid.uuid4().hex
        self._pending: dict[str, str | None] = {}
        self._subjects: list[Callable[[], str]] = []
        self._wanted = anyio.Event()
        self._next_write: anyio.Event | None = None
        self._closing = False
        self._status: RunStatus | None = None

    async def claim(self) -> Mapping[str, str]:
        return await self._store.claim(self._run_id, self._owner, self._lease)

    def put(self, key: str, text: str | None, subject: Callable[[], str] | None = None) -> None:
        """Have an entry written at once, without waiting for it. An error will name its `subject`."""
        self._pending[key] = text
        if subject is not None:
            self._subjects.append(subject)
        self._wanted.set()

    def written(self) -> Awaitable[None]:
        """Wait until what has just been put is stored, or until `on_failure` has been told why not."""
        self._next_write = self._next_write or anyio.Event()
        return self._next_write.wait()

    def close(self, status: RunStatus | None) -> None:
        """Have `run` write what is left, release the run and return."""
        self._closing, self._status = True, status
        self._wanted.set()

    async def run(self, on_failure: Callable[[CheckpointError], object]) -> None:
        with anyio.CancelScope(shield=True):
            while True:
                with anyio.move_on_after(self._lease / _RENEWALS_PER_LEASE):
                    await self._wanted.wait()
                await self._linger()
                self._wanted, last = anyio.Event(), self._closing
                if self._pending or not last:
                    await self._write(on_failure)
                if last:
                    status = "failed" if self._pending else self._status
                    # If this fails, nothing is lost: the claim lapses.
                    await _attempt(self._store.release(self._run_id, self._owner, status))
                    return

    async def _linger(self) -> None:
        """Give the next step's intent a moment to join an output, so that both cost one transaction."""
        for _ in range(_TURNS_TO_LINGER):
            if self._next_write is not None or self._closing:
                return
            await anyio.lowlevel.checkpoint()

    async def _write(self, on_failure: Callable[[CheckpointError], object]) -> None:
        changes, subjects, done = self._pending, self._subjects, self._next_write
        self._pending, self._subjects, self._next_write = {}, [], None
        error = await _attempt(self._store.write(self._run_id, self._owner, self._lease, changes))
        if isinstance(error, CheckpointError) and error.code == "CLAIM_LOST":
            on_failure(error)
        elif error is not None and changes:  # a renewal that fails is just made again
            self._pending = changes | self._pending
            on_failure(self._explain(error, subjects))
        if done is not None:
            done.set()

    def _explain(self, error: Exception, subjects: list[Callable[[], str]]) -> CheckpointError:
        what = f"{subjects[0]()} could not be stored in run" if subjects else "The store failed in run"
        why = error if isinstance(error, CheckpointError) else f"The store raised {type(error).__name__}."
        explained = CheckpointError(
            f"{what} {self._run_id!r}, so no more steps start. {why} Call again once the store works.",
            code="STORE_UNAVAILABLE",
        )
        explained.__cause__ = error
        return explained


async def _attempt(write: Awaitable[None]) -> Exception | None:
    try:
        with anyio.fail_after(_WRITE_TIMEOUT):
            await write
    except Exception as error:
        return error
    return None
