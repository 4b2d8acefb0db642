"""Resuming a run that format 1 began.

That format stored graphs only. So in such a run a nested plan has no entry, and is known by the order in
which its look-alikes start. It also knew a ReAct flow by its whole request, and the flow's graphs by its
whole history, neither of which a later release can reproduce. These are found by their order instead.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from ditto_trio.runtime import Graph

from ._open_run import OpenRun
from ._track import Request, Slot, Track
from ._values import fingerprint, given_to, shape_of
from ._waiting import Activity

T = TypeVar("T")

_FLOW = "react"
_FIRST_GRAPH = Graph[Any]("react.sample").node("sample", "INFER.REASONING.SAMPLE", [], lambda *_: None)


class Format1:
    def __init__(self, run: OpenRun) -> None:
        self._run = run
        self._plans: Counter[str] = Counter()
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
        elif track.strict and track.is_unnamed():
            description = fingerprint([track.key, request.description])
            is_old = "track" not in self._run.entries.calls.get(f"{description}.1", {"track": None})
            if is_old:
                track.replay.groups.refuse_twins((track.family, *request.description), graph, input)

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

    async def _old_flow(self, track: Track, history: object) -> str | None:
        flows = self._flows
        if track.is_unnamed() and flows:
            first = [shape_of(_FIRST_GRAPH), given_to(history)]
            found = [key for key in flows if f"{fingerprint([key, first])}.1" in self._run.entries.calls]
            if not found:
                # It is a new flow if others come for the stored ones, and otherwise its history has changed.
                with track.stoppable():
                    key = await track.replay.groups.resolve_doubt(flows, _FLOW, lambda: True)
                found = [key] if key else []
        else:
            found = flows[:1]
        if found:
            flows.remove(found[0])
        return found[0] if found else None
