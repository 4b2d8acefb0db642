"""The worker's end of every transport: running a request, and stopping it when told to.

Invariants:

1. A request gets one reply, made only after its handler has ended. That reply is the confirmation of a stop:
   a cancel itself is never answered.
2. The reply says what the runtime's record says, so "refused" means that no handler ran.
3. A cancel that comes before its request is remembered, and the request then does not run.
4. A report that is taken from a handler is sent before the reply, or is counted in it.
"""

import logging
import math
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import anyio

from ditto_trio._support.kept import uninterrupted
from ditto_trio._support.wakeup import Wakeup
from ditto_trio._support.wire_text import dump
from ditto_trio.contracts import (
    ContractError,
    DittoError,
    JsonObject,
    JsonValue,
    NodeResult,
    RunStoppedError,
    RuntimeClosedError,
    to_json,
)
from ditto_trio.runtime import Invocation, RunRecord, Runtime, StepRecord, WorkerInfo

from ._artifacts import INLINE_LIMIT, PayloadCodec, release_quietly
from ._checks import BODY_LIMIT, SOME_BYTES
from ._directory import write_directory
from ._replies import BUSY, write_error, write_failure, write_success
from ._wire import ANYWHERE, REPORT_WINDOW, Request, read_envelope

logger = logging.getLogger("ditto_trio.transports")

_CANCELS_KEPT = 4096
_STOP_POLL = 0.05

_Send = Callable[[bytes], Awaitable[object]]
_Frame = Callable[[dict[str, Any]], JsonObject]


@dataclass(slots=True)
class OutgoingReply:
    """The last word about a request: `text` is for the caller, and `message` is the reply that it holds."""

    message: JsonObject
    text: bytes
    node: str | None
    """The node that was asked for, or `None` if the envelope could not be read."""


@dataclass(slots=True, eq=False)
class _Running:
    scope: anyio.CancelScope
    request: Request
    credit: float
    granted: Wakeup = field(default_factory=Wakeup)


