"""Resuming a run that format 1 began.

That format stored graphs only. So in such a run a nested plan has no entry, and is known by the order in
which its look-alikes start. It also knew a ReAct flow by its whole request, and the flow's graphs by its
whole history, neither of which a later release can reproduce. So a flow is found by either of the two, which
its `hint` holds, and its graphs by their order.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, TypeVar

from ditto_trio.contracts import ContractError
from ditto_trio.runtime import Graph
from ditto_trio.runtime._durable import step_key

from ._calls import Request, Slot
from ._entries import Entries, Entry
from ._open_run import OpenRun
from ._track import Track
from ._values import clues_of, fingerprint, shape_of
from ._waiting import Activity

T = TypeVar("T")

_FLOW = "react"
_FIRST_GRAPH = Graph[Any]("react.sample").node("sample", "INFER.REASONING.SAMPLE", [], lambda *_: None)


class Format1:
    def __init__(self, run: OpenRun) -> None:
        self._run = run
        self._plans: Counter[str] = Counter()
        self._furthest: dict[Hashable, str | None] = {}
        self._flows: list[str] = []  # the keys of those that nobody has come for, oldest first
        self._graphs: dict[tuple[str, str], deque[str]] = defaultdict(deque)  # of flows, by track and id
        for track, keys in run.by_track.items():
            old = [key for key in keys if "track" not in run.entries.calls[key]]
            if track is not None and old and run.entries.calls[old[0]]["graph"] == _FIRST_GRAPH.id:
                self._flows.append(track)
                for key in old:
                    self._graphs[track, run.entries.calls[key]["graph"]].append(key)

    def adapt(self, track: Track, request: Request, graph: Graph[Any], input: Any) -> None:
        if not track.strict and (keys := self._graphs.get((track.key, graph.id))):
            request.key = keys.popleft()
        elif track.strict and track.is_unnamed() and track.plan is not None:
            likeness = track.family, *request.description
            if likeness not in self._furthest:
                self._furthest[likeness] = self._furthest_twin(
                    fingerprint([track.key, request.description]), graph
                )
            if key := self._furthest[likeness]:
                track.replay.groups.look_alikes.check_twins(likeness, key, graph, input, track.plan.node_type)

    def _furthest_twin(self, description: str, graph: Graph[Any]) -> str | None:
        """Give the old graph of this description that has the most stored steps."""
        entries = self._run.entries
        keys = (f"{description}.{number + 1}" for number in range(self._run.alike[description]))
        old = [key for key in keys if key in entries.calls and "track" not in entries.calls[key]]
        return max(
            old, key=lambda key: sum(step_key(key, s.id) in entries.steps for s in graph.steps), default=None
        )

    async def plan(
        self,
        track: Track,
        request: Request,
        act: Callable[[Slot], Awaitable[T]],
        *,
        strict: bool,
        hint: object,
    ) -> T:
        description = fingerprint([track.key, request.description])
        key = await self._old_flow(track, hint) if request.name == _FLOW and not strict else None
        if key is None:
            self._plans[description] += 1
            key = f"{description}.{self._plans[description]}"
        family = track.family, fingerprint(request.description)
        track.replay.arrivals[family] += track.is_unnamed()
        slot = Slot(key, {}, Activity(track.activity), track.is_unnamed(), family)
        # With no entry of its own, it is the plan's first new graph that makes earlier errors final.
        if self._run.has_come_to(float("inf")) and not self._run.driver.stopping():
            track.go_on(cleanup=False)
        try:
            return await act(slot)
        finally:
            track.adopt(slot.setbacks)
            slot.activity.close()

    async def _old_flow(self, track: Track, hint: object) -> str | None:
        flows, (history, *rest) = self._flows, clues_of(hint)
        request = fingerprint([track.key, [_FLOW, _old_fingerprint(rest[0] if rest else None)]])
        same_history = [key for key in flows if _began_with(key, history, self._run.entries)]
        same_request = [key for key in flows if key.startswith(request)]
        key = next((key for key in same_history if key in same_request), None)
        if flows and not track.is_unnamed():
            key = flows[0]
            if key not in (*same_history, *same_request):
                raise self._run.changed("a flow of its plan was begun with another prompt")
        elif flows and key is None:
            look_alikes, near = track.replay.groups.look_alikes, same_history or same_request
            with track.stoppable():
                key = await look_alikes.resolve_doubt(flows, _FLOW, lambda: True, near)
        if key is not None:
            flows.remove(key)
        return key


def is_same_flow(header: Entry, hint: object, entries: Entries) -> bool:
    """Say whether a flow that is a whole run has its old request, or else its old history and prompt."""
    if hint is None:
        return False
    history, *rest = clues_of(hint)
    same_request = bool(rest) and _old_fingerprint(rest[0]) == header["input"]
    return same_request or not entries.calls or _began_with(header["seed"], history, entries)


def _began_with(flow: str, history: object, entries: Entries) -> bool:
    return f"{fingerprint([flow, [shape_of(_FIRST_GRAPH), _old_fingerprint(history)]])}.1" in entries.calls


def _old_fingerprint(value: object) -> str:
    try:
        return fingerprint(value, opaque=True)
    except ContractError:
        return ""
