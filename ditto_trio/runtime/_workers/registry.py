"""Registering workers, and the handles that control them afterwards."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ditto_trio._support.ids import new_id
from ditto_trio._support.nodes import as_node_type
from ditto_trio._support.rules import LIMIT
from ditto_trio._support.waiting import wait_despite_cancel
from ditto_trio.contracts import ConfigError, MisuseError, NodeType, RuntimeClosedError

from .._core.lifecycle import Engine
from .._core.task import enclosing_tasks
from .._describe.definition import WorkerDefinition
from .._describe.ports import Transport, WorkerAddress
from .._describe.services import RuntimeServices
from .replica import Keeper, Replica


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkerInfo:
    """A snapshot of one registered worker. `active` counts this runtime's calls in flight on it."""

    address: WorkerAddress
    capabilities: tuple[str, ...]
    available: bool
    active: int
    concurrency: float
    remote: bool = False


class WorkerHandle:
    """Controls one registered worker, local or remote."""

    def __init__(self, engine: Engine, keeper: Keeper) -> None:
        self._engine = engine
        self._keeper = keeper
        self._replica = keeper.replica

    @property
    def address(self) -> WorkerAddress:
        """Where the worker is. `address.worker_id` is what pins name."""
        return self._replica.address

    def set_available(self, available: bool) -> None:
        """Pause or resume routing to the worker. Calls in flight go on."""
        self._replica.available = available and not self._keeper.disposed.is_set()
        self._engine.router.offer(self._replica)

    def unregister(self) -> bool:
        """Stop routing to the worker, and say whether it was registered. Its resources stay until a close."""
        removed = self._engine.router.remove(self._replica)
        if not self._keeper.has_resources:
            self._engine.keepers.pop(self._keeper, None)
        return removed

    async def close(self) -> None:
        """Unregister, wait for the calls in flight, and dispose, once. Raises what disposing raised."""
        if any(b.step and b.step.replica is self._replica for b in enclosing_tasks(self._engine)):
            raise MisuseError(
                "A worker's close() waits for its handlers, so they cannot wait for it. Call unregister().",
                code="CLOSE_FROM_INSIDE",
            )
        self.unregister()
        await self._keeper.close()
        self._engine.keepers.pop(self._keeper, None)
        if self._keeper.failure is not None:
            raise self._keeper.failure

    def __repr__(self) -> str:
        return f"<WorkerHandle {self.address.worker_id!r} of type {self.address.worker_type!r}>"


class Registry:
    def __init__(
        self, engine: Engine, host_id: str, process_id: str, transports: Iterable[Transport]
    ) -> None:
        self.engine = engine
        self.host_id = host_id
        self.process_id = process_id
        self.transports: dict[str, Transport] = {}
        for transport in transports:
            self.install(transport)

    def install(self, transport: Transport) -> None:
        if self.transports.setdefault(transport.id, transport) is not transport:
            raise MisuseError(f"Two transports have the id {transport.id!r}.")

    def uninstall(self, transport: Transport) -> None:
        if self.transports.get(transport.id) is transport:
            del self.transports[transport.id]

    async def add_local(
        self, definition: WorkerDefinition, id: str | None, services: RuntimeServices | None
    ) -> WorkerHandle:
        if not isinstance(definition, WorkerDefinition):
            raise MisuseError(
                f"Expected what define_worker or create_..._worker() returns, not {definition!r}."
            )
        if not isinstance(services, RuntimeServices | None):
            raise ConfigError("services must be what create_runtime_services(...) returns.")
        engine = self.engine
        id = new_id() if id is None else id
        engine.router.check_id_is_free(id)
        replica = Replica(
            address=WorkerAddress(
                worker_id=id, worker_type=definition.type, host_id=self.host_id, process_id=self.process_id
            ),
            capabilities={name: definition.nodes[name].node for name in definition.expose},
            concurrency=definition.concurrency,
            distance=0,
            handlers={name: node.handler for name, node in definition.nodes.items()},
            services=services or engine.services,
            config=definition.config,
        )
        keeper = Keeper(replica, definition)
        engine.keepers[keeper] = None
        try:
            if keeper.has_resources:
                engine.spawn(keeper.keep, engine.interrupt)
                await keeper.ready.wait()
            if keeper.failure is not None:
                raise keeper.failure
            if keeper not in engine.keepers:
                raise RuntimeClosedError(f"The runtime closed while worker {id!r} was starting.")
            engine.router.add(replica)
        except BaseException:
            keeper.retire()
            await wait_despite_cancel(keeper.disposed)
            engine.keepers.pop(keeper, None)
            raise
        return WorkerHandle(engine, keeper)

    def add_remote(
        self,
        address: WorkerAddress,
        capabilities: Iterable[NodeType[Any, Any] | str],
        transport_id: str,
        concurrency: float | None,
    ) -> WorkerHandle:
        if transport_id not in self.transports:
            raise MisuseError(
                f"No transport has the id {transport_id!r}. Pass it in Runtime(transports=[...])."
            )
        if (address.host_id, address.process_id) == (self.host_id, self.process_id):
            raise MisuseError(
                f"Worker {address.worker_id!r} is not remote: it has this runtime's host and process."
            )
        if isinstance(capabilities, str | NodeType):
            raise MisuseError(f"capabilities must be a list: write [{capabilities!r}].")
        nodes: Mapping[str, NodeType[Any, Any]] = {str(node): as_node_type(node) for node in capabilities}
        replica = Replica(
            address=address,
            capabilities=nodes,
            concurrency=math.inf if concurrency is None else LIMIT.check("concurrency", concurrency),
            distance=1 if address.host_id == self.host_id else 2,
            transport=self.transports[transport_id],
            services=self.engine.services,
        )
        self.engine.router.add(replica)
        return WorkerHandle(self.engine, Keeper(replica, None))


def describe_workers(engine: Engine) -> list[WorkerInfo]:
    return [
        WorkerInfo(
            address=replica.address,
            capabilities=tuple(replica.capabilities),
            available=replica.available and (replica.transport is None or replica.transport.available),
            active=replica.active,
            concurrency=replica.concurrency,
            remote=replica.transport is not None,
        )
        for replica in engine.router.replicas.values()
    ]
