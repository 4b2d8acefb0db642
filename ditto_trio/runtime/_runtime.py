"""The public face of the runtime. Each method checks admission and hands over to the module for its job."""

import math
from collections.abc import Awaitable, Callable, Iterable, Mapping
from types import TracebackType
from typing import Any, Self, TypeVar, TypeVarTuple, Unpack, overload

import anyio.lowlevel

from ditto_trio._support.ids import new_id
from ditto_trio._support.nodes import InputT, OutputT
from ditto_trio._support.rules import DELAY, LIMIT
from ditto_trio.config import RuntimeConfig
from ditto_trio.contracts import ConfigError, MisuseError, NodeType, RuntimeClosedError
from ditto_trio.sandbox import SandboxExecutor, SandboxPolicy

from ._context import WorkerContext
from ._core.launch import Launcher, name_of_function
from ._core.lifecycle import Engine, RuntimeState
from ._describe.definition import WorkerDefinition
from ._describe.graph import Graph, Results, RunInputT
from ._describe.instrument import Instrument
from ._describe.options import PlanTerms, RunOptions
from ._describe.ports import ArtifactStore, Invocation, Transport, WorkerAddress
from ._describe.services import RuntimeServices, create_runtime_services
from ._events.fabric import Event, EventFabric, EventFailure, LocalEventFabric
from ._events.inbox import Inbox
from ._interrupts import protect_bookkeeping
from ._loop import Loop, StateT, run_loop
from ._plan import Plan, run_plan
from ._records.record import RunRecord
from ._stream import Stream
from ._workers.registry import Registry, WorkerHandle, WorkerInfo, describe_workers
from ._workers.replica import Replica

T = TypeVar("T")
Args = TypeVarTuple("Args")


