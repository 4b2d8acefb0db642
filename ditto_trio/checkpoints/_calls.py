"""A plan's calls as the replay handles them: asked for, in progress, and stored but not yet come to."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TypeAlias

from ._entries import Entry
from ._open_run import OpenRun, Setback
from ._overdue import find_due
from ._task_groups import TaskGroups
from ._waiting import Activity

Keys: TypeAlias = OrderedDict[str, None]


@dataclass(slots=True, kw_only=True)
class Request:
    """A call as a function makes it. `fields` go into its entry if it is new."""

    kind: str = "graph"
    name: str
    description: list[object]
    fields: Entry = field(default_factory=dict)
    cleanup: bool = False
    key: str | None = None  # of the stored call, if its description would not lead there
    match: Callable[[Keys], str | None] | None = None  # picks among look-alikes
    first_clue: str | None = None  # of its hint


@dataclass(slots=True)
class Slot:
    """A call in progress. What `outcome` gets is stored with it when it ends."""

    key: str
    entry: Entry
    activity: Activity
    unnamed: bool  # a task of the plan's own has made it, or a call that it is inside
    family: Hashable  # the same for look-alikes, and for the same call inside look-alikes
    outcome: Entry = field(default_factory=dict)
    setbacks: list[Setback] = field(default_factory=list)  # of the tracks inside it
    loose_ends: bool = False

    @property
    def final(self) -> bool:
        return "outcome" in self.entry


class Replay:
    """What all tracks of a run share."""

    def __init__(self, run: OpenRun) -> None:
        self.run = run
        self.groups = TaskGroups(run)
        self.due = find_due(run.entries, run.inbox)
        self.arrivals: Counter[Hashable] = Counter()  # by family
        # By description, and by whether the function's own task made them.
        self.unvisited: dict[tuple[str, bool], Keys] = defaultdict(OrderedDict)
        self.branches: Counter[str] = Counter()  # by fork: how many had started, going by their calls
        for track, keys in run.by_track.items():
            fork, _, index = (track or "").partition("/")
            if index:
                self.branches[fork] = max(self.branches[fork], int(index) + 1)
            for key in keys:
                call = run.entries.calls[key]
                self.unvisited[key.rpartition(".")[0], call["sequence"] is not None][key] = None
                if "track" not in call and call.get("outcome") != "cancelled":
                    run.owe(key)
