"""What applications see of jobs, and the port through which another system can queue them."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Literal, Protocol, TypeAlias

from ditto_trio._support.contract import Contract
from ditto_trio.checkpoints import Checkpoint, CheckpointError, Question, StoredStep
from ditto_trio.runtime import StopSignal

JobStatus: TypeAlias = Literal[
    "queued", "running", "paused", "sleeping", "unknown", "finished", "failed", "stopped"
]
"""A run is "queued" while it waits for a worker, for its start time or for its next attempt."""


@dataclass(frozen=True, slots=True, kw_only=True)
class JobInfo(Contract):
    """A run as its queue lists it. Times are seconds since the epoch.

    `due_at` is when it is next to be taken up, if that is known. `failures` counts the attempts that have
    failed in a row, and `error` tells of the last one.
    """

    id: str
    name: str
    version: str | None = None
    status: JobStatus
    created_at: float
    updated_at: float
    due_at: float | None = None
    failures: int = 0
    error: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class JobState(Contract):
    """A run, with its steps in the order they were dispatched and its open questions."""

    info: JobInfo
    steps: tuple[StoredStep, ...]
    questions: tuple[Question, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class Schedule(Contract):
    """A cron line that starts runs of the job `name`. `next_at` is in seconds since the epoch."""

    id: str
    name: str
    cron: str
    timezone: str
    next_at: float


@dataclass(frozen=True, slots=True)
class DrivenRun:
    """What `JobQueue.drive` gives. Pass both to one call, as `checkpoint=` and `signal=`."""

    checkpoint: Checkpoint
    signal: StopSignal


class JobError(CheckpointError):
    """A job has failed for good, or its stop could not be confirmed.

    A job that failed with a `DittoError` keeps that error's `code`.
    """

    code = "JOB_FAILED"


@dataclass(frozen=True, slots=True, kw_only=True)
class Ticket:
    """A run or a schedule that a worker should visit after `wait` seconds, which may be `math.inf`.

    The worker must have the job `name`, at `version` unless that is `None`. Only a `Dispatcher` sees these.
    """

    kind: Literal["run", "schedule"]
    id: str
    name: str
    version: str | None = None
    wait: float = 0.0


class Dispatcher(Protocol):
    """For those who write a back end: a system, such as Temporal, that decides when and where runs go on.

    The store still holds the truth, so a visit too many is harmless. `name` marks this dispatcher's runs.
    """

    name: str

    async def wake(self, ticket: Ticket) -> None:
        """Have the ticket visited soon, and then as each visit asks. Raises a `DittoError` if it cannot."""

    async def serve(
        self,
        visit: Callable[[Ticket], Awaitable[Ticket | None]],
        versions: Mapping[str, str],
        *,
        concurrency: int,
        lease: float,
        until: Callable[[], Awaitable[None]],
    ) -> None:
        """Visit the tickets of these jobs until `until()` returns, then wait for the visits that have begun.

        A visit gives the next ticket, or `None` when none is needed. One that is lost must be made again.
        """
