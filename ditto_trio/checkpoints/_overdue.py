"""Who came first, of a timer and an answer that both became due while the run was not being driven.

On a resume both are ready at once, and the order of tasks must not decide between them. So the times that are
stored do. An answer that beat the timer gets the time that it had left. One that came later waits for the
timer.
"""

import math
import time
from collections import defaultdict
from dataclasses import dataclass, field

from ._entries import Entries, Entry
from ._inbox import Inbox


@dataclass(slots=True)
class Due:
    """By branch of one fork: when its first sleep ended, and when its first answer or message came."""

    timers: dict[int, float] = field(default_factory=dict)
    inputs: dict[int, float] = field(default_factory=dict)

    def first_input(self, *, besides: int | None = None) -> float:
        return min((at for index, at in self.inputs.items() if index != besides), default=math.inf)

    def overtaker_of(self, index: int) -> int | None:
        """Give the branch whose sleep had ended before this one got its answer."""
        came = self.inputs.get(index, -math.inf)
        earlier = [(at, other) for other, at in self.timers.items() if other != index and at < came]
        return min(earlier)[1] if earlier else None


def find_due(entries: Entries, inbox: Inbox) -> dict[int, Due]:
    """Give what is due inside each race and timeout, by the `began` of that fork."""
    found: dict[int, Due] = defaultdict(Due)

    def note(call: Entry, kind: str, at: float) -> None:
        for fork, index in entries.forks_around(call):
            if "needs" in fork:
                times = getattr(found[fork["began"]], kind)
                times[index] = min(at, times.get(index, math.inf))

    for asker in entries.askers():
        for id in asker["questions"].keys() & entries.answers.keys():
            note(entries.call_of(asker), "inputs", entries.answers.get(f"at:{id}", 0))
    for call in entries.calls.values():
        if "outcome" not in call and call.get("until", math.inf) <= time.time():
            note(call, "timers", call["until"])
        elif "outcome" not in call and (id := inbox.next_message(call.get("topic", ""), math.inf)):
            note(call, "inputs", entries.messages[id]["at"])
    return found


def postponed(deadline: float, answered_at: float) -> float:
    """Give the deadline to keep now. If it has passed, an answer that beat it keeps its lead."""
    now = time.time()
    return now + deadline - answered_at if answered_at < deadline <= now else deadline
