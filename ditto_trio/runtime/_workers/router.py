"""Choosing a replica for a call, and counting its capacity.

Every `acquire` or `wait` that gives a replica takes one of its slots, and is paired with one `release`.
A slot that comes free goes to the longest waiter that can use it, before any new call can take it.
"""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import anyio

from ditto_trio.contracts import GraphError, NodeType, NoWorkerAvailableError

from .replica import Replica


@dataclass(slots=True, eq=False)
class _Waiter:
    node: str
    pin: str | None
    avoid: Collection[Replica]
    granted: Replica | None = None
    woken: anyio.Event = field(default_factory=anyio.Event)


class Router:
    def __init__(self) -> None:
        self.replicas: dict[str, Replica] = {}
        # For each node, one ring of replicas per distance. Turning a ring is the rotation.
        self._rings: dict[str, tuple[deque[Replica], ...]] = {}
        self._waiters: dict[_Waiter, None] = {}
        self._declared: dict[str, NodeType[Any, Any]] = {}

    def check_id_is_free(self, id: str) -> None:
        if not isinstance(id, str) or not id.strip():
            raise GraphError(f"A worker's id must be a non-blank string, not {id!r}.")
        if id in self.replicas:
            raise GraphError(f"A worker with the id {id!r} is registered already.")

    def add(self, replica: Replica) -> None:
        self.check_id_is_free(replica.address.worker_id)
        self.replicas[replica.address.worker_id] = replica
        for name, node in replica.capabilities.items():
            self._rings.setdefault(name, (deque(), deque(), deque()))[replica.distance].append(replica)
            if _is_typed(node):
                self._declared[name] = node
        self.offer(replica)

    def remove(self, replica: Replica) -> bool:
        if self.replicas.get(replica.address.worker_id) is not replica:
            return False
        del self.replicas[replica.address.worker_id]
        for name in replica.capabilities:
            self._rings[name][replica.distance].remove(replica)
        return True

    def declared(self, node: NodeType[Any, Any]) -> NodeType[Any, Any]:
        """Give a node that a graph names by a plain string the types that its workers gave it."""
        return node if _is_typed(node) else self._declared.get(node.name, node)

    def acquire(self, node: str, pin: str | None, avoid: Collection[Replica]) -> Replica | None:
        if pin is not None:
            pinned = self.replicas.get(pin)
            if pinned is None or node not in pinned.capabilities or pinned in avoid or not pinned.has_room():
                return None
            pinned.active += 1
            return pinned
        for ring in self._rings.get(node, ()):
            turns = len(ring)
            while turns:
                turns -= 1
                replica = ring[0]
                ring.rotate(-1)
                if replica.has_room() and replica not in avoid:
                    replica.active += 1
                    return replica
        return None

    async def wait(self, node: str, pin: str | None, avoid: Collection[Replica]) -> Replica:
        waiter = _Waiter(node, pin, avoid)
        self._waiters[waiter] = None
        try:
            await waiter.woken.wait()
        except BaseException:
            self._waiters.pop(waiter, None)
            if waiter.granted is not None:
                self.release(waiter.granted)
            raise
        assert waiter.granted is not None
        return waiter.granted

    def release(self, replica: Replica) -> None:
        replica.active -= 1
        if self._waiters:
            self.offer(replica)
        if replica.drained is not None and not replica.active:
            replica.drained.set()

    def offer(self, replica: Replica) -> None:
        """Hand a replica's free slots to waiters."""
        id = replica.address.worker_id
        if self.replicas.get(id) is not replica:
            return
        served = []
        for waiter in self._waiters:
            if not replica.has_room():
                break
            if (
                waiter.node in replica.capabilities
                and waiter.pin in (None, id)
                and replica not in waiter.avoid
            ):
                replica.active += 1
                waiter.granted = replica
                waiter.woken.set()
                served.append(waiter)
        for waiter in served:
            del self._waiters[waiter]

    def has_remote(self, node: str) -> bool:
        return any(self._rings.get(node, ())[1:])

    def not_here(self, node: str) -> NoWorkerAvailableError:
        # One answer for every mismatch, so that a peer cannot tell a private node from a missing one.
        return NoWorkerAvailableError(f"No worker at that address exposes {node}.", node=node)

    def able(self, node: str, pin: str | None) -> list[Replica]:
        """Give the replicas that could take the call if they had room."""
        return [r for id, r in self.replicas.items() if node in r.capabilities and pin in (None, id)]

    def none_available(self, node: str, pin: str | None) -> NoWorkerAvailableError:
        """Explain why `acquire` gave nothing."""
        able = self.able(node, pin)
        if not able:
            why = f"no worker with the id {pin!r} exposes it" if pin else "no registered worker exposes it"
            advice = "Register one"
        else:
            full = all(replica.active >= replica.concurrency for replica in able)
            who = f"the pinned worker {pin!r} is" if pin else "all its workers are"
            why = f"{who} {'at capacity' if full else 'busy or unavailable'}"
            advice = "Add a replica, lower the run's concurrency, or pass wait_for_worker="
        return NoWorkerAvailableError(f"Cannot run {node}: {why}. {advice}.", node=node)


def _is_typed(node: NodeType[Any, Any]) -> bool:
    return node.input is not Any or node.output is not Any or node.idempotent is not False
