"""The words that a graph is written in: steps, their dependencies and their options."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypedDict, TypeVar, TypeVarTuple, overload

from ditto_trio._support.nodes import InputT, OutputT, as_node_type
from ditto_trio._support.rules import DELAY, LIMIT
from ditto_trio.contracts import ConfigError, NodeType

from .definition import Handler

T = TypeVar("T")
Outputs = TypeVarTuple("Outputs")

_LONGEST_BACKOFF = 60.0


@dataclass(frozen=True, slots=True)
class Dependency:
    id: str
    node: NodeType[Any, Any] | None = None
    optional: bool = False


class Needs(Generic[*Outputs]):
    """The dependencies of a step, made by joining steps with `&`. Its types are their outputs."""

    __slots__ = ("_dependencies",)

    def __init__(self, *dependencies: Dependency) -> None:
        self._dependencies = dependencies

    def __and__(self, other: "Needs[T]") -> "Needs[*Outputs, T]":
        if not isinstance(other, Needs):
            return NotImplemented
        return Needs(*self._dependencies, *other._dependencies)


def dependencies_of(needs: Needs[*Outputs]) -> tuple[Dependency, ...]:
    return needs._dependencies  # noqa: SLF001 (hidden from users, and needed by graphs)


START: Needs[()] = Needs()
"""The dependencies of a step that has none."""


class Step(Needs[OutputT], Generic[InputT, OutputT]):
    """A step's id together with its node, so that a type checker can follow its output."""

    __slots__ = ("id", "node")

    @overload
    def __init__(self, id: str, node: NodeType[InputT, OutputT]) -> None: ...
    @overload
    def __init__(self: "Step[Any, Any]", id: str, node: str) -> None: ...
    def __init__(self, id: str, node: NodeType[InputT, OutputT] | str) -> None:
        self.id = id
        self.node: NodeType[InputT, OutputT] = as_node_type(node)
        super().__init__(Dependency(id, self.node))

    def __repr__(self) -> str:
        return f"Step({self.id!r}, {self.node.name!r})"


@overload
def optional(step: Step[Any, T]) -> Needs[T | None]: ...
@overload
def optional(step: str) -> Needs[Any]: ...
def optional(step: Step[Any, Any] | str) -> Needs[Any]:
    """Depend on a step that may be skipped. Its output is then `None`, and the dependant still runs."""
    id, node = (step.id, step.node) if isinstance(step, Step) else (step, None)
    return Needs(Dependency(id, node, optional=True))


@dataclass(frozen=True, slots=True, kw_only=True)
class Retry:
    """When to try a failed step again.

    `attempts` counts the first one too. `backoff` is the first pause in seconds; it doubles each time, up to
    a minute. `on` is an exception class, a tuple of them, or a function of the error. A failed `NodeResult`
    is shown to it as the error that `unwrap()` raises. An attempt that timed out, or whose outcome is
    unknown, is repeated only if the step is idempotent.
    """

    attempts: int = 3
    backoff: float = 0.0
    on: type[Exception] | tuple[type[Exception], ...] | Callable[[Exception], bool] = Exception

    def __post_init__(self) -> None:
        LIMIT.check("Retry's attempts", self.attempts)
        DELAY.check("Retry's backoff", self.backoff)
        if not (isinstance(self.on, tuple) or callable(self.on)):
            raise ConfigError("Retry's on must be an exception class, a tuple of them, or a function.")


def pause_before_retry(retry: Retry, attempt: int, error: Exception) -> float | None:
    """Give the seconds to wait before the next attempt, or None if there is to be none."""
    wanted = isinstance(error, retry.on) if isinstance(retry.on, type | tuple) else retry.on(error)
    if attempt >= retry.attempts or not wanted:
        return None
    return min(retry.backoff * 2.0 ** min(attempt - 1, 64), max(retry.backoff, _LONGEST_BACKOFF))


class StepOptions(TypedDict, total=False):
    """The keyword options of `Graph.node` and `Graph.step`, besides `when`."""

    timeout: float | None
    """Seconds for each attempt, after which it is cancelled and fails with `StepTimeoutError`."""
    retry: Retry | None
    """When to try again. By default, never."""
    cancel_grace: float | None
    """Seconds that the step may go on once it is to be cancelled. Overrides the run's."""
    idempotent: bool | None
    """Whether running the step twice is harmless. By default, what its `NodeType` says."""
    label: str | None
    """What records call the step, where its id would tell a reader little."""
    handler: Handler | None
    """An `async def handler(input, ctx)` that runs the step in this process, with no worker."""


@dataclass(slots=True)
class StepSpec:
    """One step as `Graph.steps` shows it. `needs` are the ids of its dependencies. Do not change it."""

    id: str
    position: int
    node: NodeType[Any, Any]
    needs: tuple[str, ...]
    optional: frozenset[str]
    bind: Callable[[Any, Mapping[str, Any]], Any]
    when: Callable[[Any, Mapping[str, Any]], object] | None
    timeout: float | None = None
    retry: Retry | None = None
    cancel_grace: float | None = None
    idempotent: bool | None = None
    label: str | None = None
    handler: Handler | None = None

    def __post_init__(self) -> None:
        if self.timeout is not None:
            DELAY.check(f"The timeout of step {self.id!r}", self.timeout)
        if self.cancel_grace is not None:
            DELAY.check(f"The cancel_grace of step {self.id!r}", self.cancel_grace)
        if self.retry is not None and not isinstance(self.retry, Retry):
            raise ConfigError(f"The retry of step {self.id!r} must be a Retry, such as Retry(attempts=3).")
        if not isinstance(self.label, str | None):
            raise ConfigError(f"The label of step {self.id!r} must be a string.")
        if self.handler is not None and not callable(self.handler):
            raise ConfigError(f"The handler of step {self.id!r} must be an async function of (input, ctx).")
