"""The graphs of a durable run. A plan runs again from its top, and must be led down the path that it took.

Invariants:

1. Outcomes reach the plan one at a time, and stored ones in the order they first did, so that races have
   the same winners.
2. No step runs until the replay has caught up with everything stored. A plan that has changed never does
   catch up, so it gets an error before it can repeat an effect.
3. An error, a cancellation or a failed result is final only once the plan builds on it, by starting another
   graph or by finishing. Until then it is not stored, and a resume goes on with that graph.
"""

import time
from collections import Counter, OrderedDict, deque
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import NamedTuple, TypeAlias

import anyio
import anyio.lowlevel

from ditto_trio.contracts import ContractError
from ditto_trio.runtime._core.call import STOPS, Call
from ditto_trio.runtime._core.scheduler import GraphRun
from ditto_trio.runtime._describe.graph import Results

from ._caught import describe_error, rebuild_error
from ._contracts import CheckpointError
from ._entries import Entry
from ._steps import Steps, has_loose_ends
from ._values import entry_text

Execute: TypeAlias = Callable[[], Awaitable[Results]]

# Nothing shows whether a plan's other tasks will still come to their graphs. A replay that stands still for
# this many seconds longer than they first took to do so has diverged.
PATIENCE = 5.0
_POLL = 0.05
_TURNS_TO_SETTLE = 30

_ADVICE = (
    "A plan must start the same graphs with the same inputs every time: get ids, times and random values "
    "from steps, and do not let its tasks race for a lock. If its code has changed, use the old code or a "
    "new run id."
)

# When this task, or the one that spawned it, was last given an outcome.
_last_served: ContextVar[float] = ContextVar("ditto_trio.last_served", default=0.0)


class _Setback(NamedTuple):
    """A graph that did not simply succeed: its entry, and what to add to it once that is final."""

    key: str
    begun: Entry
    outcome: Entry
    error: BaseException | None
    task: int  # the one that was given it


