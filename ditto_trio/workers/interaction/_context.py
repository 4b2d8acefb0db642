"""What a tool can see and do."""

from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from ditto_trio.contracts import MisuseError, ToolCall
from ditto_trio.runtime import WorkerContext

Deps_co = TypeVar("Deps_co", covariant=True)


@dataclass(frozen=True, eq=False)
class ToolContext(Generic[Deps_co]):
    """A tool gets this in a parameter of type `ToolContext[Deps]`, which the model does not see.

    `deps` are the application's own objects, and are never stored or sent. `call` is the call being answered,
    and `step` the context of its step. A unit test needs only `ToolContext(deps)`.
    """

    deps: Deps_co = field(repr=False)
    call: ToolCall | None = None
    step: WorkerContext | None = field(default=None, repr=False)

    @property
    def cancelled(self) -> bool:
        """Whether the call is being cancelled. For plain functions, which reach no `await`."""
        return self.step is not None and self.step.cancelled

    @property
    def deadline(self) -> float:
        """When the call will be cancelled at the latest, in `anyio.current_time`."""
        return float("inf") if self.step is None else self.step.deadline

    @property
    def idempotency_key(self) -> str:
        """A key for this call's effect, which stays the same across retries and resumes."""
        return "outside-a-run" if self.step is None else self.step.idempotency_key

    async def report(self, payload: Any) -> None:
        """Send progress to the streams that watch the run, if any."""
        if self.step is not None:
            await self.step.report(payload)

    async def ask(self, question: Any, **options: Any) -> Any:
        """Give a person's answer, as `WorkerContext.ask` does. Ask before any effect."""
        if self.step is None:
            raise MisuseError("A tool can ask a question only inside a durable run.", code="NOT_DURABLE")
        return await self.step.ask(question, **options)
