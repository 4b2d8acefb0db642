"""What the runtime sees of an open durable run."""

import sys
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

import anyio

from ditto_trio.runtime._core.call import Call
from ditto_trio.runtime._core.scheduler import GraphRun
from ditto_trio.runtime._core.step import StepRun
from ditto_trio.runtime._describe.graph import Results

from ._contracts import CheckpointError
from ._replay import Replay
from ._values import fingerprint, recognise, shape_of


class RunJournal:
    """The runtime's `Journal` for a durable call, or for one plan inside it.

    A graph is known by its plan, its shape, its input and how many just like it came before, and not by its
    place among others, because the order in which tasks start varies. A lone graph is a plan of one.
    """

    def __init__(self, replay: Replay, key: str) -> None:
        self.key = key
        self.left_open = False
        self._replay = replay
        self._steps = replay.steps
        self._times: Counter[str] = Counter()

    @property
    def paused(self) -> bool:
        return bool(self._steps.pauses)

    def nested(self, name: str, args: tuple[Any, ...]) -> "RunJournal":
        given = self._recognise(f"An argument of the plan {name!r}", args, opaque=True)
        return RunJournal(self._replay, self._key_of([name, given]))

    def for_cleanup(self, plan: Call, *, diverted: bool) -> "RunJournal | None":
        # A run that is finished, changed or another's has nothing to clean up: its journal refuses the steps.
        if self._steps.error is not None or self._steps.finished:
            return self
        if self._replay.outermost(plan).stopping():
            # Nothing that is raised during a stop is final, and nor is a path that it leads the plan down.
            repeatable = not diverted and sys.exception() is None and self._replay.on_stored_path
        else:
            repeatable = not (diverted and self.paused)
        self._replay.has_gaps |= not repeatable
        return self if repeatable else None

    def leave_open(self) -> None:
        self.left_open = True

    async def graph(self, run: GraphRun, execute: Callable[[], Awaitable[Results]]) -> Results:
        input = self._recognise(f"The input of graph {run.graph.id!r}", run.input, opaque=False)
        run.key = self._key_of([shape_of(run.graph), input])
        plan = run.call.parent
        assert plan is not None
        # The graphs of a plan's own task come one after another, so a change among them shows at once.
        sequence = self.key if anyio.get_current_task().parent_id == plan._caller.id else None
        return await self._replay.graph(run, execute, self._replay.outermost(plan), sequence)

    async def step(self, step: StepRun) -> Any:
        return await self._steps.step(step)

    async def ask(self, step: StepRun, question: Any) -> Any:
        return self._steps.pauses.ask(step, question)

    def pause_error(self) -> CheckpointError:
        return self._steps.pauses.error()

    def _recognise(self, what: str, value: object, *, opaque: bool) -> str:
        try:
            return recognise(what, value, opaque=opaque)
        except CheckpointError as error:
            raise self._steps.abort(error) from None

    def _key_of(self, call: list[str]) -> str:
        alike = fingerprint([self.key, call])
        self._times[alike] += 1
        return f"{alike}.{self._times[alike]}"
