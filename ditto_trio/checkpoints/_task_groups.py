"""Replaying a plan that opens task groups, or cancel scopes, of its own. No other plan needs this file.

The branches of `plan.gather` and its kin have names, and such tasks have none. So their calls are recognised
by what they look like, and the plan is led down its old path by the order in which it is given their
outcomes.

Invariants:

1. Outcomes reach the plan one at a time, and stored ones in the order they first did.
2. Look-alike graphs are told apart by what their steps were given, and look-alike plans by their `hint`.
   Those that were given the same are interchangeable. What cannot be told apart is refused.
3. Nothing shows whether a task will still come to its call. A replay that has stood still for `PATIENCE`
   seconds longer than the plan first took has diverged.
4. When a task raises, others may make calls before its error has left the plan. They did not deal with that
   error. So if it ends the run, it is tried again on the next resume.
"""

import math
import time
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, TypeAlias

import anyio
import anyio.lowlevel

from ditto_trio.contracts import ContractError, NodeType, from_json
from ditto_trio.runtime import Graph, StepSpec
from ditto_trio.runtime._durable import step_key

from ._contracts import CheckpointError
from ._entries import Entry
from ._open_run import ADVICE, OpenRun, Setback
from ._values import given_to

Declared: TypeAlias = Callable[[str], NodeType[Any, Any]]

PATIENCE = 5.0
_FIRST_POLL, _LAST_POLL = 0.05, 0.8
_TURNS_TO_SETTLE = 30  # for an outcome to get out of nested task groups before the next one is given
_LATE_PATIENCE = 1.0
_UNCAUGHT_KEPT = 64

_ADVICE = (
    f"{ADVICE} Tasks of a plan's own cannot always be told apart on a resume: "
    "use plan.gather, plan.map, plan.race, plan.first or plan.timeout."
)

# When this task, or the one that spawned it, was last given an outcome.
_last_served: ContextVar[float] = ContextVar("ditto_trio.last_served", default=0.0)


