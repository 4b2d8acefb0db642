"""A call that was given `checkpoint=`.

An outer call claims the run in the store, and releases it after the last step has ended, whatever happens to
the caller. Only the inner call gets the stop signal, which must not cut that release short.
"""

import dataclasses
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

from .._describe.options import Options
from .._durable import Journal
from .body import run_body
from .call import Call
from .lifecycle import Engine
from .step import StepRun

T = TypeVar("T")


class DurableCall(Generic[T]):
    """The `Driver` of a durable run."""

    def __init__(
        self,
        engine: Engine,
        kind: str,
        name: str,
        args: tuple[Any, ...],
        strict: bool,
        hint: object,
        options: Options,
        owner: Call | StepRun | None,
        main: Callable[[Call, Journal | None], Awaitable[T]],
    ) -> None:
        self.kind, self.name, self.args, self.strict, self.hint = kind, name, args, strict, hint
        self._options = options
        self._main = main
        self._outer = Call(engine, "durable run", name, dataclasses.replace(options, signal=None), owner)
        self._whole = self._outer  # the call whose stop is that of the whole run

    def run(self) -> Awaitable[T]:
        checkpoint = self._options.checkpoint
        assert checkpoint is not None
        return run_body(self._outer, lambda: checkpoint.__ditto_drive__(self))

    async def work(self, journal: Journal) -> T:
        outer = self._outer
        call = Call(
            outer.engine, self.kind, self.name, dataclasses.replace(self._options, record=None), outer
        )
        if self.kind == "plan":
            self._whole = call
        try:
            return await self._main(call, journal)
        finally:
            # The outer call only passes on what this one raised, so it has stopped for the same reason.
            outer.reason = outer.reason or call.reason
            outer.halted_at = outer.halted_at or call.halted_at

    def stopping(self) -> str | None:
        return self._whole.reason if self._whole.stopping() else None

    def cancel(self, error: Exception) -> None:
        if self._outer.reason is None:
            self._outer.fail(f"The {self.kind} {self.name!r}", error)
            self._outer.halt("error", 0)
