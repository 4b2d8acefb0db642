"""Durable runs, which resume after a crash, a deploy or a wait for a person."""

from ._checkpoint import Checkpoint
from ._contracts import (
    CheckpointError,
    CheckpointStore,
    Question,
    RunInfo,
    RunPausedError,
    RunState,
    RunStatus,
    StoredStep,
    UnknownOutcomeError,
)
from ._sql import Sql, SqlCheckpointStore
from ._sqlite import SqliteCheckpointStore

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "CheckpointStore",
    "Question",
    "RunInfo",
    "RunPausedError",
    "RunState",
    "RunStatus",
    "Sql",
    "SqlCheckpointStore",
    "SqliteCheckpointStore",
    "StoredStep",
    "UnknownOutcomeError",
]
