"""Knowing when a run can do nothing but wait, and pausing it then.

The functions of a plan and the calls that they have open form a tree of `Activity`s. One with children is
idle when all of them are, and one without is idle while it waits.

Invariants:

1. A `Waiter` is a call that needs an answer, a message or a time. It holds up no other call, and counts as
   busy again from the instant it is woken.
2. Before it pauses, the run looks at the store once more for answers. It pauses only if it was idle both
   before and after, as a question that was asked during that look may have an answer too.
3. Once it has paused, every waiter and every later call raises `RunPausedError` or `UnknownOutcomeError`.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import anyio
from anyio.abc import TaskGroup

from ditto_trio._support.wakeup import Wakeup

from ._contracts import CheckpointError, Question, RunPausedError, StoredStep, UnknownOutcomeError
from ._inbox import Inbox

_POLL = 0.25  # seconds between looks at the store, while some branches wait and others work
_NAMES_SHOWN = 10


class Activity:
    """A function or a call.

    A fork that is about to cancel its waiting branches sets `holds`, which keeps them from pausing the run.
    """

    __slots__ = ("_busy", "_children", "_parent", "_shown_idle", "holds", "on_idle", "waiting")

    def __init__(self, parent: "Activity | None") -> None:
        self.waiting = self.holds = self._shown_idle = False
        self.on_idle: Callable[[], None] | None = None
        self._children = self._busy = 0
        self._parent = parent
        if parent is not None:
            parent.count(1, 1)

    @property
    def idle(self) -> bool:
        return not self._busy if self._children else self.waiting

    def set_waiting(self, waiting: bool) -> None:
        self.waiting = waiting
        self.count()

    def close(self) -> None:
        parent, self._parent = self._parent, None
        if parent is not None:
            parent.count(-1, 0 if self._shown_idle else -1)

    def count(self, children: int = 0, busy: int = 0) -> None:
        """Add to the numbers of children and of busy ones, and pass on upwards any change in being idle."""
        self._children += children
        self._busy += busy
        if (idle := self.idle) and self.on_idle is not None:
            self.on_idle()
        if (shown := idle and not self.holds) != self._shown_idle:
            self._shown_idle = shown
            if self._parent is not None:
                self._parent.count(0, -1 if shown else 1)


@dataclass(slots=True, eq=False)
class Waiter:
    """A call that cannot go on. With no reason, topic or deadline, it waits for the replay."""

    activity: Activity
    ready: Callable[[], object] = bool
    reasons: Sequence[Question | StoredStep] = ()
    topic: str | None = None
    deadline: float = math.inf  # in seconds since the epoch
    woken: anyio.Event = field(default_factory=anyio.Event)

    def wake(self) -> None:
        if not self.woken.is_set():
            self.activity.set_waiting(False)
            self.woken.set()


class Waiting:
    """The waiters of one open run."""

    def __init__(self, run_id: str, inbox: Inbox, group: TaskGroup, stuck: Callable[[], object]) -> None:
        self.root = Activity(None)
        self.pausing = False  # no new call may start
        self.paused = False  # and the waiters have been told
        self.paused_unseen = False  # though some function still looked busy
        self.deadlines: dict[object, float] = {}  # of the timeouts that are in progress
        self.remark = ""
        self.executing = 0  # graphs whose steps may be running, and sleeps in this process
        self.sees_all_tasks = True  # false once the plan has tasks of its own
        self._run_id = run_id
        self._inbox = inbox
        self._group = group
        self._stuck = stuck
        self._waiters: dict[Waiter, None] = {}
        self._at_pause: list[Waiter] = []
        self._wake_at = math.inf
        self._looking, self._looked_at = anyio.Lock(), 0.0
        self._attention = Wakeup()
        self._watcher: anyio.CancelScope | None = None
        self.root.on_idle = self._attention.notify

    async def wait(self, waiter: Waiter) -> None:
        """Return once the waiter has been woken or its deadline has passed. The caller checks `paused`."""
        if self.paused:
            return
        if self._watcher is None:
            self._watcher = anyio.CancelScope()
            self._group.start_soon(self._watch, self._watcher, name=f"answers for {self._run_id}")
        self._waiters[waiter] = None
        waiter.activity.set_waiting(True)
        try:
            with anyio.move_on_after(waiter.deadline - time.time()):
                await waiter.woken.wait()
        finally:
            del self._waiters[waiter]
            timed_out = not waiter.woken.is_set()
            waiter.wake()
        if timed_out and (waiter.reasons or waiter.topic):
            await self._look(since=waiter.deadline)  # an answer that the store took in time must count

    def insist(self, waiter: Waiter) -> None:
        """Pause the run for a call that cannot wait, as soon as the others have ended or wait too."""
        self.pausing = True
        self._at_pause.append(waiter)

    def wake(self, *, everyone: bool = False) -> None:
        for waiter in self._waiters:
            if everyone or waiter.ready():
                waiter.wake()

    def close(self) -> None:
        if self._watcher is not None:
            self._watcher.cancel()

    async def _look(self, since: float = math.inf) -> None:
        """Read the store, unless somebody has begun to do so `since` that time."""
        async with self._looking:
            if self._looked_at < since:
                began = time.time()
                if await self._inbox.refresh():
                    self.wake()
                self._looked_at = began

    async def _watch(self, scope: anyio.CancelScope) -> None:
        with scope:
            while not self.paused:
                if not self.root.idle:
                    with anyio.move_on_after(_POLL):
                        await self._attention.wait()
                was_idle = self._is_idle()
                if any(waiter.reasons or waiter.topic for waiter in self._waiters):
                    await self._look()
                # The task that made the root idle may be about to go on, or to cancel a waiter.
                await anyio.sleep(0.001)
                if was_idle and self._is_idle():
                    self._pause()

    def _is_idle(self) -> bool:
        if self.root.idle or self.sees_all_tasks or self.executing:
            return self.root.idle
        # A function that looks busy may only be waiting for one of the plan's own tasks.
        return any(w.reasons or w.topic for w in self._waiters) and not any(
            w.woken.is_set() for w in self._waiters
        )

    def _pause(self) -> None:
        self._wake_at = min([math.inf, *self.deadlines.values(), *(w.deadline for w in self._waiters)])
        if self._wake_at <= time.time():
            return
        outside = [w for w in self._waiters if w.reasons or w.topic or w.deadline < math.inf]
        if outside or self.pausing:
            self._at_pause += outside
            self.pausing = self.paused = True
            self.paused_unseen = not self.root.idle
        else:
            self._stuck()
        self.wake(everyone=True)

    def error(self) -> CheckpointError:
        reasons = [reason for waiter in self._at_pause for reason in waiter.reasons]
        remark = f"{self.remark} {self._inbox.remark}".strip()
        if unknown := [reason for reason in reasons if isinstance(reason, StoredStep)]:
            return UnknownOutcomeError(
                f"Run {self._run_id!r} cannot tell whether these had their effect: {_names(unknown)}. "
                f"Find out, then settle or retry each, and call again. {remark}".rstrip(),
                steps=unknown,
            )
        questions = [reason for reason in reasons if isinstance(reason, Question)]
        topics = sorted({waiter.topic for waiter in self._at_pause if waiter.topic})
        wants = [f"answers to {_names(questions)}"] if questions else []
        wants += [f"a message on {', '.join(map(repr, topics[:_NAMES_SHOWN]))}"] if topics else []
        advice = "Answer, and call again." if wants else "Call again then."
        return RunPausedError(
            f"Run {self._run_id!r} waits for {' and '.join(wants) or 'its time'}. {advice} {remark}".rstrip(),
            questions=questions,
            topics=topics,
            wake_at=None if self._wake_at == math.inf else self._wake_at,
        )


def _names(waits: Sequence[Question | StoredStep]) -> str:
    names = [f"step {w.step_id!r} of graph {w.graph_id!r} (id {w.id})" for w in waits[:_NAMES_SHOWN]]
    more = len(waits) - _NAMES_SHOWN
    return ", ".join(names) + (f" and {more} more" if more > 0 else "")
