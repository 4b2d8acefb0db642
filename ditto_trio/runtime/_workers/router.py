"""Choosing a replica for a call, and counting its capacity.

Every `acquire` or `wait` that gives a replica takes one of its slots, and is paired with one `release`.
A slot that comes free goes to the longest waiter that can use it, before any new call can take it.

Nobody tells us when a remote worker has room again. One that refuses a call gets a *window*: waiters are sent
to it only while fewer calls than that are in flight. The window widens as time passes without a refusal, so
the number of refused requests does not grow with the number of waiters.
"""

import itertools
import math
from collections import OrderedDict, deque
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import anyio

from ditto_trio._support.wakeup import Wakeup
from ditto_trio.contracts import MisuseError, NodeType, NoWorkerAvailableError

from .replica import Replica

_REMOTE_POLL = 0.05


@dataclass(slots=True, eq=False)
class Waiter:
    """A call's place in the queue, which it keeps if a worker refuses it."""

    node: str
    pin: str | None
    needs_a_worker: bool  # it gives up if no replica has its node
    avoid: set[Replica] = field(default_factory=set)
    was_refused: bool = False
    ticket: int | None = None
    granted: Replica | None = None
    wakeup: Wakeup = field(default_factory=Wakeup)


class Router:
    def __init__(self) -> None:
        self.replicas: dict[str, Replica] = {}
        # For each node, one ring of replicas per distance. Turning a ring is the rotation.
        self._rings: dict[str, tuple[deque[Replica], ...]] = {}
        self._queues: dict[tuple[str, str | None], OrderedDict[Waiter, None]] = {}  # by node and pin
        self._tickets = itertools.count()
        self._declared: dict[str, NodeType[Any, Any]] = {}

    def check_id_is_free(self, id: str) -> None:
        if not isinstance(id, str) or not id.strip():
            raise MisuseError(f"A worker's id must be a non-blank string, not {id!r}.")
        if id in self.replicas:
            raise MisuseError(f"A worker with the id {id!r} is registered already.")

    def add(self, replica: Replica) -> None:
        self.check_id_is_free(replica.address.worker_id)
        self.replicas[replica.address.worker_id] = replica
        for name, node in replica.capabilities.items():
            self._rings.setdefault(name, (deque(), deque(), deque()))[replica.distance].append(replica)
            if _is_typed(node):
                self._declared[name] = node
        self.offer(replica)
        for queue in self._queues.values() if replica.transport else ():
            next(iter(queue)).wakeup.notify()

    def remove(self, replica: Replica) -> bool:
        if self.replicas.get(replica.address.worker_id) is not replica:
            return False
        del self.replicas[replica.address.worker_id]
        for name in replica.capabilities:
            self._rings[name][replica.distance].remove(replica)
            for pin in (None, replica.address.worker_id):
                for waiter in () if self.exposes(name, pin) else self._queues.get((name, pin), ()):
                    waiter.wakeup.notify()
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

    def exposes(self, node: str, pin: str | None) -> bool:
        if pin is None:
            return any(self._rings.get(node, ()))
        return pin in self.replicas and node in self.replicas[pin].capabilities

    def is_awaited(self, node: str, pin: str | None) -> bool:
        return (node, pin) in self._queues

    async def wait(self, waiter: Waiter) -> Replica | None:
        queue = self._queues.setdefault((waiter.node, waiter.pin), OrderedDict())
        queue[waiter], waiter.granted = None, None
        if waiter.ticket is None:
            waiter.ticket = next(self._tickets)
        else:
            queue.move_to_end(waiter, last=False)
        # A slot may have come free while this call was out at a remote worker, and nobody was queueing.
        for replica in self._rings[waiter.node][0] if waiter.was_refused else ():
            self.offer(replica)
        try:
            while waiter.granted is None:
                if waiter.needs_a_worker and not self.exposes(waiter.node, waiter.pin):
                    self._leave(waiter)
                    break
                # The first in the queue looks at the remote workers for all of them.
                remote = self._remote(waiter.node) if next(iter(queue)) is waiter else []
                for replica in remote:
                    self.offer(replica)
                if waiter.granted is None:
                    with anyio.move_on_after(_REMOTE_POLL if remote else math.inf):
                        await waiter.wakeup.wait()
        except BaseException:
            if waiter.granted is None:
                self._leave(waiter)
            else:
                self.release(waiter.granted)
            raise
        return waiter.granted

    def _leave(self, waiter: Waiter) -> None:
        queue = self._queues[waiter.node, waiter.pin]
        del queue[waiter]
        if not queue:
            del self._queues[waiter.node, waiter.pin]
        elif self._remote(waiter.node):
            next(iter(queue)).wakeup.notify()

    def refused(self, replica: Replica) -> None:
        """A remote worker has not taken a call, whose slot is about to be released."""
        replica.window, replica.widen_by = min(replica.window, replica.active - 1), 1
        replica.widen_at = anyio.current_time() + _REMOTE_POLL

    def release(self, replica: Replica) -> None:
        replica.active -= 1
        if self._queues:
            self.offer(replica)
        if replica.drained is not None and not replica.active:
            replica.drained.set()

    def offer(self, replica: Replica) -> None:
        """Hand a replica's free slots to waiters."""
        id = replica.address.worker_id
        if self.replicas.get(id) is not replica or not self._queues:
            return
        if replica.active >= replica.window and (now := anyio.current_time()) >= replica.widen_at:
            replica.window, replica.widen_at = replica.active + replica.widen_by, now + _REMOTE_POLL
            replica.widen_by *= 2
        keys = [(node, pin) for node in replica.capabilities for pin in (None, id)]
        while replica.has_room() and replica.active < replica.window:
            queues = (self._queues[key] for key in keys if key in self._queues)
            firsts = (next((each for each in queue if replica not in each.avoid), None) for queue in queues)
            waiter = min(filter(None, firsts), key=lambda each: each.ticket or 0, default=None)
            if waiter is None:
                return
            replica.active += 1
            waiter.granted = replica
            waiter.wakeup.notify()
            self._leave(waiter)

    def _remote(self, node: str) -> list[Replica]:
        return [replica for ring in self._rings.get(node, ())[1:] for replica in ring]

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
