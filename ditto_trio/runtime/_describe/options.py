"""The options that every kind of call takes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypedDict

from ditto_trio._support.rules import DELAY
from ditto_trio.contracts import ConfigError

from .._durable import Checkpointer
from .._records.record import RunRecord
from .signal import StopSignal


class RunOptions(TypedDict, total=False):
    """The keyword options of `invoke`, `run`, `loop`, `plan` and the flows."""

    signal: StopSignal | None
    """Stops the call when its `stop()` is called."""
    record: RunRecord | None
    """Filled in with what becomes of every step."""
    checkpoint: Checkpointer | None
    """A `Checkpoint`, which makes the call durable."""
    cancel_grace: float
    """Seconds that running steps may go on after the caller is cancelled. Default: 0."""
    error_grace: float
    """Seconds that running steps may go on after another step has failed. Default: no limit."""
    wait_for_worker: float
    """Seconds that a step waits for a worker with spare capacity. Default: 0, which fails at once."""
    wait_while_busy: float
    """The same, where `wait_for_worker` is 0, but a step that no worker could take still fails at once."""


class PlanTerms(NamedTuple):
    """The keyword arguments that only `plan` takes."""

    max_graphs: float | None
    concurrency: float | None
    workers: Mapping[str, Mapping[str, str]] | None
    name: str | None
    strict: bool
    hint: object


@dataclass(frozen=True, slots=True)
class Options:
    """`RunOptions`, checked and with the defaults filled in."""

    signal: StopSignal | None = None
    record: RunRecord | None = None
    checkpoint: Checkpointer | None = None
    cancel_grace: float = 0.0
    error_grace: float = math.inf
    wait_for_worker: float = 0.0
    wait_while_busy: float = 0.0

    def __post_init__(self) -> None:
        DELAY.check("cancel_grace", self.cancel_grace)
        DELAY.check("error_grace", self.error_grace)
        DELAY.check("wait_for_worker", self.wait_for_worker)
        DELAY.check("wait_while_busy", self.wait_while_busy)
        for name, value, kind in (("signal", self.signal, StopSignal), ("record", self.record, RunRecord)):
            if value is not None and not isinstance(value, kind):
                raise ConfigError(f"{name} must be a {kind.__name__}(), not {value!r}.")
        if self.checkpoint is not None and not hasattr(self.checkpoint, "__ditto_drive__"):
            raise ConfigError(f"checkpoint must be a Checkpoint(store, run_id), not {self.checkpoint!r}.")

    def inner(self, given: RunOptions) -> "Options":
        """Give the options of a call inside this one: the same durations, unless `given` has others."""
        if not given and self.signal is None and self.record is None and self.checkpoint is None:
            return self
        if unknown := given.keys() - RunOptions.__optional_keys__:
            known = ", ".join(RunOptions.__annotations__)
            raise TypeError(f"Unknown option {min(unknown)!r}. The options are: {known}.")
        merged: RunOptions = {
            "cancel_grace": self.cancel_grace,
            "error_grace": self.error_grace,
            "wait_for_worker": self.wait_for_worker,
            "wait_while_busy": self.wait_while_busy,
            **given,
        }
        return Options(**merged)


DEFAULT_OPTIONS = Options()
