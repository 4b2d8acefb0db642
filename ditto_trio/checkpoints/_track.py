"""The calls of one function of a plan. On a resume it runs again from its top, and must make the same ones.

A *track* is such a function: a plan's own, or a branch's. A call is a graph, an inner plan, a fork or a wait.
It is known by its track, by its description (such as a graph's shape and input), and by how many just like it
came before. So nothing depends on the order in which tasks happen to run.

Invariants:

1. A stored call whose outcome is final is given that outcome again. One that has none yet is carried on.
   A call that is not stored waits until the resume has come to all that are: see `_open_run.py`.
2. An error, a cancellation or a failed result is final only once its own track makes another call. Until then
   it is a `Setback`, and a resume tries it again. A track that ends passes its setbacks to the one outside
   it.
3. A branch that lost a race before this resume is *frozen*. It is given its final outcomes again, so that it
   leaves the plan's variables as it did, and then waits to be cancelled. It runs no step, except those of a
   `plan.cleanup` that a crash cut off.
"""

import math
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import anyio
import anyio.lowlevel

from ditto_trio.contracts import RunStoppedError
from ditto_trio.runtime._durable import DurablePlan

from ._calls import Replay, Request, Slot
from ._contracts import CheckpointError
from ._entries import Entry
from ._open_run import Setback, name_of
from ._values import fingerprint
from ._waiting import Activity, Waiter

T = TypeVar("T")

_NO_LOCKS = "Branches must not wait for each other's locks or events. Use the concurrency= of plan.map."

CONTAINERS = frozenset({"plan", "gather", "map", "race", "first", "timeout"})


