"""One remote call as its caller sees it: what the worker has said so far, and how it ended.

Invariant: a report that the worker took from its handler is passed on, or is counted in the invocation's
`dropped_reports`. Only those that were on their way when a connection was lost cannot be counted.
"""

import math
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

import anyio

from ditto_trio._support.wakeup import Wakeup
from ditto_trio.contracts import ContractError, JsonValue
from ditto_trio.runtime import Invocation, WorkerAddress

from ._artifacts import logger
from ._replies import Reply, invalid_reply, read_reply
from ._wire import REPORT_WINDOW

_LAST_REPORTS = 0.1  # seconds for which a stopped call waits for its reader, before it drops what is left


class RemoteCall(Protocol):
    """A call that a `RemoteTransport` is carrying. The first ending that it is told of stands."""

    id: str
    """New for each attempt."""
    node: str
    """The node's name."""
    target: WorkerAddress
    """The worker, as its own runtime names it."""
    request: bytes
    """What `dump_request` gave."""
    stopping: bool
    """Whether the caller has given up, and only waits to hear that the handler has ended."""
    state: Any
    """For the transport's own use. `None` at first."""

    @property
    def ended(self) -> bool:
        """Whether it has its reply, or has been refused or lost."""

    def hear(self, message: JsonValue) -> None:
        """Take a report or the reply, as parsed JSON. What is neither ends the call as `unknown`."""

    def refuse(self, code: str, why: str) -> None:
        """End a call whose handler is known not to have run. `why` is a clause for the error's message."""

    def lose(self, code: str, why: str) -> None:
        """End a call whose handler may have run. Its step is recorded as `unknown`."""


class Pending(RemoteCall):
    """A `RemoteCall`, with the parts that only its own task uses."""

    def __init__(self, invocation: Invocation, target: WorkerAddress) -> None:
        self.invocation = invocation
        self.id, self.node, self.target = invocation.id, invocation.node.name, target
        self.request = b""
        self.state: Any = None
        self.sent = False
        self.stopping = False
        self.timer: anyio.CancelScope | None = None
        self.reply: Reply | None = None
        self.reports: deque[JsonValue] = deque()
        self.changed = Wakeup()

    @property
    def ended(self) -> bool:
        return self.reply is not None

    def hear(self, message: JsonValue) -> None:
        if type(message) is not dict or "report" not in message:
            self.end(read_reply(self.id, message))
        elif self.invocation.report is None or self.reply is not None:
            return
        elif len(self.reports) < REPORT_WINDOW:
            self.reports.append(message["report"])
            self.changed.notify()
        else:
            self.invocation.dropped_reports += 1
            if not self.stopping:
                self.end(invalid_reply("it holds more reports than were asked for"))

    def refuse(self, code: str, why: str) -> None:
        self.end(Reply("refused", code, why))

    def lose(self, code: str, why: str) -> None:
        self.end(Reply("unknown", code, why))

    def end(self, reply: Reply) -> None:
        if self.reply is None:
            self.reply = reply
            self.invocation.dropped_reports += reply.dropped_reports
            self.invocation.in_doubt = reply.in_doubt
            if self.reports and self.timer is not None:
                self.timer.deadline = math.inf  # the timeout is for the worker, and not for a slow reader
            self.changed.notify()

    async def follow(self, ask_for_more: Callable[[RemoteCall], None]) -> None:
        """Pass on reports until the call has ended and none is left."""
        passed_on = 0
        while self.reports or self.reply is None:
            if not self.reports:
                await self.changed.wait()
                continue
            await self._pass_on_report()
            passed_on += 1
            if passed_on % (REPORT_WINDOW // 2) == 0:
                ask_for_more(self)

    async def pass_on_last_reports(self) -> None:
        """After a stop, give the reader what it will still take, and count the rest."""
        try:
            with anyio.move_on_after(_LAST_REPORTS, shield=True):
                while self.reports:
                    await self._pass_on_report()
        finally:
            self.invocation.dropped_reports += len(self.reports)

    async def _pass_on_report(self) -> None:
        assert self.invocation.report is not None
        try:
            await self.invocation.report(self.reports.popleft())
        except BaseException as error:
            self.invocation.dropped_reports += 1
            if not isinstance(error, ContractError):
                raise
            # Too large for our own caller, and too late to tell the handler.
            logger.warning("A report of %s was dropped. %s", self.node, error)