class TaskGroups:
    def __init__(self, run: OpenRun) -> None:
        self._run = run
        calls = run.entries.calls
        self.in_replay = any(
            call["sequence"] is None or "track" not in call or call.get("outcome") == "cancelled"
            for call in calls.values()
        )
        self.in_use = self.in_replay  # also set once such a task makes a call
        # A call that the plan cancelled may be cancelled sooner this time, before it is even made.
        certain = {
            key: call
            for key, call in (calls.items() if self.in_replay else ())
            if call.get("outcome") != "cancelled" and not call.get("optional")
            if "outcome" in call or not run.entries.is_given_up(call)
        }
        ended = sorted((call["ended"], key) for key, call in certain.items() if "outcome" in call)
        self._turns = OrderedDict((key, anyio.Event()) for _, key in ended)
        self._starts = deque(sorted((call["began"], key) for key, call in certain.items()))
        self._first_end = ended[0][0] if ended else math.inf
        unfinished = (call for call in certain.values() if "outcome" not in call and "kind" not in call)
        self._first_open = min((call["began"] for call in unfinished), default=math.inf)
        self._arrived: set[str] = set()
        self._all_served = anyio.Event()
        self._serving = anyio.Lock(fast_acquire=True)
        self._latest_end: float = 0
        self._latest_start = 0  # of the calls that were not just cancelled
        self._progress = 0
        self._opened_at = time.monotonic()
        self._longest_lead = max((float(call["lead"]) for call in calls.values()), default=0)
        self._uncaught: deque[tuple[Setback, anyio.TaskInfo]] = deque(maxlen=_UNCAUGHT_KEPT)
        self._passed_by: list[Setback] = []
        self.look_alikes = LookAlikes(run, self)
        self._advance()

    def lead(self) -> float:
        """Give how long the plan has taken to come to this call."""
        return round(time.monotonic() - max(_last_served.get(), self._opened_at), 3)

    @property
    def patience(self) -> float:
        return PATIENCE + self._longest_lead

    def refuse(self, how: str) -> CheckpointError:
        return self._run.changed(how, _ADVICE)

    # Waiting

    async def wait(
        self,
        done: Callable[[], object],
        event: anyio.Event | None = None,
        *,
        shield: bool = False,
        patience: float = math.inf,
    ) -> bool:
        """Wait until `done()`, or until the run stops. Give false if the patience runs out first."""
        run, progress, still, poll = self._run, self._progress, 0.0, _FIRST_POLL
        while not done():
            if run.driver.stopping() and shield:
                break
            run.check()
            if still > min(patience, self.patience):
                return False
            with anyio.move_on_after(poll, shield=shield):
                await (anyio.sleep_forever() if event is None else event.wait())
            # Polls are counted, not time, so that a process that has stalled does not lose its patience.
            moving = progress != self._progress or run.waiting.executing
            progress, still = self._progress, 0.0 if moving else still + poll
            poll = poll if event is None else min(poll * 2, _LAST_POLL)
        return True

    async def catch_up(self, moment: float) -> None:
        run = self._run
        while not run.has_come_to(moment) or (moment == math.inf and self._turns):
            event = self._all_served
            if not run.has_come_to(moment):
                run.on_coming_to(moment, (event := anyio.Event()).set)
            if not await self.wait(event.is_set, event):
                raise self.refuse(f"its plan has come to a new call without coming to {run.first_owed()}")

    async def await_cancellation(self, call: Entry) -> None:
        """Hold a call that the plan had cancelled, until it does so again."""
        await self.wait(bool)
        raise self.refuse(f"its plan had cancelled {call['graph']!r}, and this time it has not")

    # The order of outcomes

    def arrive(self, key: str) -> None:
        if self.in_replay:
            self._arrived.add(key)
            self._advance()

    def _advance(self) -> None:
        self._progress += 1
        while self._starts and self._starts[0][1] in self._arrived:
            self._starts.popleft()
        if not self._turns:
            return self._all_served.set()
        key, turn = next(iter(self._turns.items()))
        # An outcome also waits for the calls that began before it, or it might keep them from starting.
        if not self._starts or self._starts[0][0] > self._run.entries.calls[key]["ended"]:
            turn.set()

    def _next_stored_moment(self) -> float:
        ends = self._run.entries.calls[next(iter(self._turns))]["ended"] if self._turns else math.inf
        return float(min(ends, self._starts[0][0] if self._starts else math.inf))

    async def serve_again(self, key: str, call: Entry) -> None:
        """Wait for the turn of a stored outcome. The plan got it the first time, so it cannot cancel this."""
        if (turn := self._turns.get(key)) is not None:
            if not await self.wait(turn.is_set, turn, shield=True):
                raise self.refuse(f"its plan has come to {call['graph']!r}, and not to what ended before it")
            # It came after a cancellation. If a call from before is being tried again, that may not recur.
            if call.get("late") and self._first_end < call["ended"] < self._first_open:
                await self.wait(_is_cancelled, shield=True, patience=_LATE_PATIENCE)
            await self._keep_distance(call)
            self._latest_end = call["ended"]
        elif call["outcome"] == "cancelled":  # it may have been slow to stop, and been overtaken meanwhile
            await self.wait(lambda: self._next_stored_moment() > call["ended"], shield=True)
            await self._keep_distance(call)
        self.served(call)

    def end_turn(self, key: str) -> None:
        if self._turns.pop(key, None) is not None:
            self._advance()

    async def serve(self, call: Entry) -> Entry:
        """Wait for the turn of a new outcome, and give what to store of that."""
        if not self.in_use:
            return {"ended": self._run.tick()}
        with anyio.CancelScope(shield=True):
            await self._serving.acquire()
        try:
            await self._keep_distance(call)
        finally:
            self._serving.release()
        # A call that is tried again may end before stored ones that wait for it. It then gets a number
        # between theirs and the last one served, so that the next resume keeps this order.
        following = self._next_stored_moment()
        self._latest_end = self._run.tick() if following == math.inf else (self._latest_end + following) / 2
        return {"ended": self._latest_end} | ({"late": True} if _is_cancelled() else {})

    async def _keep_distance(self, call: Entry) -> None:
        if call["began"] < self._latest_end:
            for _ in range(_TURNS_TO_SETTLE):
                await anyio.lowlevel.cancel_shielded_checkpoint()

    def served(self, call: Entry) -> None:
        _last_served.set(time.monotonic())
        self._latest_start = max(self._latest_start, call["began"])

    # Errors that nobody catches

    def go_on(self, setbacks: list[tuple[Setback, anyio.TaskInfo]], *, cleanup: bool) -> None:
        """A call is about to be stored, which makes the earlier setbacks of its function final."""
        me = anyio.get_current_task().id

        def is_unwinding(task: anyio.TaskInfo) -> bool:
            return not cleanup and task.id != me and _is_alive(task)

        for setback, task in [each for each in self._uncaught if not is_unwinding(each[1])]:
            self._uncaught.remove((setback, task))
            self._run.make_final(setback)
        for setback, task in setbacks:
            if task.id != me:
                self._passed_by.append(setback)
            if setback.error is not None and is_unwinding(task):
                self._uncaught.append((setback, task))
                self._run.make_final(setback, unwinding=True)
            else:
                self._run.make_final(setback)

    def raised_again(self, key: str, call: Entry, error: Exception) -> None:
        if call.get("unwinding"):
            final = {name: value for name, value in call.items() if name != "unwinding"}
            begun = {name: value for name, value in final.items() if name not in ("outcome", "error", "late")}
            self._passed_by.append(Setback(key, begun, final, error))
            self._uncaught.append((self._passed_by[-1], anyio.get_current_task()))

    def fail(self, error: BaseException) -> None:
        """The run has raised. If that is a graph's error which nothing was built on, make it open again."""
        uncaught = {setback.key for setback, _ in self._uncaught}
        for at, setback in enumerate(self._passed_by):
            unused = setback.key in uncaught or setback.final["ended"] > self._latest_start
            if unused and _holds(error, setback.error):
                for later in self._passed_by[at:]:
                    self._run.put_call(later.key, later.begun)
                return