class Track:
    lost = False  # its fork is cancelling it now. On the next resume it is frozen
    stores_cleanups = True  # false if it was lost to a failure, after which a resume may let it go on
    closed_fork = False  # it is frozen, and had ended before, with all its cleanups
    rival_answered_at = math.inf  # these two are explained in `_overdue.py`
    overtaken: anyio.Event | None = None
    plan: DurablePlan | None = None
    _task: int | None = None

    def __init__(
        self,
        replay: Replay,
        key: str,
        outer: "Track | None",
        slot: Slot | None,
        *,
        strict: bool,
        frozen: bool = False,
    ) -> None:
        self.replay, self.run, self.key, self.outer, self.strict = replay, replay.run, key, outer, strict
        self.frozen: bool = frozen or (outer is not None and outer.frozen)
        self.optional: bool = not strict or (outer is not None and outer.optional)
        self.unnamed = slot is not None and slot.unnamed
        self.family = None if slot is None else (slot.family, key.partition("/")[2])
        self.activity = self.run.waiting.root if slot is None else Activity(slot.activity)
        self.setbacks: list[tuple[Setback, anyio.TaskInfo]] = []
        self.messages: list[str] = []  # those that it and the tracks inside it have received
        calls = self.run.entries.calls
        stored = [
            key
            for key in self.run.by_track.get(key, ())
            if calls[key].get("outcome") != "cancelled" and not calls[key].get("cleanup")
        ]
        self._finals = {
            key for key in stored if "outcome" in calls[key] or calls[key].get("kind") in CONTAINERS
        }
        self._expected = dict.fromkeys(stored if strict and not self.frozen else ())
        self._in_sequence = OrderedDict.fromkeys(key for key in self._expected if calls[key]["sequence"])
        for each in self._expected:
            self.run.owe(each)
        self._show_if_spent()

    def lineage(self) -> list["Track"]:
        tracks = [self]
        while (outer := tracks[-1].outer) is not None:
            tracks.append(outer)
        return tracks

    def is_lost(self) -> bool:
        return any(track.lost for track in self.lineage())

    def is_unnamed(self) -> bool:
        """Say whether the current task is one of the plan's own, or is inside a call that one has made."""
        return self.unnamed or not self._is_own_task()

    def _is_own_task(self) -> bool:
        return self._task in (None, anyio.get_current_task().id)

    def stoppable(self) -> AbstractContextManager[object]:
        return nullcontext() if self.plan is None else self.plan.stoppable()

    # The function's life

    def begin(self, plan: DurablePlan) -> None:
        self.plan, self._task = plan, anyio.get_current_task().id

    def returned(self) -> None:
        if self._expected and not self.run.waiting.pausing:
            missing = name_of(self.run.entries.calls[next(iter(self._expected))])
            raise self.run.changed(f"its plan has returned without {missing}")
        # A failed result that is only passed on is tried again, unless the function around goes on from it.
        for setback, _ in self.setbacks:
            if setback.final["outcome"] != "returned":
                self.run.make_final(setback)
        self.setbacks = [each for each in self.setbacks if each[0].final["outcome"] == "returned"]

    def close(self, slot: Slot) -> None:
        slot.setbacks += [setback for setback, _ in self.setbacks]
        if self.is_lost() or self.run.driver.stopping():
            for key in self._expected:
                self.run.pay(key)
        self.activity.close()

    def _show_if_spent(self) -> None:
        if self.frozen and not self._finals:
            self.activity.set_waiting(True)

    # One call

    async def call(self, request: Request, act: Callable[[Slot], Awaitable[T]]) -> T:
        activity = Activity(self.activity)
        try:
            slot = await self._arrive(request, activity)
            if slot.final:
                return await self._repeat(slot, act)
            return await (act(slot) if self.frozen and not request.cleanup else self._make(slot, act))
        finally:
            activity.close()

    async def _arrive(self, request: Request, activity: Activity) -> Slot:
        run, groups = self.run, self.replay.groups
        while run.waiting.pausing and not request.cleanup:
            with self.stoppable():
                await run.wait(Waiter(activity))
        if run.error is not None:
            raise run.error
        own = self._is_own_task()
        if not own:
            groups.in_use, run.waiting.sees_all_tasks = True, False
        description, lead = fingerprint([self.key, request.description]), groups.lead()
        slot = Slot("", {}, activity, self.unnamed or not own, None)
        if slot.unnamed:
            slot.family = self.family, fingerprint(request.description)
            self.replay.arrivals[slot.family] += request.kind in CONTAINERS
        if (key := await self._find(request, description, slot, own)) is not None:
            slot.key, slot.entry = key, run.entries.calls[key]
            self._visit(key, request)
            if slot.unnamed:
                groups.look_alikes.mark_task(slot.entry)
        elif self._in_sequence and own:
            await anyio.lowlevel.checkpoint_if_cancelled()
            raise self._out_of_order(request)

        if slot.entry.get("outcome") == "cancelled" and request.kind not in CONTAINERS:
            await self._await_cancellation(slot)
        elif slot.final or (key is not None and request.kind in CONTAINERS):
            return slot
        elif self.frozen:
            await self._freeze(request, slot)
        else:
            moment = slot.entry.get("ended", math.inf)
            await self.catch_up(activity, moment, stoppable=not request.cleanup, is_stored=key is not None)
            for track in self.lineage() if self.replay.due else ():
                if track.overtaken is not None and not request.cleanup:
                    await track.overtaken.wait()
        await anyio.lowlevel.checkpoint_if_cancelled()
        if key is None:
            self._store_new(request, description, slot, own, lead)
        return slot

    async def _find(self, request: Request, description: str, slot: Slot, own: bool) -> str | None:
        keys, look_alikes = self.replay.unvisited.get((description, own)), self.replay.groups.look_alikes
        if request.key or not keys:
            if keys is not None and not request.key:
                look_alikes.check_new(keys, request.name)
            return request.key
        if not slot.unnamed or request.match is None:
            key: str | None = next(iter(keys))
        elif (key := request.match(keys)) is None:
            calls = self.run.entries.calls
            near = [key for key in keys if calls[key].get("hint", [""])[0] == request.first_clue]
            with self.stoppable():
                key = await look_alikes.resolve_doubt(keys, request.name, self._is_alone, near)
        if key is not None:
            del keys[key]
        return key

    def _is_alone(self) -> bool:
        """Say whether no look-alike plan around this track could have been taken for another."""
        families = (track.family[0] for track in self.lineage() if track.family)
        return all(self.replay.arrivals[family] <= 1 for family in families)

    def _visit(self, key: str, request: Request) -> None:
        if key in self._in_sequence and key != next(iter(self._in_sequence)):
            raise self._out_of_order(request)
        self._in_sequence.pop(key, None)
        self._expected.pop(key, None)
        self._finals.discard(key)
        self._show_if_spent()
        self.run.pay(key)
        self.replay.groups.arrive(key)

    def _out_of_order(self, request: Request) -> CheckpointError:
        expected = self.run.entries.calls[next(iter(self._in_sequence))]
        same = "with the same items" if request.kind == "map" else "in the same shape and with the same input"
        how = f"its plan has come to {request.kind} {request.name!r}, and not to {name_of(expected)} {same}"
        return self.replay.groups.refuse(how) if self.unnamed else self.run.changed(how)

    async def catch_up(
        self, activity: Activity, moment: float = math.inf, *, stoppable: bool = True, is_stored: bool = False
    ) -> None:
        """Wait for the stored calls that began before `moment`: all, or those before an old error."""
        run, groups = self.run, self.replay.groups
        if not groups.in_replay and run.has_come_to(moment):
            return
        with self.stoppable() if stoppable else nullcontext():
            if groups.in_replay:
                await groups.catch_up(moment)
            while not run.has_come_to(moment):
                waiter, owed = Waiter(activity), len(run.owed)
                run.on_coming_to(moment, waiter.wake)
                # Only a branch that waits for another's lock lets this run out.
                with anyio.move_on_after(groups.patience) as patience:
                    await run.wait(waiter)
                if patience.cancelled_caught and owed == len(run.owed) and not run.waiting.executing:
                    if is_stored:
                        return
                    raise run.changed(f"a branch has not come to {run.first_owed()}", _NO_LOCKS)

    async def _freeze(self, request: Request, slot: Slot) -> None:
        if not request.cleanup:
            await self.block(slot.activity)
        if any(track.closed_fork for track in self.lineage()):
            raise CheckpointError("This cleanup of a branch that was given up is over.", code="RUN_CHANGED")

    async def block(self, activity: Activity) -> None:
        """Wait to be cancelled."""
        with self.stoppable():
            while True:
                await self.run.wait(Waiter(activity))

    async def _await_cancellation(self, slot: Slot) -> None:
        try:
            with self.stoppable():
                await self.replay.groups.await_cancellation(slot.entry)
        except anyio.get_cancelled_exc_class():
            await self.replay.groups.serve_again(slot.key, slot.entry)
            raise

    def _store_new(self, request: Request, description: str, slot: Slot, own: bool, lead: float) -> None:
        run = self.run
        if run.finished:
            raise run.changed(
                f"it finished without running {request.kind} {request.name!r} in this shape, with this input"
            )
        if (reason := run.driver.stopping()) in ("stopped", "shutdown") and not request.cleanup:
            # Nothing would run, and a resume may well not come this way.
            raise RunStoppedError(
                f"The {run.driver.kind} {run.driver.name!r} was stopped.", reason=str(reason)
            )
        self.go_on(cleanup=request.cleanup)
        run.alike[description] += 1
        slot.key = f"{description}.{run.alike[description]}"
        slot.entry = {
            "graph": request.name,
            "track": self.key,
            "sequence": self.key if own else None,
            "began": run.tick(),
            "lead": lead,
            **({} if request.kind == "graph" else {"kind": request.kind}),
            **({"cleanup": True} if request.cleanup else {}),
            **({"optional": True} if self.optional else {}),
            **request.fields,
        }
        if slot.unnamed:
            slot.entry["task"] = self.replay.groups.look_alikes.mark_task(slot.entry)
        run.put_call(slot.key, slot.entry)

    def go_on(self, *, cleanup: bool) -> None:
        self.replay.groups.go_on(self.setbacks, cleanup=cleanup)
        self.setbacks = []

    async def _make(self, slot: Slot, act: Callable[[Slot], Awaitable[T]]) -> T:
        run, groups, started_at = self.run, self.replay.groups, time.monotonic()
        try:
            result = await act(slot)
        except Exception as error:
            if not run.waiting.pausing and run.error is None:
                self._set_back(slot, {"outcome": "raised"} | await groups.serve(slot.entry), error)
                groups.served(slot.entry)
            raise
        except BaseException:
            if self.is_lost():  # its fork knows, and a replay stops here by itself
                self.adopt(slot.setbacks)
            else:
                lead = round(slot.entry["lead"] + time.monotonic() - started_at, 3)
                self._set_back(slot, {"outcome": "cancelled", "lead": lead, "ended": run.tick()}, None)
            raise
        outcome = {"outcome": "returned"} | await groups.serve(slot.entry)
        groups.served(slot.entry)
        if slot.loose_ends or slot.setbacks:
            self._set_back(slot, outcome, None)
        else:
            run.put_call(slot.key, slot.entry | slot.outcome | outcome)
        return result

    def _set_back(self, slot: Slot, outcome: Entry, error: Exception | None) -> None:
        # With the moment of its end, a resume knows which stored calls may have waited for this one.
        begun = slot.entry if outcome["outcome"] == "cancelled" else slot.entry | {"ended": outcome["ended"]}
        if begun is not slot.entry and not self.run.finished:
            self.run.put_call(slot.key, begun)
        setbacks = [*slot.setbacks, Setback(slot.key, begun, slot.entry | slot.outcome | outcome, error)]
        if outcome["outcome"] != "returned" and self.run.driver.stopping():
            self.run.during_stop += setbacks
        else:
            self.adopt(setbacks)

    def adopt(self, setbacks: list[Setback]) -> None:
        task = anyio.get_current_task()
        self.setbacks += [(setback, task) for setback in setbacks]

    async def _repeat(self, slot: Slot, act: Callable[[Slot], Awaitable[T]]) -> T:
        groups = self.replay.groups
        try:
            try:
                result = await act(slot)
            except Exception as error:
                await groups.serve_again(slot.key, slot.entry)
                groups.raised_again(slot.key, slot.entry, error)
                raise
            await groups.serve_again(slot.key, slot.entry)
            return result
        finally:
            self.adopt(slot.setbacks)
            groups.end_turn(slot.key)
