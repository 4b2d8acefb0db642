"""The state that all parts of one open durable run share.

Invariants:

1. A stored call is *owed* from the start of the function that made it, until that function makes it again.
   A new call waits until none is owed. If the plan has changed, that never happens, and the run is refused
   once everything waits. So a changed plan repeats no effect.
2. After `abort(error)`, no step starts, and the caller gets `error` even if the plan catches it.
"""

import heapq
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from anyio.abc import TaskGroup

from ditto_trio._support.wakeup import Wakeup
from ditto_trio.contracts import ContractError
from ditto_trio.runtime._durable import Driver

from ._caught import describe_error
from ._contracts import CheckpointError, CheckpointStore
from ._entries import FORMAT, Entries, Entry
from ._inbox import Inbox
from ._values import entry_text
from ._waiting import Waiter, Waiting
from ._writer import Writer

USE_OLD_CODE = "Use the code that began it, or a new run id."
ADVICE = (
    "A plan must start the same graphs with the same inputs every time: get ids, times and random values "
    "from steps. If its code has changed, use the old code or a new run id."
)


class Setback(NamedTuple):
    """A call that did not simply succeed. It is stored as `final` only once its function goes on from it."""

    key: str
    begun: Entry
    final: Entry
    error: BaseException | None


class OpenRun:
    def __init__(
        self,
        store: CheckpointStore,
        run_id: str,
        driver: Driver,
        header: Entry,
        entries: Entries,
        writer: Writer,
        group: TaskGroup,
    ) -> None:
        self.id = run_id
        self.driver = driver
        self.entries = entries
        self.writer = writer
        self.header = header
        self.finished: bool = header["finished"]
        self.began_as_format_1: bool = header.get("beganAs", header["format"]) == 1
        self.retry_failed = self.sleep_in_process = True
        self.error: CheckpointError | None = None
        self.is_cancelled = False
        self.aborted = Wakeup()
        self.inbox = Inbox(store, run_id, entries, self.put)
        self.waiting = Waiting(run_id, self.inbox, group, self._stuck)
        self.has_gaps = False  # a cleanup has run that is not stored
        self.during_stop: list[Setback] = []  # final only if the plan finishes all the same
        self.clock: int = math.ceil(
            max((max(call["began"], call.get("ended", 0)) for call in entries.calls.values()), default=0)
        )
        self.by_track: dict[str | None, list[str]] = defaultdict(list)
        self.alike: Counter[str] = Counter()  # how many calls of each description have been made
        for key, call in sorted(entries.calls.items(), key=lambda item: item[1]["began"]):
            self.by_track[call.get("track", call["sequence"])].append(key)
            description, _, number = key.rpartition(".")
            self.alike[description] = max(self.alike[description], int(number))
        self.owed: set[str] = set()
        self._owed_in_order: list[tuple[int, str]] = []
        self._behind: list[tuple[float, int, Callable[[], None]]] = []
        self._tickets = itertools.count()

    def tick(self) -> int:
        self.clock += 1
        return self.clock

    # Writing

    def put(self, key: str, value: Any, subject: Callable[[], str] | None = None) -> None:
        """Have an entry written, or removed if it is `None`. Raises `ContractError` if it is too large."""
        if self.header["format"] < FORMAT:
            self.header = self.header | {"format": FORMAT, "beganAs": self.header["format"]}
            self.writer.put("run", entry_text(self.header))
            value = self.header if key == "run" else value
        self.writer.put(key, None if value is None else entry_text(value), subject)

    def put_call(self, key: str, call: Entry) -> None:
        try:
            self.put(f"graph:{key}", call)
        except ContractError as why:
            message = f"What became of {call['graph']!r} cannot be stored. {why}"
            raise self.abort(CheckpointError(message, code="NOT_STORABLE")) from None

    def make_final(self, setback: Setback, **more: object) -> None:
        described = {} if setback.error is None else {"error": describe_error(setback.error)}
        self.put_call(setback.key, setback.final | described | more)

    # Giving up

    def abort(self, error: CheckpointError) -> CheckpointError:
        """Start no more steps. If another process may take over, cancel the running ones too."""
        self.error = self.error or error
        self.waiting.wake(everyone=True)
        self.aborted.notify()
        if error.code == "CLAIM_LOST":
            self.is_cancelled = True
            self.driver.cancel(self.error)
        return self.error

    def changed(self, how: str, advice: str = ADVICE) -> CheckpointError:
        message = f"Run {self.id!r} cannot be resumed: {how}. {advice}"
        return self.abort(CheckpointError(message, code="RUN_CHANGED"))

    def _stuck(self) -> None:
        self.changed(f"its plan has come to a new call without coming to {self.first_owed()}")

    def check(self) -> None:
        """Raise if no call can go on."""
        if self.error is not None:
            raise self.error
        if self.waiting.paused:
            raise self.waiting.error()

    async def wait(self, waiter: Waiter) -> None:
        self.check()
        await self.waiting.wait(waiter)
        self.check()

    # Catching up

    def owe(self, key: str) -> None:
        self.owed.add(key)
        heapq.heappush(self._owed_in_order, (self.entries.calls[key]["began"], key))

    def pay(self, key: str) -> None:
        self.owed.discard(key)
        while self._behind and self.has_come_to(self._behind[0][0]):
            heapq.heappop(self._behind)[2]()

    def has_come_to(self, moment: float) -> bool:
        """Say whether no call is owed that began before `moment`."""
        while self._owed_in_order and self._owed_in_order[0][1] not in self.owed:
            heapq.heappop(self._owed_in_order)
        return not self._owed_in_order or self._owed_in_order[0][0] > moment

    def on_coming_to(self, moment: float, wake: Callable[[], None]) -> None:
        heapq.heappush(self._behind, (moment, next(self._tickets), wake))

    def first_owed(self) -> str:
        if self.has_come_to(math.inf):
            return "the end of a branch that is stored"
        return name_of(self.entries.calls[self._owed_in_order[0][1]])


def name_of(call: Entry) -> str:
    return f"the stored {call.get('kind', 'graph')} {call['graph']!r}"
