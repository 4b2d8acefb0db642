"""Each kind of call that a durable plan can make: how it is described, and what it does on a resume."""

import math
import sys
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

import anyio

from ditto_trio.contracts import ContractError, JsonValue, from_json, to_json
from ditto_trio.runtime import Graph, Results
from ditto_trio.runtime._durable import Asking, DurablePlan, ForkJournal, GraphJournal, Journal

from ._calls import Request, Slot
from ._caught import rebuild_error
from ._contracts import CheckpointError
from ._entries import Entry
from ._format_1 import Format1
from ._inbox import terms_of, too_late
from ._open_run import USE_OLD_CODE
from ._overdue import postponed
from ._stored_fork import StoredFork
from ._stored_graph import StoredGraph
from ._track import Track
from ._values import clues_of, fingerprint, given_to, recognise, shape_of
from ._waiting import Waiter

T = TypeVar("T")


class PlanJournal:
    """The runtime's `Journal`, for one track. `key` is that of its plan, whose branches share its notes."""

    def __init__(self, track: Track, format_1: Format1 | None, plan_key: str | None = None) -> None:
        self.key = plan_key or track.key
        self._track = track
        self._run = track.run
        self._format_1 = format_1
        self._graph: Graph[Any] | None = None

    def begin(self, plan: DurablePlan) -> None:
        self._track.begin(plan)

    def returned(self) -> None:
        self._track.returned()

    def ends_run(self, error: Exception) -> bool:
        run = self._run
        paused = run.waiting.paused and getattr(error, "code", "") in ("RUN_PAUSED", "UNKNOWN_OUTCOME")
        return paused or error is run.error

    def for_cleanup(self, *, diverted: bool) -> Journal | None:
        run = self._run
        # A run that is finished, changed or another's has nothing to clean up: its journal refuses the steps.
        if run.error is not None or run.finished or self._track.frozen:
            return self
        if not all(track.stores_cleanups for track in self._track.lineage()):
            return None
        if run.waiting.paused:
            repeatable = False
        elif run.driver.stopping():
            # An error during a stop is tried again on a resume, which may then never come to this cleanup.
            on_stored_path = run.has_come_to(math.inf) and not run.during_stop and not run.has_gaps
            repeatable = not diverted and sys.exception() is None and on_stored_path
        else:
            repeatable = True
        run.has_gaps |= not repeatable
        return self if repeatable else None

    def round(self, graph: Graph[Any], number: int) -> GraphJournal:
        raise AssertionError("a loop is never inside a plan")

    def _recognise(self, what: str, value: object, *, opaque: bool) -> str:
        try:
            return recognise(what, value, opaque=opaque)
        except CheckpointError as error:
            raise self._run.abort(error) from None

    # Graphs

    def _shape_of(self, graph: Graph[Any]) -> str:
        if graph is not self._graph:  # loops and plans mostly run one graph again and again
            self._graph, self._shape = graph, shape_of(graph)
        return self._shape

    async def graph(
        self,
        graph: Graph[Any],
        input: Any,
        execute: Callable[[GraphJournal], Awaitable[Results]],
        *,
        cleanup: bool,
    ) -> Results:
        track, run = self._track, self._run
        given = self._recognise(f"The input of graph {graph.id!r}", input, opaque=False)
        request = Request(name=graph.id, description=[self._shape_of(graph), given], cleanup=cleanup)
        if track.strict and (plan := track.plan) is not None:
            look_alikes = track.replay.groups.look_alikes
            request.match = lambda keys: look_alikes.match_graph(keys, graph, input, plan.node_type)
        if self._format_1 is not None:
            self._format_1.adapt(track, request, graph, input)

        async def act(slot: Slot) -> Results:
            stored = StoredGraph(run, graph, slot.key, slot.activity, {"call": slot.key})
            if slot.final:
                return await self._show_again(stored, slot.entry, execute)
            stored.can_wait, stored.is_withdrawn = not cleanup, track.is_lost
            stored.notes_inputs = slot.unnamed and track.strict
            run.waiting.executing += 1
            try:
                results = await execute(stored)
            finally:
                run.waiting.executing -= 1
            slot.loose_ends = stored.has_loose_ends()
            return results

        return await track.call(request, act)

    async def _show_again(
        self, stored: StoredGraph, call: Entry, execute: Callable[[GraphJournal], Awaitable[Results]]
    ) -> Results:
        """Give a final outcome again. The graph runs on stored outputs, so records and streams see them."""
        stored.final = call
        # Shielded, because the first time this outcome came before any cancellation by the plan.
        with anyio.CancelScope(shield=True):
            try:
                results = await execute(stored)
            except Exception:
                if call["outcome"] != "raised" or self._run.error or self._run.driver.stopping():
                    raise
        if call["outcome"] == "raised":
            raise rebuild_error(call["error"])
        return results

    # Plans and branches

    async def plan(
        self,
        name: str,
        args: tuple[Any, ...],
        execute: Callable[[Journal], Awaitable[T]],
        *,
        strict: bool,
        hint: object,
    ) -> T:
        track = self._track
        given = self._recognise(f"An argument of the plan {name!r}", args, opaque=True)

        async def act(slot: Slot) -> T:
            inner = Track(track.replay, slot.key, track, slot, strict=strict)
            try:
                return await execute(PlanJournal(inner, self._format_1))
            finally:
                track.messages += inner.messages
                inner.close(slot)

        request = self._hinted(Request(kind="plan", name=name, description=[name, given]), hint)
        if self._format_1 is not None:
            return await self._format_1.plan(track, request, act, strict=strict, hint=hint)
        return await track.call(request, act)

    async def fork(
        self,
        method: str,
        given: object,
        execute: Callable[[ForkJournal], Awaitable[T]],
        *,
        winners: int | None,
        seconds: float,
    ) -> T:
        fields: Entry = {} if winners is None else {"needs": winners}
        if seconds < math.inf:
            fields["deadline"] = time.time() + seconds

        async def act(slot: Slot) -> T:
            fork = StoredFork(
                self._track, slot, partial(PlanJournal, format_1=self._format_1, plan_key=self.key)
            )
            try:
                return await execute(fork)
            finally:
                fork.close()

        described = (
            [given_to(item, look_inside=False) for item in given] if isinstance(given, list) else given
        )
        request = Request(kind=method, name=self._name(), description=[method, described], fields=fields)
        return await self._track.call(self._hinted(request, seconds), act)

    def _hinted(self, request: Request, hint: object) -> Request:
        """Let `hint` tell the call from look-alikes, where a task of the plan's own makes it."""
        if self._track.is_unnamed():
            look_alikes = self._track.replay.groups.look_alikes
            clues = [given_to(clue) for clue in clues_of(hint)]
            request.fields["hint"], request.first_clue = clues, clues[0]
            request.match = lambda keys: look_alikes.match_hint(keys, clues, request.name)
        return request

    def _name(self) -> str:
        return self._run.driver.name if self._track.plan is None else self._track.plan.name

    # Waiting

    async def _wait(
        self,
        kind: str,
        about: object,
        seconds: float | None,
        fields: Entry,
        act: Callable[[Slot], Awaitable[T]],
    ) -> T:
        async def stoppably(slot: Slot) -> T:
            if slot.entry.get("outcome") == "raised":
                raise rebuild_error(slot.entry["error"])
            if slot.final:
                return await act(slot)
            with self._track.stoppable():
                return await act(slot)

        request = Request(kind=kind, name=self._name(), description=[kind, about], fields=fields)
        return await self._track.call(self._hinted(request, seconds), stoppably)

    async def sleep(self, seconds: float) -> None:
        run = self._run

        async def act(slot: Slot) -> None:
            if slot.final:
                return
            until = postponed(
                slot.entry["until"], min(each.rival_answered_at for each in self._track.lineage())
            )
            if run.sleep_in_process:
                run.waiting.executing += 1
                try:
                    with anyio.move_on_after(until - time.time()):
                        await run.aborted.wait()
                finally:
                    run.waiting.executing -= 1
                run.check()
            while not run.sleep_in_process and until > time.time():
                await run.wait(Waiter(slot.activity, deadline=until))

        await self._wait(
            "sleep", None, seconds, {"until": min(time.time() + seconds, sys.float_info.max)}, act
        )

    async def ask(self, asking: Asking) -> Any:
        run, terms = self._run, terms_of(asking.type, asking.timeout)

        async def act(slot: Slot) -> Any:
            id = fingerprint([slot.key])
            if slot.final:
                return from_json(asking.type, run.entries.answers[id])
            if "asked" not in slot.entry:
                slot.entry = slot.entry | {"questions": {id: asking.content}, "asked": {id: terms}}
                run.put_call(slot.key, slot.entry)
            kept = slot.entry["asked"][id]
            while (answer := run.inbox.answer(id, asking, kept)) is None:
                ready, questions = (
                    partial(run.inbox.is_resolved, id, kept),
                    run.entries.open_questions(slot.entry),
                )
                await run.wait(
                    Waiter(slot.activity, ready, questions, deadline=kept.get("deadline", math.inf))
                )
            return answer[0]

        return await self._wait("ask", asking.content, asking.timeout, {}, act)

    async def receive(self, topic: str, type: Any, timeout: float | None) -> Any:
        run, track = self._run, self._track

        async def act(slot: Slot) -> Any:
            if slot.final:
                track.messages += [] if track.frozen else [slot.entry["message"]]
                return from_json(type, run.entries.messages[slot.entry["message"]]["value"])
            deadline = slot.entry.get("deadline", math.inf)
            while (id := run.inbox.next_message(topic, deadline)) is None:
                if deadline <= time.time():
                    raise too_late(f"message on {topic!r}")
                ready = partial(run.inbox.next_message, topic, deadline)
                await run.wait(Waiter(slot.activity, ready, topic=topic, deadline=deadline))
            run.inbox.use(id)
            try:
                value = from_json(type, run.entries.messages[id]["value"])
            except ContractError as error:
                # Or it would stand in the way of every later message.
                slot.entry = slot.entry | {"refused": [*slot.entry.get("refused", ()), id]}
                raise ContractError(f"Message {int(id)} on {topic!r} is passed over. {error}") from None
            slot.outcome["message"] = id
            track.messages.append(id)
            return value

        return await self._wait("receive", topic, timeout, {"topic": topic} | terms_of(type, timeout), act)

    # Notes

    def remember(self, name: str, value: JsonValue) -> None:
        run, id = self._run, f"{self.key}:{fingerprint(name)}"
        if run.entries.notes.get(id) != [value]:
            run.entries.notes[id] = [value]  # in a list, because the store takes `None` for a removal
            if not run.finished and run.error is None:
                run.put(f"note:{id}", [value])

    def recall(self, name: str, default: Any) -> Any:
        note = self._run.entries.notes.get(f"{self.key}:{fingerprint(name)}")
        return default if note is None else to_json(note[0])