class Runtime:
    """Routes steps to workers, and owns everything that it starts. Use it with `async with`.

    `workers` is a list of definitions, or a mapping from worker ids to them. `config`, `providers`, `sandbox`
    and `sandbox_executor` make the default `services`. `host_id` is the same for all runtimes on a machine,
    and `process_id` differs between them. `drain_timeout` is how long closing lets accepted work go on.
    The application owns, and closes afterwards, the `transports`, `events` and `artifacts` that it passes.
    """

    def __init__(
        self,
        *,
        workers: Iterable[WorkerDefinition] | Mapping[str, WorkerDefinition] = (),
        config: RuntimeConfig | None = None,
        providers: Mapping[str, Any] | None = None,
        sandbox: SandboxPolicy | None = None,
        sandbox_executor: SandboxExecutor | None = None,
        host_id: str = "local",
        process_id: str | None = None,
        transports: Iterable[Transport] = (),
        events: EventFabric | None = None,
        artifacts: ArtifactStore | None = None,
        instruments: Iterable[Instrument] = (),
        drain_timeout: float = math.inf,
    ) -> None:
        process_id = new_id() if process_id is None else process_id
        if not host_id.strip() or not process_id.strip():
            raise ConfigError("host_id and process_id must not be blank.")
        if not isinstance(workers, Iterable):
            raise MisuseError("workers must be a list: write Runtime(workers=[worker]).")
        services = create_runtime_services(
            config=config, providers=providers, sandbox=sandbox, sandbox_executor=sandbox_executor
        )
        fabric = LocalEventFabric() if events is None else events
        DELAY.check("drain_timeout", drain_timeout)
        engine = self._engine = Engine(services, artifacts, tuple(instruments), drain_timeout)
        engine.events = self._events = Inbox(engine, fabric)
        engine.make_context = WorkerContext
        here = WorkerAddress(worker_id="inline", worker_type="INLINE", host_id=host_id, process_id=process_id)
        engine.inline = Replica(
            address=here, capabilities={}, concurrency=math.inf, distance=0, services=services
        )
        self._registry = Registry(self._engine, host_id, process_id, transports)
        self._first_workers: list[tuple[str | None, WorkerDefinition]] = (
            list(workers.items()) if isinstance(workers, Mapping) else [(None, each) for each in workers]
        )

    async def __aenter__(self) -> Self:
        protect_bookkeeping()
        await self._engine.open()
        try:
            for id, definition in self._first_workers:
                await self._registry.add_local(definition, id, None)
        except BaseException as error:
            await self._engine.exit(error)
            raise
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await self._engine.exit(error)

    @property
    def services(self) -> RuntimeServices:
        """The services of every worker that was not given its own."""
        return self._engine.services

    @property
    def state(self) -> RuntimeState:
        """How far the runtime is in its life. Only an `"open"` one takes new work."""
        return self._engine.state

    @property
    def host_id(self) -> str:
        """The machine, as the addresses of this runtime's workers name it."""
        return self._registry.host_id

    @property
    def process_id(self) -> str:
        """This runtime, as the addresses of its workers name it."""
        return self._registry.process_id

    @property
    def artifacts(self) -> ArtifactStore | None:
        """The store for payloads that are too large to send inline, if there is one."""
        return self._engine.artifacts

    def add_transport(self, transport: Transport) -> Callable[[], None]:
        """Let `register_remote` name a transport. Returns the function that takes it away again."""
        self._registry.install(transport)
        return lambda: self._registry.uninstall(transport)

    def node_type(self, name: str) -> NodeType[Any, Any]:
        """Give a node with the types that its workers have declared, or with `Any` if none has."""
        return self._engine.router.declared(NodeType(name))

    async def register(
        self, definition: WorkerDefinition, id: str | None = None, services: RuntimeServices | None = None
    ) -> WorkerHandle:
        """Start one replica of a worker, with its own resources."""
        self._engine.admit()
        return await self._registry.add_local(definition, id, services)

    def register_remote(
        self,
        *,
        address: WorkerAddress,
        capabilities: Iterable[NodeType[Any, Any] | str],
        transport_id: str,
        concurrency: float | None = None,
    ) -> WorkerHandle:
        """Route calls to a worker elsewhere. `concurrency` limits this runtime's calls to it."""
        self._engine.admit()
        return self._registry.add_remote(address, capabilities, transport_id, concurrency)

    def workers(self) -> list[WorkerInfo]:
        """Give a snapshot of the registered workers."""
        return describe_workers(self._engine)

    @overload
    async def invoke(
        self,
        node: NodeType[InputT, OutputT],
        input: InputT | Mapping[str, Any],
        *,
        worker_id: str | None = None,
        **options: Unpack[RunOptions],
    ) -> OutputT: ...
    @overload
    async def invoke(
        self, node: str, input: object, *, worker_id: str | None = None, **options: Unpack[RunOptions]
    ) -> Any: ...
    async def invoke(
        self,
        node: NodeType[Any, Any] | str,
        input: Any,
        *,
        worker_id: str | None = None,
        **options: Unpack[RunOptions],
    ) -> Any:
        """Call one node. In a record it is a graph of one step, both named after the node."""
        return await (await self._admit()).invoke(node, input, worker_id, options)

    async def run(
        self,
        graph: Graph[RunInputT],
        input: RunInputT,
        *,
        concurrency: float | None = None,
        workers: Mapping[str, str] | None = None,
        **options: Unpack[RunOptions],
    ) -> Results:
        """Run a graph, at most `concurrency` steps at a time. `workers` pins step ids to worker ids."""
        return await (await self._admit()).run(graph, input, concurrency, workers, options)

    async def loop(
        self,
        loop: Loop[StateT],
        state: StateT,
        *,
        concurrency: float | None = None,
        workers: Mapping[str, Mapping[str, str]] | None = None,
        **options: Unpack[RunOptions],
    ) -> StateT:
        """Run a loop from `state`, and give its last state. `workers` holds pins by graph id."""
        return await run_loop(await self._admit(), loop, state, concurrency, workers or {}, options)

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
        """Await `fn(plan, *args)`, which may start `max_graphs` graphs (by default, the configured 32).

        Records and checkpoints know the plan by `name`, by default that of its function. A resume of a plan
        that is not `strict` may leave out stored calls and make new ones. `hint` is data that tells a nested
        plan from others of its name and arguments, where a task group starts them. Of a tuple, the first
        item is enough if no other plan shares it.
        """
        terms = PlanTerms(max_graphs, concurrency, workers, name, strict, hint)
        return await run_plan(await self._admit(), None, fn, args, terms, options)

    async def _admit(self) -> Launcher:
        try:
            return Launcher(self._engine, self._engine.admit())
        except RuntimeClosedError:
            # A caller that always tries again must not freeze the event loop.
            await anyio.lowlevel.cancel_shielded_checkpoint()
            raise

    def stream(
        self, async_fn: Callable[[*Args], Awaitable[T]], *args: *Args, buffer: int = 64, watch: bool = True
    ) -> Stream[T]:
        """Run `async_fn(*args)` as one piece of work, and watch the steps of every call that it makes.

        With `watch=False` there are no events, for work that has its own way to reach the reader.
        """
        name = name_of_function(async_fn, "stream")
        return Stream(self._engine, name, lambda: async_fn(*args), LIMIT.check("buffer", buffer), watch)

    async def receive(self, invocation: Invocation, *, record: RunRecord | None = None) -> Any:
        """Run a call that a transport has brought, on exactly the local worker that it addresses.

        The input is decoded into the node's type. If this raises and `record` shows no step with an attempt,
        the handler did not run.
        """
        self._engine.admit()
        return await Launcher(self._engine, None).receive(invocation, {"record": record})

    def subscribe(self, type: str, handler: Callable[[Event], object]) -> Callable[[], None]:
        """Call a plain or async `handler` for each event of `type`, in order. Returns an unsubscriber."""
        self._engine.admit()
        return self._events.subscribe(type, handler)

    async def emit(self, event: Event) -> None:
        """Publish an event. Waits for room in the queue, not for the handlers."""
        self._engine.admit()
        await self._events.emit(event)

    async def drain_events(self) -> list[EventFailure]:
        """Wait for the handlers of all accepted events, and hand over their failures since the last time."""
        return await self._events.drain()

    async def close(self, timeout: float | None = None) -> None:
        """Refuse new work, let accepted work end, and dispose of the workers. Any task may call it.

        After `timeout` seconds (by default, `drain_timeout`) what is still running is cancelled and awaited.
        Failures to dispose are raised as one `ExceptionGroup`. Cancelling this call only ends its wait.
        """
        await self._engine.close(
            self._engine.drain_timeout if timeout is None else DELAY.check("timeout", timeout)
        )

    def request_close(self, timeout: float | None = None) -> None:
        """Begin to close without waiting. Safe from handlers, other threads and signal handlers."""
        self._engine.request_close(
            self._engine.drain_timeout if timeout is None else DELAY.check("timeout", timeout)
        )

    async def wait_closed(self) -> None:
        """Wait until the open runtime has closed, whoever closes it."""
        await self._engine.wait_closed()
