"""Running the steps of a graph in dependency order.

Invariants:

1. A step joins the ready queue when its last dependency has succeeded or been skipped, and again only after
   a pause. Steps leave it in that order, and only while the call is not stopping.
2. A task that ends a step takes the next ready one. So a chain costs one task, and so does a whole `Loop`.
3. A step may await something. So while other steps are ready, a *spare* task stands by to start them. A wide
   graph gets only one spare until a step really does wait, so that quick steps cost few tasks too.
4. A task whose step changed a context variable ends, so every step starts from the caller's variables.
5. Steps that never wait give the event loop a turn every millisecond, or no deadline could fire.
6. In a durable run a step may pause, to wait for an answer. When only such steps are left, one task waits for
   the *journal*, which is the checkpoint as the runtime sees it, and queues those that get their answer.
   If the whole run has nothing else to do, the journal gives up instead, and the call raises its pause.
"""

import operator
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextvars import copy_context
from functools import cached_property
from typing import Any

import anyio.lowlevel

from ditto_trio._support.ids import new_id

from .._describe.graph import Graph, Results, index_of
from .._describe.ports import Execution
from .._describe.step_spec import StepSpec
from .._records.record import GraphRecord, StepRecord
from .._workers.replica import Replica
from .call import Call
from .step import TIME_SLICE, StepRun
from .task import CallTask

_SMALL_FORK = 4  # forks up to this wide start all their tasks at once


class GraphRun:
    """The state of one run of a graph."""

    home: Replica | None = None  # for `ctx.run`: the replica that runs every step
    record: GraphRecord | None = None
    nested_at = 0  # its place among the calls that its step has made through `ctx`
    # A single call is run as a graph of one step. It works for its caller's step, or for none.
    single = False
    execution: Execution | None = None
    idempotency_key: str | None = None
    paused: list[StepRun] | None = None
    in_doubt = False  # a step has ended as unknown

    def __init__(self, call: Call, graph: Graph[Any], input: Any, pins: Mapping[str, str] | None) -> None:
        self.call = call
        self.graph = graph
        self.input = input
        self.pins = pins
        self.index = index = index_of(graph)
        self.outputs: dict[str, Any] = {}
        self.unmet_needs = index.need_counts.copy()
        self.ready = deque(index.roots)
        self.unfinished = len(index.steps)
        if call.records or call.streams or call.listeners or call.engine.instruments:
            self._open_record()

    @cached_property
    def id(self) -> str:
        return new_id()

    @cached_property
    def key(self) -> str:
        """What the idempotency keys of its steps are made from."""
        call = self.call
        if call.journal is not None:
            return call.journal.key
        return f"{call.within.idempotency_key}/{self.nested_at}" if call.within else self.id

    def _open_record(self) -> None:
        graph_id, call = self.graph.id, self.call
        steps = {
            s.id: StepRecord(
                id=s.id,
                node=s.node.name,
                label=s.label,
                graph_id=graph_id,
                run_id=self.id,
                depends_on=s.needs,
            )
            for s in self.index.steps
        }
        parent = call.within.record if call.within else None
        self.record = call.graph_record = GraphRecord(
            graph_id=graph_id,
            run_id=self.id,
            steps=steps,
            parent=parent,
            plan=call.plan_record,
            started_at=time.time(),
        )
        for record in call.records:
            record.graphs.append(self.record)
        for record in call.top_records:
            record.steps = steps

    def finish(self, spec: StepSpec) -> None:
        """Count a step as done, and queue the dependants that waited for it alone."""
        self.unfinished -= 1
        unmet = self.unmet_needs
        for dependant in self.index.dependants[spec.position]:
            unmet[dependant.position] -= 1
            if not unmet[dependant.position]:
                self.ready.append(dependant)

    def results(self) -> Results:
        return Results(self.graph, self.outputs)


class Scheduler:
    """Runs a graph, and then each graph that `successor` gives, within one call.

    `successor` gives None when the work is complete, and the run that it was given if it was cut short.
    """

    __slots__ = ("_call", "_limit", "_resting", "_run", "_running", "_spares", "_successor")

    def __init__(
        self, run: GraphRun, limit: float, successor: Callable[[GraphRun], GraphRun | None] | None = None
    ) -> None:
        self._call = run.call
        self._run = run
        self._limit = limit
        self._successor = successor
        self._running = 0
        self._spares = 1  # tasks that were spawned and have not begun; the call spawns the first
        self._resting = False

    async def work(self, task: CallTask) -> None:
        """Be a task: run ready steps until there is none that this task could start."""
        self._spares -= 1
        call, engine = self._call, self._call.engine
        variables = list(copy_context().values())
        engine.last_task, engine.slice_ends = id(task), time.perf_counter() + TIME_SLICE
        while not self._resting and self._running < self._limit and not call.stopping():
            run = self._run
            ready = run.ready
            if ready:
                step = task.step = StepRun(run, ready.popleft(), task)
                self._running += 1
                if ready:
                    self._keep_spares(len(ready))
                try:
                    succeeded = await (step.execute_watched() if run.record else step.execute())
                finally:
                    self._running -= 1
                    task.step = None
                if succeeded:
                    run.finish(step.spec)
                elif step.paused and call.journal is not None:
                    run.paused = run.paused or []
                    run.paused.append(step)
            elif run.paused and not self._running:
                if not await self._wait_for_answers(run):
                    return
            elif run.index.steps or call.complete:  # a graph of no steps is finished by whoever finds it
                return
            if not run.unfinished and not self._advance(run):
                return
            now = copy_context()
            if len(now) != len(variables) or not all(map(operator.is_, now.values(), variables)):
                return self._spawn(1)

            # If another task has run since this one last looked, the event loop has had its turn.
            if engine.last_task != id(task):
                engine.last_task, engine.slice_ends = id(task), time.perf_counter() + TIME_SLICE
            elif time.perf_counter() > engine.slice_ends and not self._resting:
                await self._rest()
                engine.slice_ends = time.perf_counter() + TIME_SLICE

    async def _wait_for_answers(self, run: GraphRun) -> bool:
        journal, paused, run.paused = self._call.journal, run.paused or [], None
        assert journal is not None
        try:
            answered = await journal.wait()
        except self._call.engine.cancelled_class:
            for step in paused if journal.withdrawn else ():
                step.withdraw()
                step.announce_end()
            raise
        run.ready.extend(step.spec for step in paused if step.id in answered)
        run.paused = [step for step in paused if step.id not in answered] if answered else None
        return bool(answered)

    def _advance(self, finished: GraphRun) -> bool:
        """Go on to the next graph, if there is one."""
        following = self._successor(finished) if self._successor else None
        if following is None:
            self._call.complete = True
            return False
        self._run = following
        return following is not finished

    def _keep_spares(self, ready: int) -> None:
        startable = int(min(ready, self._limit - self._running))
        a_step_waits = self._running > 1
        self._spawn((startable if a_step_waits or startable <= _SMALL_FORK else 1) - self._spares)

    def _spawn(self, count: int) -> None:
        for _ in range(count):
            self._spares += 1
            self._call.spawn(self.work)

    async def _rest(self) -> None:
        # Other tasks leave the queue to this one meanwhile, or they would use up the turn that it gives.
        self._resting = True
        try:
            # Twice, because asyncio runs the timers that are due after the tasks that are ready.
            await anyio.lowlevel.checkpoint()
            await anyio.lowlevel.checkpoint()
        finally:
            self._resting = False
