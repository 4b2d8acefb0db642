"""One step of one graph run: binding it, trying it, and saying truthfully what became of it."""

import math
import time
from contextlib import ExitStack
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import anyio
import anyio.lowlevel

from ditto_trio.contracts import DittoError, NodeResult, NodeType, StepTimeoutError, TransportError

from .._describe.ports import Execution
from .._describe.step_spec import Retry, StepSpec
from .._durable import Paused, step_key
from .._records.record import StepRecord, StepStatus, usage_of
from .._stream import StepEvent
from .._workers.replica import Replica
from .branch import Branch
from .dispatch import dispatch

if TYPE_CHECKING:
    from .call import Call
    from .scheduler import GraphRun

TIME_SLICE = 0.001  # seconds that steps may keep the event loop to themselves
_NO_OUTPUTS: MappingProxyType[str, Any] = MappingProxyType({})


def _is_in_doubt(error: BaseException) -> bool:
    """Say whether the work may have had its effect: a reply was lost, from a worker or from a store."""
    if isinstance(error, TransportError) and error.status == "outcome_unknown":
        return True
    return isinstance(error, DittoError) and error.code == "OUTCOME_UNKNOWN"


class StepRun:
    # Class attributes until they change, which for most steps is never.
    status: StepStatus = "not_started"
    input: Any = None
    output: Any = None
    error: BaseException | None = None
    record: StepRecord | None = None
    replica: Replica | None = None
    attempts = 0
    timeout_at = math.inf
    unconfirmed = False  # the attempt left remote work behind whose end nobody has confirmed
    paused = False
    nested: "set[Call] | None" = None
    nested_count = 0
    slice_ends = math.inf  # counted from its first report

    def __init__(self, run: "GraphRun", spec: StepSpec, branch: Branch) -> None:
        self.run = run
        self.spec = spec
        self.branch = branch
        self.call = run.call

    async def execute(self) -> bool:
        """Run or skip the step, and say whether its dependants may follow. Raises nothing."""
        run, spec = self.run, self.spec
        try:
            needed = _NO_OUTPUTS
            if spec.needs:
                found = {}
                for id in spec.needs:
                    if id not in run.outputs and id not in spec.optional:
                        self.status = "skipped"
                        return True
                    found[id] = run.outputs.get(id)
                needed = MappingProxyType(found)
            try:
                if spec.when is not None and not spec.when(run.input, needed):
                    self.status = "skipped"
                    return True
                self.input = spec.bind(run.input, needed)
            except (KeyError, TypeError) as error:  # the usual slips, whose tracebacks name no step
                error.add_note(
                    f"{self.describe()} raised this in its bind or when. They take the run's input, then the "
                    f"outputs of the step's own dependencies only: {list(spec.needs)}."
                )
                raise
            # A step is durable as a whole, so what it calls through `ctx` is not stored apart.
            if self.call.journal is not None and self.call.step is None:
                output = await self.call.journal.step(self)
            else:
                output = await (dispatch(self) if spec.retry is None else self._retry(spec.retry))
        except GeneratorExit:
            raise
        except BaseException as raised:
            self._unwound(raised)
            return False
        self.output = run.outputs[spec.id] = output
        if isinstance(output, NodeResult) and (failure := output.exception()):
            self.error = failure
            self.status = "unknown" if _is_in_doubt(self.error) else "failed"
        else:
            self.status, self.error = "succeeded", None
        return True

    async def perform(self) -> Any:
        """Make every attempt that the step is allowed, and give the last one's output."""
        return await (dispatch(self) if self.spec.retry is None else self._retry(self.spec.retry))

    def _unwound(self, raised: BaseException) -> None:
        parts = self.call.absorb(raised, self.branch)
        if parts.error is not None:
            self.status, self.error = self._failure_status(parts.error), parts.error
            self.call.fail(self.describe(), parts.error)
        elif self.paused:
            self.status = "paused" if self.status == "running" else self.status
        elif self.status == "running":
            self.status, self.error = "unknown" if self.unconfirmed else "cancelled", parts.interrupt
        # Otherwise it was cancelled while it waited, and is still not started, or failed by its last attempt.
        if self.status == "unknown" and self.call.step is not None:
            self.call.step.unconfirmed = True

    def _failure_status(self, error: BaseException) -> StepStatus:
        return "unknown" if _is_in_doubt(error) or self.unconfirmed else "failed"

    async def _retry(self, retry: Retry) -> Any:
        attempt = 0
        while True:
            attempt += 1
            try:
                self.output = None
                self.output = await dispatch(self)
            except Exception as error:
                if (pause := self._pause_before_retry(retry, attempt, error, timed_out=False)) is None:
                    raise
            else:
                if not isinstance(self.output, NodeResult) or not (failure := self.output.exception()):
                    return self.output
                timed_out = self.output.status == "timeout"
                if (pause := self._pause_before_retry(retry, attempt, failure, timed_out=timed_out)) is None:
                    return self.output
            await anyio.sleep(pause)
            await self.unless_stopping()

    def _pause_before_retry(
        self, retry: Retry, attempt: int, error: Exception, *, timed_out: bool
    ) -> float | None:
        # A handler may answer its timeout's cancellation with an error of its own.
        timed_out = timed_out or (self.status == "running" and self.timeout_at <= anyio.current_time())
        self.status, self.error = self._failure_status(error), error
        may_have_worked = timed_out or isinstance(error, StepTimeoutError) or self.status == "unknown"
        if self.call.stopping() or (may_have_worked and not self.idempotent):
            return None
        return retry._pause_after(attempt, error)

    async def unless_stopping(self) -> None:
        """Be cancelled if the call has begun to stop. Every wait before a handler starts ends with this."""
        if self.call.stopping():
            self.branch.cancel_after(0)
            await anyio.sleep_forever()

    def pause(self) -> Paused:
        """Give the exception that ends this step for now. Its call goes on with the independent ones."""
        self.paused = True
        return Paused()

    # Records, streams and instruments

    async def execute_watched(self) -> bool:
        assert self.run.record is not None
        self.record = record = self.run.record.steps[self.spec.id]
        for stream in self.call.streams:
            await stream._room(self.call)
            await self.unless_stopping()
        with ExitStack() as stack:
            for instrument in self.call.engine.instruments:
                stack.enter_context(instrument.step(record))
            try:
                return await self.execute()
            finally:
                self._update(record)
                if self.status != "not_started" or record.started_at is not None:
                    record.ended_at = time.time()
                    self._tell_streams("ended")

    def announce_start(self, record: StepRecord) -> None:
        self._update(record)
        if record.started_at is None:
            record.started_at = time.time()
            self._tell_streams("started")

    async def report(self, payload: Any) -> None:
        for stream in self.call.streams:
            await stream._room(self.call)
            stream._put(self._event("report", payload), self.call)
        if self.call.forward is not None:
            await self.call.forward(payload)

    async def share_event_loop(self) -> None:
        """Keep a handler that only reports cancellable, without the cost of a turn for every token."""
        if time.perf_counter() > self.slice_ends:
            await anyio.lowlevel.checkpoint()
            self.slice_ends = math.inf
        else:
            await anyio.lowlevel.checkpoint_if_cancelled()
        self.slice_ends = min(self.slice_ends, time.perf_counter() + TIME_SLICE)

    def _update(self, record: StepRecord) -> None:
        record.status, record.attempts = self.status, self.attempts
        record.input, record.output, record.error = self.input, self.output, self.error
        record.usage = usage_of(self.output)
        record.worker = self.replica.address if self.replica else None

    def _tell_streams(self, kind: Any) -> None:
        for stream in self.call.streams:
            stream._put(self._event(kind, self.output if kind == "ended" else None), self.call)

    def _event(self, kind: Any, payload: Any) -> StepEvent:
        return StepEvent(
            kind=kind,
            graph_id=self.run.graph.id,
            run_id=self.run.id,
            step_id=self.spec.id,
            node=self.spec.node.name,
            worker_id=self.replica.address.worker_id if self.replica else None,
            status=self.status,
            payload=payload,
        )

    # Facts about the step, worked out only on demand

    @property
    def node(self) -> NodeType[Any, Any]:
        return self.call.engine.router.declared(self.spec.node)

    @property
    def idempotent(self) -> bool:
        rule = self.node.idempotent if self.spec.idempotent is None else self.spec.idempotent
        return rule(self.input) if callable(rule) else rule

    @property
    def execution(self) -> Execution | None:
        if self.run.single:
            return self.call.step.execution if self.call.step else self.run.execution
        return Execution(graph_id=self.run.graph.id, run_id=self.run.id, node_id=self.spec.id)

    @property
    def idempotency_key(self) -> str:
        return self.run.idempotency_key or step_key(self.run.key, self.spec.id)

    def describe(self) -> str:
        if self.run.single:
            return f"The call to {self.spec.node}"
        return f"Step {self.spec.id!r} ({self.spec.node}) of graph {self.run.graph.id!r}"
