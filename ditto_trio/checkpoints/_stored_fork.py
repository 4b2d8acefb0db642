"""What is stored of one call of `gather`, `map`, `race`, `first` or `timeout`.

A winner or a timeout is final at once, together with every setback of the branches: a loser may undo its work
when it is cancelled, so it must never win later. A failure is a setback like any other.
"""

import math
import time
from collections.abc import Callable, Collection

import anyio

from ditto_trio._support.wakeup import Wakeup
from ditto_trio.runtime._durable import Journal, Verdict

from ._calls import Slot
from ._entries import is_loser
from ._overdue import Due, postponed
from ._track import Track
from ._waiting import Activity


class StoredFork:
    """The runtime's `ForkJournal`."""

    def __init__(self, outer: Track, slot: Slot, journal_of: Callable[[Track], Journal]) -> None:
        self._outer = outer
        self._run = outer.run
        self._slot = slot
        self._journal_of = journal_of
        self._due = due = outer.replay.due.get(slot.entry["began"]) or Due()
        self._turns = {index: anyio.Event() for index in due.timers}  # set once that sleeper has had its turn
        self.seconds_left = math.inf
        if "deadline" in slot.entry and not (self._is_decided() or slot.final or outer.frozen):
            deadline = postponed(slot.entry["deadline"], due.first_input())
            if deadline <= time.time():
                self.time_out()
            else:
                self.seconds_left, self._run.waiting.deadlines[self] = deadline - time.time(), deadline
        self._stored = stored = slot.entry
        self._tracks: dict[int, Track] = {}
        self._messages: dict[int, list[str]] = {}
        self._started = 0
        self._idle = Wakeup()
        slot.activity.on_idle = self._idle.notify
        self.verdict = Verdict(
            stored.get("winners", ()),
            stored.get("failed"),
            stored.get("started", 0),
            stored.get("timedOut", False),
            outer.replay.branches[slot.key],
        )
        # Until every stored branch has started, the replay has not caught up, and the fork is not idle.
        self._unstarted = self.verdict.stored > 0
        slot.activity.holds = self.verdict.timed_out or self._unstarted
        if self._unstarted and outer.strict and not outer.frozen:
            self._run.owe(slot.key)

    def _is_decided(self) -> bool:
        return is_loser(self._slot.entry, -1)

    def begin(self, index: int) -> Journal:
        outer, stored = self._outer, self._stored
        given_up = is_loser(stored, index) or index in stored.get("cut", ())
        track = Track(
            outer.replay, f"{self._slot.key}/{index}", outer, self._slot, strict=outer.strict, frozen=given_up
        )
        track.closed_fork = given_up and ("outcome" in stored or stored.get("closed", False))
        track.rival_answered_at = self._due.first_input(besides=index)
        if (overtaker := self._due.overtaker_of(index)) is not None:
            track.overtaken = self._turns[overtaker]
        if index in self._turns and self._due.overtaker_of(index) is None:
            track.activity.on_idle = self._turns[index].set
        elif index in self._turns:  # or two branches could wait for each other
            self._turns[index].set()
        self._tracks[index], self._started = track, index + 1
        if self._started == self.verdict.stored:
            self._end_replay(holds=self.verdict.timed_out)
        return self._journal_of(track)

    def _end_replay(self, *, holds: bool) -> None:
        if self._unstarted:
            self._unstarted = False
            self._run.pay(self._slot.key)
        self._slot.activity.holds = holds
        self._slot.activity.count()

    def end(self, index: int) -> None:
        track = self._tracks.pop(index)
        if index in self._turns:
            self._turns[index].set()
        if track.messages:
            self._messages[index] = track.messages
        track.close(self._slot)

    async def catch_up(self, index: int | None) -> None:
        track = self._outer if index is None else self._tracks[index]
        activity = Activity(None if index is None else track.activity)
        try:
            await (track.block(activity) if track.frozen else track.catch_up(activity))
            self._run.check()
        finally:
            activity.close()

    def win(self, index: int) -> None:
        track = self._tracks[index]
        for setback, _ in track.setbacks:
            self._run.make_final(setback)
        track.setbacks = []
        self._decide(winners=[*self._slot.entry.get("winners", ()), index])

    def time_out(self) -> None:
        self._decide(timedOut=True)

    def _decide(self, **decision: object) -> None:
        self._slot.entry = self._slot.entry | decision
        self._run.put_call(self._slot.key, self._slot.entry)
        self._finalise_if_decided()

    def _finalise_if_decided(self) -> None:
        if self._is_decided():
            for setback in self._slot.setbacks:
                self._run.make_final(setback)
            self._slot.setbacks = []

    def fail(self, index: int) -> None:
        if not self._is_decided():
            self._slot.outcome |= {"failed": index, "started": self._started}

    def conclude(self) -> None:
        self._run.waiting.deadlines.pop(self, None)
        self._end_replay(holds=True)

    async def drain(self) -> None:
        while not (self._slot.activity.idle or self._run.waiting.paused_unseen):
            await self._idle.wait()

    def give_up(self, indexes: Collection[int]) -> None:
        for index in indexes:
            self._tracks[index].lost = True
            self._tracks[index].stores_cleanups = self._is_decided()
        if indexes and "failed" in self._slot.outcome:
            self._slot.outcome["cut"] = sorted(indexes)

    def diverged(self) -> Exception:
        return self._run.changed(
            f"the branches of its {self._stored['kind']} have not ended as they first did"
        )

    def close(self) -> None:
        """Every branch has ended."""
        self.conclude()
        for index in list(self._tracks):  # those whose task was cancelled before it began
            self.end(index)
        self._finalise_if_decided()
        for index, messages in self._messages.items():
            if is_loser(self._slot.entry, index):
                self._run.inbox.give_back(messages)
                self._run.waiting.wake()
            else:
                self._outer.messages += messages
        if self._slot.entry.get("timedOut") and not self._slot.entry.get("closed") and not self._slot.final:
            self._decide(closed=True)