class LookAlikes:
    """Picks the stored call that a task of the plan's own means, among those with its description."""

    def __init__(self, run: OpenRun, groups: TaskGroups) -> None:
        self._run = run
        self._groups = groups
        self._doubters: Counter[Hashable] = Counter()
        self._by_root: dict[int, dict[tuple[str, str | None] | None, list[str]]] = {}
        self._claims: dict[Hashable, tuple[anyio.TaskInfo, Hashable]] = {}
        self._marks: dict[int, int] = {}

    def mark_task(self, call: Entry) -> int:
        """Give a number for the current task: its old one, if `call` is stored."""
        return self._marks.setdefault(anyio.get_current_task().id, int(call.get("task") or call["began"]))

    def match_graph(
        self, keys: Collection[str], graph: Graph[Any], input: Any, declared: Declared
    ) -> str | None:
        """Give the stored look-alike with the most steps, all of which were given what these would be."""
        steps = self._run.entries.steps
        roots = {spec.id: _bound(spec, input, {}) for spec in graph.steps if not spec.needs}
        if (index := self._by_root.get(id(keys))) is None:
            index = self._by_root[id(keys)] = defaultdict(list)
            for key in reversed(list(keys)):
                stored = ((name, steps.get(step_key(key, name), {})) for name in roots)
                index[next(((name, each["given"]) for name, each in stored if "given" in each), None)].append(
                    key
                )
        has_closures = any(spec.handler for spec in graph.steps)
        best: list[str] = []
        most: list[str] = []
        for root in (*roots.items(), None):
            candidates = index.get(root, [])
            while candidates and candidates[-1] not in keys:
                candidates.pop()
            for key in reversed(candidates) if root or not best else ():
                if key in keys and (given := self._compare(key, graph, input, declared)) is not None:
                    if not best or len(given) > len(most):
                        best, most = [], given
                    best += [key] if given == most else []
                    if root is None or (
                        len(given) == len(graph.steps) and not (has_closures or _is_partial(given))
                    ):
                        break
        if most and (has_closures or _is_partial(most)):
            return self._only(best, (id(keys), *most), graph.id)
        return best[0] if best else None

    def _compare(self, key: str, graph: Graph[Any], input: Any, declared: Declared) -> list[str] | None:
        """Give the fingerprints of what a stored graph's steps were given, if these would get the same."""
        pairs = [
            (step["given"], now)
            for step, now in self._dry_run(key, graph, input, declared)
            if "given" in step
        ]
        return [then for then, _ in pairs] if all(then == now for then, now in pairs) else None

    def _dry_run(
        self, key: str, graph: Graph[Any], input: Any, declared: Declared
    ) -> Iterator[tuple[Entry, str | None]]:
        """Give each stored step of a graph, with what its `bind` would give now."""
        outputs: dict[str, Any] = {}
        for spec in graph.steps:
            if step := self._run.entries.steps.get(step_key(key, spec.id)):
                yield step, _bound(spec, input, {name: outputs.get(name) for name in spec.needs})
                type = declared(spec.node.name).output if spec.node.output is Any else spec.node.output
                with suppress(KeyError, ContractError):  # restoring it will say what is wrong
                    outputs[spec.id] = from_json(type, step["output"])

    def check_twins(
        self, likeness: Hashable, key: str, graph: Graph[Any], input: Any, declared: Declared
    ) -> None:
        """Format 1 did not store what steps were given, so its look-alikes must all be interchangeable."""
        given = tuple(now or "" for _, now in self._dry_run(key, graph, input, declared))
        self._claim(likeness, anyio.get_current_task().id if _is_partial(given) else given, graph.id)

    def match_hint(self, keys: Collection[str], clues: list[str], name: str) -> str | None:
        found = (key for key in keys if self._run.entries.calls[key].get("hint") == clues)
        return self._only(list(found), (id(keys), *clues), name) if _is_partial(clues) else next(found, None)

    def _only(self, found: list[str], likeness: Hashable, name: str) -> str | None:
        """Pick among calls that match as far as they are data, which is safe only if one task made them."""
        calls, mine = self._run.entries.calls, self._marks.get(anyio.get_current_task().id)
        if own := [key for key in found if calls[key].get("task") == mine]:
            return own[0]
        if len({calls[key].get("task") for key in found}) > 1:
            raise self._cannot_tell(name)
        if found:
            self._claim(likeness, anyio.get_current_task().id, name)
        return found[0] if found else None

    def _claim(self, likeness: Hashable, difference: Hashable, name: str) -> None:
        """Refuse a call if another task, which is still running, has made one like it with a `difference`."""
        me = anyio.get_current_task()
        other, theirs = self._claims.get(likeness, (me, difference))
        if other.id == me.id or not _is_alive(other):
            self._claims[likeness] = me, difference
        elif theirs != difference:
            raise self._cannot_tell(name)

    def check_new(self, keys: Collection[str], name: str) -> None:
        """A call has no stored look-alike left. Another task may have taken its own for want of data."""
        me = anyio.get_current_task().id
        for likeness, (other, _) in self._claims.items():
            if (
                isinstance(likeness, tuple)
                and likeness[0] == id(keys)
                and other.id != me
                and _is_alive(other)
            ):
                raise self._cannot_tell(name)

    async def resolve_doubt(
        self, keys: Collection[str], name: str, is_alone: Callable[[], bool], near: Collection[str] = ()
    ) -> str | None:
        """A call matches none of its stored look-alikes. It is new if others come for those.

        If nobody does, and nothing else could be meant, it is the stored one with a changed `bind` or `hint`.
        `near` are those that match in part, and narrow down what could be meant.
        """
        calls, group = self._run.entries.calls, (id(keys), *near)

        def unclaimed() -> Iterator[str]:
            return (key for key in keys if calls.get(key, {}).get("outcome") != "cancelled")

        self._doubters[group] += 1
        try:
            if await self._groups.wait(lambda: next(unclaimed(), None) is None):
                return None
            meant = [key for key in unclaimed() if key in near or not near]
            if len(meant) == self._doubters[group] == 1 and is_alone():
                return meant[0]
        finally:
            self._doubters[group] -= 1
        raise self._cannot_tell(name)

    def _cannot_tell(self, name: str) -> CheckpointError:
        return self._groups.refuse(f"it cannot tell which of its stored look-alikes {name!r} is")


def _is_partial(fingerprints: Iterable[str]) -> bool:
    return any(each.startswith("?") for each in fingerprints)


def _bound(spec: StepSpec, input: Any, outputs: dict[str, Any]) -> str | None:
    try:
        skipped = spec.when is not None and not spec.when(input, outputs)
        return None if skipped else given_to(spec.bind(input, outputs))
    except Exception:  # running the graph will raise it
        return None


def _is_cancelled() -> bool:
    return anyio.current_effective_deadline() == -math.inf


def _is_alive(task: anyio.TaskInfo) -> bool:
    return getattr(task.coro, "cr_frame", None) is not None


def _holds(raised: BaseException, error: BaseException | None) -> bool:
    members = raised.exceptions if isinstance(raised, BaseExceptionGroup) else ()
    return raised is error or any(_holds(member, error) for member in members)