class Receiver:
    """The worker's end of a `RemoteTransport`: it answers requests with `runtime`'s own workers.

    `max_body_bytes` bounds each report and reply, and may be changed later. If `paced`, a call's reports wait
    for its caller's `more`; a connection that has flow control for each call needs no pacing.
    """

    def __init__(
        self,
        runtime: Runtime,
        *,
        max_body_bytes: float = BODY_LIMIT,
        inline_limit_bytes: float = INLINE_LIMIT,
        paced: bool = True,
    ) -> None:
        self.max_body_bytes = SOME_BYTES.check("max_body_bytes", max_body_bytes)
        self._runtime = runtime
        self._window = REPORT_WINDOW if paced else math.inf
        self._codec = PayloadCodec(runtime.artifacts, inline_limit_bytes=inline_limit_bytes)
        self._inline_codec = PayloadCodec()
        self._running: dict[str, _Running] = {}
        self._cancelled_early: OrderedDict[str, None] = OrderedDict()
        self._closed = False
        self._call_ended = Wakeup()

    def check_open(self) -> None:
        """Raise unless the runtime has been entered."""
        if self._runtime.state == "new":
            raise RuntimeClosedError("Serve a runtime inside its `async with` block.")

    def workers(self) -> list[WorkerInfo]:
        """Give the workers that are served: those in this process."""
        here = self._runtime.host_id, self._runtime.process_id
        return [w for w in self._runtime.workers() if (w.address.host_id, w.address.process_id) == here]

    def workers_with_room(self, node: str | None = None) -> list[WorkerInfo]:
        """Give those that would take a call now, to `node` if one is named."""
        if self._closed or self._runtime.state != "open":
            return []
        able = [worker for worker in self.workers() if node is None or node in worker.capabilities]
        return [worker for worker in able if worker.available and worker.active < worker.concurrency]

    def list_workers(self) -> JsonObject:
        """Give what the caller's `list_workers` is to return."""
        return write_directory((worker.address, worker.capabilities) for worker in self.workers())

    def cancel(self, id: str) -> None:
        """Cancel a call, even one whose request has not come yet. Its answer confirms the stop."""
        if id in self._running:
            self._running[id].scope.cancel()
        else:
            self._cancelled_early[id] = None
            if len(self._cancelled_early) > _CANCELS_KEPT:
                self._cancelled_early.popitem(last=False)

    def more(self, id: str) -> None:
        """Let a call send more reports, as its caller has passed on earlier ones."""
        if running := self._running.get(id):
            running.credit = min(running.credit + self._window / 2, self._window)
            running.granted.notify()

    def lose_callers(self) -> None:
        """Do as `lose_caller` does for every call, as when the connection is lost."""
        for id in self._running:
            self.lose_caller(id)

    def lose_caller(self, id: str) -> None:
        """Cancel a call if its caller wanted that. Any other goes on, and its reports wait for nobody."""
        if running := self._running.get(id):
            running.credit = math.inf
            if running.request.stoppable:
                running.scope.cancel()

    async def close(self) -> None:
        """Refuse new requests, cancel the running ones, and wait until all have their answers."""
        self._closed = True
        for running in self._running.values():
            running.scope.cancel()
        while self._running:
            await self._call_ended.wait()

    async def answer(self, envelope: JsonValue, send_report: _Send, frame: _Frame = dict) -> OutgoingReply:
        """Run a request, given as parsed JSON. Await this in a task of its own, and send the answer's text.

        `send_report` sends the text of a report. `frame` puts each message in the transport's own packet.
        """
        try:
            request = read_envelope(envelope)
        except ContractError:
            message = write_failure("refused", "INVALID_REQUEST")
            return OutgoingReply(message, dump(frame(message), math.inf), None)
        invocation = request.invocation
        id, node = invocation.id, invocation.node.name
        if id in self._running:
            message = write_failure("unknown", "DUPLICATE_INVOCATION")
        elif id in self._cancelled_early:
            message = write_failure("cancelled", "CANCELLED")
        elif self._closed or self._runtime.state != "open":
            message = _draining()
        else:
            scope = anyio.CancelScope(deadline=request.stop_at)
            running = self._running[id] = _Running(scope, request, self._window)
            if request.progress:
                invocation.report = partial(uninterrupted(self._report), running, send_report, frame)
            try:
                message = await self._run(request, scope)
            finally:
                del self._running[id]
                self._call_ended.notify()
        dropped = {"droppedReports": invocation.dropped_reports} if invocation.dropped_reports else {}
        try:
            text = dump(frame(message | dropped), self.max_body_bytes if "result" in message else math.inf)
        except ContractError as error:
            logger.error("The result of %s (%s) cannot be sent: %s", node, id, error)
            message = write_failure("unknown", "RESPONSE_TOO_LARGE")
            text = dump(frame(message | dropped), math.inf)
        return OutgoingReply(message | dropped, text, node)

    async def discard(self, answer: OutgoingReply) -> None:
        """Delete the artifact of an answer that will not reach its caller."""
        if "result" in answer.message:
            await release_quietly(self._codec, answer.message["result"]["payload"])

    async def _run(self, request: Request, scope: anyio.CancelScope) -> dict[str, Any]:
        invocation, record = request.invocation, RunRecord()
        error: Exception | None = None
        returned = False
        try:
            with scope:
                self._prepare(invocation, await self._codec.decode(request.payload))
                await self._runtime.receive(invocation, record=record)
                returned = True
        except Exception as raised:
            error = raised

        step = record.steps.get(invocation.node.name)
        if step is None or not step.attempts:
            return _refusal(request, error)
        if returned or step.status == "succeeded" or isinstance(step.output, NodeResult):
            return await self._result(request, step)
        if step.status == "cancelled":
            return write_failure("cancelled", "CANCELLED")
        if step.error is not None:
            logger.error("The call to %s (%s) failed", invocation.node, invocation.id, exc_info=step.error)
        return write_error("failed" if step.status == "failed" else "unknown", step.error)

    def _prepare(self, invocation: Invocation, input: JsonValue) -> None:
        name = invocation.node.name
        if invocation.target.process_id == ANYWHERE and (able := self.workers_with_room(name)):
            invocation.target = min(able, key=lambda worker: worker.active).address
        invocation.input = input

    async def _result(self, request: Request, step: StepRecord) -> dict[str, Any]:
        codec = self._codec if request.references else self._inline_codec
        try:
            payload = await codec.encode(step.output)
            id, node_result = request.invocation.id, isinstance(step.output, NodeResult)
            return write_success(id, payload, node_result=node_result, in_doubt=step.status == "unknown")
        except Exception:
            logger.exception("The result of %s (%s) cannot be sent", step.node, request.invocation.id)
            return write_failure("unknown", "INVALID_OUTPUT")

    async def _report(self, running: _Running, send: _Send, frame: _Frame, payload: Any) -> None:
        try:
            text = dump(frame({"report": to_json(payload)}), self.max_body_bytes)
        except ContractError as error:
            raise ContractError(f"A report cannot be sent to the remote caller: {error}") from None
        # A caller that is stopping asks for no more reports, so a handler's cleanup must not wait for it.
        while running.credit < 1 and not (running.scope.cancel_called or self._runtime.state == "cancelling"):
            with anyio.move_on_after(_STOP_POLL):  # no cancellation wakes a handler that is shielded
                await running.granted.wait()
        if running.credit >= 1 and not running.scope.cancel_called:
            running.credit -= 1
            await send(text)
        else:
            running.request.invocation.dropped_reports += 1


def _draining() -> dict[str, Any]:
    return {**write_failure("refused", BUSY), "draining": True}


def _refusal(request: Request, error: Exception | None) -> dict[str, Any]:
    if error is None:
        return write_failure("cancelled", "CANCELLED")
    if isinstance(error, RuntimeClosedError | RunStoppedError):
        return _draining()
    if not isinstance(error, DittoError) or error.code != BUSY:
        logger.warning(
            "A call to %r (%r) was refused: %r", request.invocation.node, request.invocation.id, error
        )
    return write_error("refused", error)
