"""The worker's end of every transport: running a request, and stopping it when told to.

Invariants:

1. A request gets one reply, made only after its handler has ended. That reply is the confirmation of a stop:
   a cancel itself is never answered.
2. The reply says what the runtime's record says, so "refused" means that no handler ran.
3. A cancel that comes before its request is remembered, and the request then does not run.
"""

import logging
import math
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import anyio

from ditto_trio._support.kept import uninterrupted
from ditto_trio.contracts import (
    ContractError,
    DittoError,
    JsonObject,
    NodeResult,
    RunStoppedError,
    RuntimeClosedError,
    to_json,
)
from ditto_trio.runtime import RunRecord, Runtime, StepRecord

from ._artifacts import PayloadCodec, release_quietly
from ._replies import BUSY, write_error, write_failure, write_success
from ._wire import REPORT_WINDOW, Request, dump

logger = logging.getLogger("ditto_trio.transports")

_CANCELS_KEPT = 4096
_STOP_POLL = 0.05

Send = Callable[[bytes], Awaitable[None]]


@dataclass(slots=True)
class Answer:
    """A reply, and its text."""

    message: JsonObject
    text: bytes


@dataclass(slots=True, eq=False)
class _Running:
    scope: anyio.CancelScope
    stoppable: bool
    credit: float
    granted: anyio.Event | None = None


class Receiver:
    """Answers requests for a runtime. If `paced`, a call's reports wait for its caller's `grant`."""

    def __init__(self, runtime: Runtime, *, limit: float, inline_limit_bytes: float, paced: bool) -> None:
        self.limit = limit
        self._runtime = runtime
        self._window = REPORT_WINDOW if paced else math.inf
        self._codec = PayloadCodec(runtime._engine.artifacts, inline_limit_bytes=inline_limit_bytes)
        self._inline_codec = PayloadCodec()
        self._running: dict[str, _Running] = {}
        self._cancelled_early: OrderedDict[str, None] = OrderedDict()
        self._closed = False
        self._idle: anyio.Event | None = None

    def cancel(self, id: str) -> None:
        if id in self._running:
            self._running[id].scope.cancel()
        else:
            self._cancelled_early[id] = None
            if len(self._cancelled_early) > _CANCELS_KEPT:
                self._cancelled_early.popitem(last=False)

    def grant(self, id: str) -> None:
        """Let a call send half a window of reports more."""
        if running := self._running.get(id):
            running.credit = min(running.credit + self._window / 2, self._window)
            if running.granted is not None:
                running.granted.set()
                running.granted = None

    def lose_callers(self) -> None:
        for id in self._running:
            self.lose_caller(id)

    def lose_caller(self, id: str) -> None:
        """Cancel a call if its caller wanted that. Any other goes on, and its reports wait for nobody."""
        if running := self._running.get(id):
            running.credit = math.inf
            if running.stoppable:
                running.scope.cancel()

    async def close(self) -> None:
        """Refuse new requests, cancel the running ones, and wait until all have their answers."""
        self._closed = True
        for running in self._running.values():
            running.scope.cancel()
        if self._running:
            self._idle = anyio.Event()
            await self._idle.wait()

    async def answer(
        self, request: Request, send_report: Send, frame: Callable[[dict[str, Any]], JsonObject] = dict
    ) -> Answer:
        """Run a request. `frame` puts each message in the transport's own packet."""
        id = request.invocation.id
        if id in self._running:
            message = write_failure("unknown", "DUPLICATE_INVOCATION")
        elif id in self._cancelled_early:
            message = write_failure("cancelled", "CANCELLED")
        elif self._closed or self._runtime._engine.draining:
            message = _draining()
        else:
            scope = anyio.CancelScope(deadline=request.stop_at)
            running = self._running[id] = _Running(scope, request.stoppable, self._window)
            if request.progress:
                request.invocation.report = partial(uninterrupted(self._report), running, send_report, frame)
            try:
                message = await self._run(request, scope)
            finally:
                del self._running[id]
                if self._idle is not None and not self._running:
                    self._idle.set()
        try:
            return Answer(message, dump(frame(message), self.limit if "result" in message else math.inf))
        except ContractError as error:
            logger.error("The result of %s (%s) cannot be sent: %s", request.invocation.node, id, error)
            message = write_failure("unknown", "RESPONSE_TOO_LARGE")
            return Answer(message, dump(frame(message), math.inf))

    async def discard(self, message: JsonObject) -> None:
        """Delete the artifact of a reply that will not reach its caller."""
        if "result" in message:
            await release_quietly(self._codec, message["result"]["payload"])

    async def _run(self, request: Request, scope: anyio.CancelScope) -> dict[str, Any]:
        invocation, record = request.invocation, RunRecord()
        error: Exception | None = None
        try:
            with scope:
                invocation.input = await self._codec.decode(request.payload)
                await self._runtime.receive(invocation, record=record)
        except Exception as raised:
            error = raised

        step = record.steps.get(invocation.node.name)
        if step is None or not step.attempts:
            return _refusal(request, error)
        if step.status == "succeeded" or isinstance(step.output, NodeResult):
            return await self._result(request, step)
        if step.status == "cancelled":
            return write_failure("cancelled", "CANCELLED")
        if step.error is not None:
            logger.error("The call to %s (%s) failed", invocation.node, invocation.id, exc_info=step.error)
        return write_error("failed" if step.status == "failed" else "unknown", step.error)

    async def _result(self, request: Request, step: StepRecord) -> dict[str, Any]:
        codec = self._codec if request.references else self._inline_codec
        try:
            payload = await codec.encode(step.output)
            return write_success(
                request.invocation.id, payload, node_result=isinstance(step.output, NodeResult)
            )
        except Exception:
            logger.exception("The result of %s (%s) cannot be sent", step.node, request.invocation.id)
            return write_failure("unknown", "INVALID_OUTPUT")

    async def _report(
        self, running: _Running, send: Send, frame: Callable[[dict[str, Any]], JsonObject], payload: Any
    ) -> None:
        try:
            text = dump(frame({"report": to_json(payload)}), self.limit)
        except ContractError as error:
            raise ContractError(f"A report cannot be sent to the remote caller: {error}") from None
        # A caller that is stopping reads no more reports, so a handler's cleanup must not wait for it.
        while running.credit < 1 and not (running.scope.cancel_called or self._runtime._engine.aborted):
            running.granted = running.granted or anyio.Event()
            with anyio.move_on_after(_STOP_POLL):  # no cancellation wakes a handler that is shielded
                await running.granted.wait()
        if running.credit >= 1 and not running.scope.cancel_called:
            running.credit -= 1
            await send(text)


def check_open(runtime: Runtime) -> None:
    if not runtime._engine.opened:
        raise RuntimeClosedError("Serve a runtime inside its `async with` block.")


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
