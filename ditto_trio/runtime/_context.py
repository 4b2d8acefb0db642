"""What a handler can see and do."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar, TypeVarTuple, Unpack, overload

import anyio

from ditto_trio._support.nodes import InputT, OutputT
from ditto_trio.contracts import JsonValue, MisuseError, NodeType

from ._core.call import Call
from ._core.launch import Launcher
from ._core.step import StepRun
from ._describe.graph import Graph, Results, RunInputT
from ._describe.options import PlanTerms, RunOptions
from ._describe.ports import ArtifactStore, Execution, WorkerAddress
from ._describe.services import RuntimeServices
from ._events.fabric import Event
from ._plan import Plan, asking, run_plan
from ._workers.replica import Replica

T = TypeVar("T")
Args = TypeVarTuple("Args")


class StopAdvice:
    """`ctx.signal`: a view of whether the run is stopping."""

    __slots__ = ("_call",)

    def __init__(self, call: Call) -> None:
        self._call = call

    @property
    def stopped(self) -> bool:
        """True once no later step will start, so that a handler may wrap up early. Threads may read it."""
        return self._call.advised_to_stop()


class WorkerContext:
    """The second argument of every handler. It may be used only until that handler returns."""

    __slots__ = ("_own_step",)

    def __init__(self, step: StepRun) -> None:
        self._own_step = step

    @property
    def _step(self) -> StepRun:
        if self._own_step.context is not self:
            raise MisuseError(
                "This ctx belongs to a handler that has returned. Await all work before returning.",
                code="CONTEXT_CLOSED",
            )
        return self._own_step

    @property
    def _launcher(self) -> Launcher:
        return Launcher(self._step.call.engine, self._step)

    @property
    def _home(self) -> Replica:
        replica = self._step.replica
        assert replica is not None
        return replica

    @property
    def resources(self) -> Any:
        """What the worker's `resources()` made for this replica."""
        return self._home.resources

    @property
    def config(self) -> Any:
        """The worker's `config`, which its replicas share."""
        return self._home.config

    @property
    def services(self) -> RuntimeServices:
        """The configuration, sandbox and model providers of this replica."""
        return self._home.services

    @property
    def worker(self) -> WorkerAddress:
        """The address of this replica."""
        return self._home.address

    @property
    def artifacts(self) -> ArtifactStore | None:
        """The runtime's artifact store, if it has one."""
        return self._step.call.engine.artifacts

    @property
    def execution(self) -> Execution | None:
        """The graph step that this handler works for, or `None` under a plain `runtime.invoke`."""
        return self._step.execution

    @property
    def idempotency_key(self) -> str:
        """A key for this step's effect, which stays the same across retries, resumes and transports."""
        return self._step.idempotency_key

    @property
    def signal(self) -> StopAdvice:
        """`signal.stopped` says that no later step will start. This one is not being cancelled for that."""
        return StopAdvice(self._step.call)

    @property
    def deadline(self) -> float:
        """The step's timeout or the caller's deadline, even behind a grace, in `anyio.current_time`."""
        return min(self._step.call.deadline, self._step.timeout_at)

    @property
    def cancelled(self) -> bool:
        """Whether this step is being cancelled. For threads and CPU loops, which reach no `await`."""
        step = self._step
        try:
            deadline = anyio.current_effective_deadline()
        except RuntimeError:  # in a thread, where the event loop keeps the task up to date for us
            deadline = step.timeout_at
        else:
            step.call.stopping()
        return min(deadline, step.timeout_at, step.task.cancel_at) <= step.call.engine.clock()

    @overload
    async def invoke(
        self,
        node: NodeType[InputT, OutputT],
        input: InputT | Mapping[str, Any],
        *,
        worker_id: str | None = None,
    ) -> OutputT: ...
    @overload
    async def invoke(self, node: str, input: object, *, worker_id: str | None = None) -> Any: ...
    async def invoke(
        self, node: NodeType[Any, Any] | str, input: Any, *, worker_id: str | None = None
    ) -> Any:
        """Call a public node on whichever worker routing picks. The call belongs to this step."""
        return await self._launcher.invoke(node, input, worker_id, {})

    async def run(
        self, graph: Graph[RunInputT], input: RunInputT, *, concurrency: float | None = None
    ) -> Results:
        """Run a graph on this replica, with its private nodes too, without taking another of its slots."""
        return await self._launcher.run_at_home(self._home, graph, input, concurrency)

    async def plan(
        self,
        fn: Callable[[Plan, *Args], Awaitable[T]],
        *args: *Args,
        max_graphs: float | None = None,
        concurrency: float | None = None,
        workers: Mapping[str, Mapping[str, str]] | None = None,
        name: str | None = None,
        strict: bool = True,
        hint: object = None,
        **options: Unpack[RunOptions],
    ) -> T:
        """Run a plan as part of this step. A checkpoint stores the step, and not the plan's graphs."""
        terms = PlanTerms(max_graphs, concurrency, workers, name, strict, hint)
        return await run_plan(self._launcher, None, fn, args, terms, options)

    def mark_unknown(self) -> None:
        """Say that this attempt may have had an effect which nobody can confirm.

        The step is then recorded as `unknown` however it ends, and is repeated only if it is idempotent.
        """
        self._step.mark_unknown()

    async def emit(self, event: Event) -> None:
        """Publish an event. Its handlers belong to the runtime, and this does not wait for them."""
        await self._step.call.engine.events.emit(event)

    async def report(self, payload: Any) -> None:
        """Send progress to the streams that watch this call, if any. Waits while a reader is behind."""
        step = self._step
        await step.report(payload)
        await step.share_event_loop()

    async def ask(self, question: JsonValue, *, type: Any = Any, timeout: float | None = None) -> Any:
        """Give a person's answer, as a `type`. The step pauses until there is one, and needs a checkpoint.

        The handler then runs again from its top, so ask before any effect. `timeout` seconds after the
        question was first asked, this raises a `StepTimeoutError` with the code `WAIT_TIMEOUT`.
        """
        return self._step.ask(asking(question, type, timeout))

    @property
    def earlier_answers(self) -> tuple[tuple[JsonValue, JsonValue], ...]:
        """The questions that this step has had answered in its durable run, each with its answer."""
        return tuple(self._step.earlier_answers())