class Replay:
    """Serves the stored graphs of a plan and of all the plans in it, then stores the new ones."""

    def __init__(self, steps: Steps) -> None:
        self.steps = steps
        self._stored = stored = steps.entries.graphs
        # A graph that the plan cancelled may be cancelled sooner this time, before it is even started.
        self._awaited = {key: graph for key, graph in stored.items() if graph.get("outcome") != "cancelled"}
        self._awaited_in_sequence = Counter(graph["sequence"] for graph in self._awaited.values())
        ended = sorted((graph["ended"], key) for key, graph in self._awaited.items() if "ended" in graph)
        self._turns = OrderedDict((key, anyio.Event()) for _, key in ended)
        self._starts = deque(sorted((graph["began"], key) for key, graph in self._awaited.items()))
        self._caught_up = anyio.Event()
        self._progress = 0
        # Counts starts and ends, across resumes.
        self._clock: int = max((graph.get("ended") or graph["began"] for graph in stored.values()), default=0)
        self._opened_at = time.monotonic()
        self._unstored: deque[_Setback] = deque()
        self._passed_by: list[_Setback] = []  # made final by a graph of another task
        self._during_stop: list[_Setback] = []  # final only if the plan finishes all the same
        self._latest_end = 0  # of the outcomes that the plan has been given
        self._serving = anyio.Lock(fast_acquire=True)
        self.has_gaps = False  # a cleanup has run that is not stored
        self._latest_start = 0  # of the graphs that were not just cancelled
        self._advance()

    @property
    def on_stored_path(self) -> bool:
        """Whether a resume would be led to where the plan now is."""
        return self._caught_up.is_set() and not self._during_stop and not self.has_gaps

    def outermost(self, call: Call) -> Call:
        """Give the call whose stop is the whole run's, and not one that a plan has brought about."""
        while self.steps.holder not in (call, call.parent) and call.parent is not None:
            call = call.parent
        return call

    async def graph(self, run: GraphRun, execute: Execute, root: Call, sequence: str | None) -> Results:
        stored, arrived = self._stored.get(run.key), self._clock
        lead = time.monotonic() - max(_last_served.get(), self._opened_at)
        if awaited := self._awaited.pop(run.key, None):
            self._awaited_in_sequence[awaited["sequence"]] -= 1
            self._advance()
        elif not stored and sequence and self._awaited_in_sequence[sequence]:
            await anyio.lowlevel.checkpoint_if_cancelled()
            raise self._diverged(run, sequence)

        if stored is not None and "ended" in stored and awaited:
            return await self._repeat(run, execute, root, stored)
        # A graph that the plan had cancelled waits for the plan to do so again.
        ready = anyio.Event() if stored is not None and "ended" in stored else self._caught_up
        if not await self._wait(run, root, ready, shield=False):
            return await execute()  # the run is stopping, so this starts nothing, and raises the stop
        await anyio.lowlevel.checkpoint_if_cancelled()
        if stored is None:
            self._build_on(arrived)
            stored = {
                "graph": run.graph.id,
                "sequence": sequence,
                "began": self._tick(),
                "lead": round(lead, 3),
            }
            self._put(run.key, stored)
        return await self._execute(run, execute, root, stored)

    # Going on

    async def _execute(self, run: GraphRun, execute: Execute, root: Call, begun: Entry) -> Results:
        started_at = time.monotonic()
        try:
            results = await self._in_turn(execute, begun)
        except Exception as error:
            self._served(begun)
            if run.call.reason != "paused":
                self._set_back(run, begun, {"outcome": "raised"}, error, stopping=root.stopping())
            raise
        except BaseException:
            lead = round(begun["lead"] + time.monotonic() - started_at, 3)
            self._set_back(run, begun, {"outcome": "cancelled", "lead": lead}, None, stopping=root.stopping())
            raise
        self._served(begun)
        if has_loose_ends(run):
            self._set_back(run, begun, {"outcome": "returned"}, None, stopping=False)
        else:
            self._put(run.key, begun | {"outcome": "returned", "ended": self._tick()})
        return results

    async def _in_turn(self, execute: Execute, begun: Entry) -> Results:
        try:
            results = await execute()
        except Exception:
            await self._take_turn(begun)
            raise
        await self._take_turn(begun)
        return results

    async def _take_turn(self, begun: Entry) -> None:
        with anyio.CancelScope(shield=True):
            await self._serving.acquire()
        try:
            await self._keep_distance(begun)
            self._latest_end = self._tick()
        finally:
            self._serving.release()

    async def _keep_distance(self, graph: Entry) -> None:
        """Let the previous outcome get out of its inner plans and task groups, or it may be overtaken."""
        if graph["began"] < self._latest_end:
            for _ in range(_TURNS_TO_SETTLE):
                await anyio.lowlevel.cancel_shielded_checkpoint()

    def _tick(self) -> int:
        self._clock += 1
        return self._clock

    def _served(self, graph: Entry) -> None:
        _last_served.set(time.monotonic())
        self._latest_start = max(self._latest_start, graph["began"])

    def _set_back(
        self, run: GraphRun, begun: Entry, outcome: Entry, error: Exception | None, *, stopping: bool
    ) -> None:
        self.steps.pauses.forget(run)
        task = anyio.get_current_task().id
        setback = _Setback(run.key, begun, outcome | {"ended": self._tick()}, error, task)
        (self._during_stop if stopping else self._unstored).append(setback)

    def _build_on(self, moment: int) -> None:
        while self._unstored and self._unstored[0].outcome["ended"] <= moment:
            setback = self._unstored.popleft()
            if setback.task != anyio.get_current_task().id:
                self._passed_by.append(setback)
            error = {} if setback.error is None else {"error": describe_error(setback.error)}
            self._put(setback.key, setback.begun | setback.outcome | error)

    def _put(self, key: str, graph: Entry) -> None:
        try:
            self.steps.writer.put(f"graph:{key}", entry_text(graph))
        except ContractError as why:
            message = f"The error of graph {graph['graph']!r} cannot be stored. {why}"
            raise self.steps.abort(CheckpointError(message, code="NOT_STORABLE")) from None

    def end(self, *, left_open: bool) -> bool:
        """The call has returned. Say whether it has finished, and leaves no failure to try again."""
        if self._awaited:
            raise self.steps.changed(f"its plan has returned without {self._first_awaited(None)}. {_ADVICE}")
        if left_open or any(setback.outcome["outcome"] == "returned" for setback in self._unstored):
            return False
        self._unstored += self._during_stop
        self._build_on(self._clock)
        return True

    def fail(self, error: BaseException) -> None:
        """The call has raised. If that is a graph's error, a resume must try that graph again.

        Other tasks may have started graphs while the error was on its way out. They did not build on it.
        """
        for at, setback in enumerate(self._passed_by):
            if setback.outcome["ended"] > self._latest_start and _holds(error, setback.error):
                for later in self._passed_by[at:]:
                    self._put(later.key, later.begun)
                return

    # Catching up

    async def _repeat(self, run: GraphRun, execute: Execute, root: Call, stored: Entry) -> Results:
        """Give a final outcome again. The graph runs on stored outputs, so records and streams see them."""
        self.steps.repeats[run] = stored
        try:
            # Shielded, because the first time this outcome came before any cancellation by the plan.
            with anyio.CancelScope(shield=True):
                try:
                    await execute()
                except Exception:
                    if stored["outcome"] != "raised" or self.steps.error or root.stopping():
                        raise
            await self._wait(run, root, self._turns[run.key], shield=True)
            await self._keep_distance(stored)
            self._latest_end = stored["ended"]
        finally:
            del self._turns[run.key], self.steps.repeats[run]
            self._advance()
        self._served(stored)
        if stored["outcome"] == "returned":
            return run.results()
        self.steps.pauses.forget(run)
        for record in (run.record, run.call.options.record):
            if record is not None:
                record.stop_reason = "error"
        raise rebuild_error(stored["error"])

    def _advance(self) -> None:
        self._progress += 1
        while self._starts and self._starts[0][1] not in self._awaited:
            self._starts.popleft()
        if self._turns:
            key, turn = next(iter(self._turns.items()))
            # An outcome also waits for the graphs that began before it, or it might keep them from starting.
            if not self._starts or self._starts[0][0] > self._stored[key]["ended"]:
                turn.set()
        elif not self._awaited and not self.steps.finished:
            self._caught_up.set()

    async def _wait(self, run: GraphRun, root: Call, event: anyio.Event, *, shield: bool) -> bool:
        """Wait for `event`. Give false if the run is stopped first."""
        progress, still = self._progress, 0.0
        while True:
            if root.stopping() and run.call.kind != "cleanup":
                if root.reason in STOPS:
                    return False
                await anyio.lowlevel.checkpoint_if_cancelled()
            if self.steps.error is not None:
                raise self.steps.error
            if event.is_set():
                return True
            if still > PATIENCE and still > PATIENCE + self._longest_lead():
                raise self._diverged(run, None)
            with anyio.move_on_after(_POLL, shield=shield):
                await event.wait()
            # Polls are counted, not time, so that a process that has stalled does not lose its patience.
            progress, still = self._progress, still + _POLL if progress == self._progress else 0.0

    def _longest_lead(self) -> float:
        cancelled = (graph for graph in self._stored.values() if graph.get("outcome") == "cancelled")
        return max((float(graph["lead"]) for graph in [*self._awaited.values(), *cancelled]), default=0)

    def _first_awaited(self, sequence: str | None) -> str:
        candidates = [graph for graph in self._awaited.values() if graph["sequence"] == sequence]
        first = min(candidates or self._awaited.values(), key=lambda graph: graph["began"])
        return f"the stored graph {first['graph']!r}"

    def _diverged(self, run: GraphRun, sequence: str | None) -> CheckpointError:
        if self._stored.get(run.key, {}).get("outcome") == "cancelled":
            how = f"its plan had cancelled graph {run.graph.id!r}, and this time it has not"
        elif self._awaited:
            how = (
                f"its plan has come to graph {run.graph.id!r} without coming to "
                f"{self._first_awaited(sequence)} in the same shape and with the same input"
            )
        else:
            how = f"it finished without running graph {run.graph.id!r} in this shape and with this input"
        return self.steps.changed(f"{how}. {_ADVICE}")


def _holds(raised: BaseException, error: BaseException | None) -> bool:
    members = raised.exceptions if isinstance(raised, BaseExceptionGroup) else ()
    return raised is error or any(_holds(member, error) for member in members)
