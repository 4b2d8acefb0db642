"""One step of one graph run: binding it, trying it, and saying truthfully what became of it."""

import math
import time
from collections.abc import Sequence
from contextlib import nullcontext
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal

import anyio
import anyio.lowlevel

from ditto_trio._support.nodes import result_in
from ditto_trio.contracts import JsonValue, MisuseError, NodeType, StepTimeoutError

from .._describe.instrument import entered
from .._describe.ports import Execution
from .._describe.step_event import FailedStepEvent, StepEvent
from .._describe.step_spec import Retry, StepSpec, pause_before_retry
from .._durable import Asking, step_key
from .._records.record import StepRecord, StepStatus, usage_of
from .._workers.replica import Replica
from .dispatch import dispatch
from .failures import Paused, take_apart
from .status import StepState
from .task import CallTask
from .watching import report

if TYPE_CHECKING:
    from .call import Call
    from .scheduler import GraphRun

TIME_SLICE = 0.001  # seconds that steps may keep the event loop to themselves
_NOTHING = nullcontext()
_NO_OUTPUTS: MappingProxyType[str, Any] = MappingProxyType({})


class StepRun(StepState):
    # Class attributes until they change, which for most steps is never.
    input: Any = None
    output: Any = None
    record: StepRecord | None = None
    replica: Replica | None = None
    context: object = None  # the `ctx` of the handler that is running
    timeout_at = math.inf
    nested: "set[Call] | None" = None
    nested_count = 0
    slice_ends = math.inf  # counted from its first report

    def __init__(self, run: "GraphRun", spec: StepSpec, task: CallTask) -> None:
        self.run = run
        self.spec = spec
        self.task = task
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
                        self.skip()
                        return True
                    found[id] = run.outputs.get(id)
                needed = MappingProxyType(found)
            try:
                if spec.when is not None and not spec.when(run.input, needed):
                    self.skip()
                    return True
                self.input = spec.bind(run.input, needed)
            except (KeyError, TypeError) as error:  # the usual slips, whose tracebacks name no step
                error.add_note(
                    f"{self.describe()} raised this in its bind or when. They take the run's input, then the "
                    f"outputs of the step's own dependencies only: {list(spec.needs)}."
                )
                raise
            if self.call.journal is not None:
                output = await self.call.journal.step(self)
            else:
                output = await (dispatch(self) if spec.retry is None else self._retry(spec.retry))
        except GeneratorExit:
            raise
        except BaseException as raised:
            self._unwound(raised)
            return False
        self.output = run.outputs[spec.id] = output
        self.end_with_output(output)
        if self.status == "unknown":
            run.in_doubt = True
        return True

    def _unwound(self, raised: BaseException) -> None:
        parts = self.call.absorb(raised, self.task)
        if parts.error is None:
            self.end_early(parts.interrupt)
        else:
            self.end_with_error(parts.error)
            self.call.fail(self.describe(), parts.error)
        if self.status == "unknown":
            self.run.in_doubt = True
            if self.call.within is not None:
                self.call.within.unconfirmed = True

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
                result = result_in(self.output)
                if result is None or not (failure := result.exception()):
                    return self.output
                timed_out = result.status == "timeout"
                if (pause := self._pause_before_retry(retry, attempt, failure, timed_out=timed_out)) is None:
                    return self.output
            await anyio.sleep(pause)
            await self.unless_stopping()

    def _pause_before_retry(
        self, retry: Retry, attempt: int, error: Exception, *, timed_out: bool
    ) -> float | None:
        # A handler may answer its timeout's cancellation with an error of its own.
        timed_out = timed_out or (self.status == "running" and self.timeout_at <= anyio.current_time())
        self.end_with_error(error)
        may_have_worked = timed_out or isinstance(error, StepTimeoutError) or self.status == "unknown"
        if self.call.stopping() or (may_have_worked and not self.idempotent):
            return None
        return pause_before_retry(retry, attempt, error)

    async def unless_stopping(self) -> None:
        """Be cancelled if the call has begun to stop. Every wait before a handler starts ends with this."""
        if self.call.stopping():
            self.task.cancel_after(0)
            await anyio.sleep_forever()

    # For checkpoints. `DurableStep` describes these.

    async def perform(self) -> Any:
        await self.unless_stopping()
        return await (dispatch(self) if self.spec.retry is None else self._retry(self.spec.retry))

    def ending(self, raised: BaseException) -> Literal["paused", "failed", "unknown"]:
        if self.paused and not any(take_apart(raised, self.call.engine.cancelled_class)):
            return "paused"
        if not isinstance(raised, Exception):  # it may have been cancelled between two attempts
            return "failed" if self.status == "failed" else "unknown"
        self.call.stopping()  # brings the task's scope up to date with the caller's
        timed_out = isinstance(raised, StepTimeoutError) and raised.code == StepTimeoutError.code
        cut_short = timed_out or self.task.scope.cancel_called
        return "failed" if not cut_short and self.is_sure_to_have_failed(raised) else "unknown"

    def pause(self) -> Paused:
        self.paused = True
        return Paused()

    def hold(self, status: StepStatus) -> Paused:
        self.keep_status(status)
        return self.pause()

    def _stored_step(self) -> "tuple[StepRun, list[list[str]]]":
        """Give the step that this one is stored as, and the way there. Steps inside steps are not stored."""
        step, place = self, []
        while step.call.journal is None and step.call.within is not None:
            place.append([step.run.graph.id, step.spec.id])
            step = step.call.within
        return step, place

    def ask(self, asking: Asking) -> Any:
        stored, place = self._stored_step()
        if stored.call.journal is None:
            raise not_durable(f"{self.describe()} asked a question")
        if (answer := stored.call.journal.ask(stored, place, asking)) is not None:
            return answer[0]
        stored.pause()  # it must wait too, even if its handler goes on without this call
        raise self.pause()

    def earlier_answers(self) -> Sequence[tuple[JsonValue, JsonValue]]:
        stored, _ = self._stored_step()
        return () if stored.call.journal is None else stored.call.journal.earlier_answers(stored)

    # Records, streams and instruments

    async def execute_watched(self) -> bool:
        assert self.run.record is not None
        self.record = record = self.run.record.steps[self.spec.id]
        for stream in self.call.streams:
            await stream.wait_for_room(self.call)
            await self.unless_stopping()
        instruments = self.call.engine.instruments
        with entered(each.step(record) for each in instruments) if instruments else _NOTHING:
            try:
                return await self.execute()
            finally:
                self.announce_end()

    def announce_start(self, record: StepRecord) -> None:
        self._update(record)
        if self.attempts == 1 and (record.started_at is None or record.ended_at is not None):
            record.started_at, record.ended_at = time.time(), None
            self._tell("started")

    def announce_end(self) -> None:
        if (record := self.record) is not None:
            self._update(record)
            if self.status != "not_started" or record.started_at is not None:
                record.ended_at = time.time()
                self._tell("ended")

    async def report(self, payload: Any) -> None:
        call = self.call
        if call.engine.watcher is not None:
            await call.engine.watcher.before_report(self)
        if call.streams or call.listeners or call.received:
            await report(call, self._event("report", payload))

    async def share_event_loop(self) -> None:
        """Keep a handler that only reports cancellable, without the cost of a turn for every token."""
        now = time.perf_counter()
        if now > self.slice_ends:
            await anyio.lowlevel.checkpoint()
            self.slice_ends = math.inf
        elif self.slice_ends == math.inf or self.call.reason is not None:
            # Not for every report, as on asyncio this looks through all the cancel scopes around the task.
            await anyio.lowlevel.checkpoint_if_cancelled()
            self.slice_ends = min(self.slice_ends, now + TIME_SLICE)

    def _update(self, record: StepRecord) -> None:
        record.status, record.attempts = self.status, self.attempts
        record.input, record.output, record.error = self.input, self.output, self.error
        record.unknown_attempts = self.unknown_attempts
        record.usage = usage_of(self.output)
        record.worker = self.replica.address if self.replica else None

    def _tell(self, kind: Literal["started", "ended"]) -> None:
        if self.call.streams or self.call.listeners:
            event = self._event(kind, self.output if kind == "ended" else None)
            for listener in self.call.listeners:
                listener.put(event, self.call)
            for stream in self.call.streams:
                stream.put(event, self.call)

    def _event(self, kind: Literal["started", "report", "ended"], payload: Any) -> StepEvent:
        failed = kind == "ended" and self.error is not None
        event = (FailedStepEvent if failed else StepEvent)(
            kind=kind,
            graph_id=self.run.graph.id,
            run_id=self.run.id,
            step_id=self.spec.id,
            node=self.spec.node.name,
            worker_id=self.replica.address.worker_id if self.replica else None,
            status=self.status,
            payload=payload,
        )
        if failed:
            object.__setattr__(event, "error", self.error)
        return event

    # Facts about the step, worked out only on demand

    @property
    def id(self) -> str:
        return self.spec.id

    @property
    def path(self) -> str:
        own = self.spec.id if self.run.single else f"{self.run.graph.id}/{self.spec.id}"
        return f"{self.call.within.path} > {own}" if self.call.within else own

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
            return self.call.within.execution if self.call.within else self.run.execution
        return Execution(graph_id=self.run.graph.id, run_id=self.run.id, node_id=self.spec.id)

    @property
    def idempotency_key(self) -> str:
        return self.run.idempotency_key or step_key(self.run.key, self.spec.id)

    def describe(self) -> str:
        if self.run.single:
            return f"The call to {self.spec.node}"
        return f"Step {self.spec.id!r} ({self.spec.node}) of graph {self.run.graph.id!r}"


def not_durable(what: str) -> MisuseError:
    return MisuseError(
        f"{what}, which needs a durable run in this process. Pass checkpoint=Checkpoint(store, run_id).",
        code="NOT_DURABLE",
    )