class RootJournal(PlanJournal):
    """The journal of the call that was given the checkpoint. It may be a loop, whose rounds are no calls."""

    _round: StoredGraph | None = None
    _rounds = 0

    def __init__(self, track: Track, format_1: Format1 | None) -> None:
        super().__init__(track, format_1)
        steps = self._run.entries.steps.values()
        self._shapes = {step["round"]: step["shape"] for step in steps if "round" in step}
        self._last_round = max(self._shapes, default=0)

    def round(self, graph: Graph[Any], number: int) -> GraphJournal:
        shape = self._shape_of(graph)
        if self._shapes.get(number, shape) != shape:
            raise self._run.changed(
                f"round {number} ran a graph of another shape than {graph.id!r} has now", USE_OLD_CODE
            )
        marks = {"round": number, "shape": shape}
        self._round = StoredGraph(self._run, graph, f"{self.key}/{number}", self._track.activity, marks)
        self._round.built_on, self._rounds = number < self._last_round, number
        return self._round

    def finish(self) -> bool:
        """The call has returned. Say whether it has finished, and leaves no failure to try again."""
        run = self._run
        if self._last_round > self._rounds:
            raise run.changed(
                f"its loop has ended before round {self._last_round}, which is stored", USE_OLD_CODE
            )
        if not run.has_come_to(math.inf):
            raise run.changed(f"its plan has returned without {run.first_owed()}")
        if self._track.setbacks or (self._round is not None and self._round.has_loose_ends()):
            return False
        for setback in run.during_stop:
            run.make_final(setback)
        return True
