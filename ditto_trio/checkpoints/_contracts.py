"""What applications see of a durable run, its errors, and the port that stores implement."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol, TypeAlias

from ditto_trio._support.contract import Contract
from ditto_trio.contracts import ABSENT, ConfigError, DittoError, JsonValue

RunStatus: TypeAlias = Literal[
    "running", "finished", "paused", "unknown", "failed", "stopped", "interrupted", "queued"
]
"""How a run's last call ended. `"stopped"` is by a `StopSignal`, and `"interrupted"` by a cancellation, a
shutdown or a crash. A job is `"queued"` while it waits for a worker."""

_LONGEST_RUN_ID = 200


@dataclass(frozen=True, slots=True, kw_only=True)
class RunInfo(Contract):
    """A run as its store lists it. Times are seconds since the epoch."""

    id: str
    status: RunStatus
    created_at: float
    updated_at: float


@dataclass(frozen=True, slots=True, kw_only=True)
class StoredStep(Contract):
    """A step that was dispatched. `id` is its `ctx.idempotency_key`, and `round` its place in a loop.

    `output` is in wire shape. An `idempotent` step whose outcome is unknown needs no settling. Nor does one
    that is `abandoned`: its plan has gone on without it, and it will never run again.
    """

    id: str
    graph_id: str
    step_id: str
    node: str
    round: int | None = None
    status: Literal["running", "succeeded", "failed", "paused", "unknown"]
    idempotent: bool
    abandoned: bool = False
    output: JsonValue = field(default=ABSENT, repr=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class Question(Contract):
    """What was passed to `ctx.ask` or `plan.ask`, as `content`, and the `id` to answer it by."""

    id: str
    graph_id: str
    step_id: str
    content: JsonValue = field(repr=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class RunState(Contract):
    """What is stored of a run: its steps in the order they were dispatched, and its open questions."""

    info: RunInfo
    steps: tuple[StoredStep, ...]
    questions: tuple[Question, ...]


class CheckpointError(DittoError):
    """A durable run cannot go on, or its store cannot do what was asked. `code` says why."""

    code = "CHECKPOINT_ERROR"


class RunPausedError(CheckpointError):
    """The run waits for answers to `questions`, or for messages on `topics`. Give them, and call again.

    `wake_at`, in seconds since the epoch, is when its first sleep or timeout ends, if it has one.
    """

    code = "RUN_PAUSED"

    def __init__(
        self,
        message: str,
        *,
        questions: Sequence[Question] = (),
        topics: Sequence[str] = (),
        wake_at: float | None = None,
    ) -> None:
        super().__init__(message)
        self.questions = tuple(questions)
        self.topics = tuple(topics)
        self.wake_at = wake_at


class UnknownOutcomeError(CheckpointError):
    """Each of `steps` may have had its effect. Use `Checkpoint.settle` or `.retry`, and call again."""

    code = "UNKNOWN_OUTCOME"

    def __init__(self, message: str, *, steps: Sequence[StoredStep] = ()) -> None:
        super().__init__(message)
        self.steps = tuple(steps)


class CheckpointStore(Protocol):
    """Keeps runs, each a set of text entries by key, with at most one owner at a time.

    Every method is all or nothing, and lasts once it has returned. Errors are `CheckpointError`s.
    Applications call `list_runs` and `delete`; the rest is for `Checkpoint`.
    """

    async def list_runs(self, *, after: str = "", limit: int = 100) -> Sequence[RunInfo]:
        """Give up to `limit` runs whose ids come after `after`, in the order of their code points.

        A run is "running" while a claim holds, and "interrupted" once one has lapsed.
        """

    async def delete(self, run_id: str) -> bool:
        """Remove a run, and say whether there was one. Raises RUN_IN_USE while a claim holds."""

    async def read(self, run_id: str) -> tuple[RunInfo, Mapping[str, str]]:
        """Give a run and its entries. Raises RUN_NOT_FOUND."""

    async def claim(self, run_id: str, owner: str, lease: float) -> Mapping[str, str]:
        """Own a run for `lease` seconds, creating it if need be, and give its entries. Raises RUN_IN_USE."""

    async def write(self, run_id: str, owner: str, lease: float, entries: Mapping[str, str | None]) -> None:
        """Renew the claim, and set entries, or remove those that are `None`.

        Raises CLAIM_LOST if the run has since been released, claimed by another or deleted.
        """

    async def release(self, run_id: str, owner: str, status: RunStatus | None) -> None:
        """End the claim, if `owner` still has it, and set the status. `None` keeps the one from before it."""

    async def add(self, run_id: str, key: str, value: str) -> str:
        """Set an entry unless it exists, with no claim, and give what it now holds. Raises RUN_NOT_FOUND."""


def check_run_id(run_id: str) -> str:
    if not (isinstance(run_id, str) and run_id.strip() and run_id.isprintable()):
        raise ConfigError(f"A run's id must be a non-blank string of printable text, not {run_id!r:.80}.")
    if len(run_id) > _LONGEST_RUN_ID:
        raise ConfigError(f"A run's id has at most {_LONGEST_RUN_ID} characters, not {len(run_id)}.")
    return run_id
