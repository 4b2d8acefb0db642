"""The caller's end of every transport: sending a call, passing on its reports, and stopping it.

Invariants:

1. Everything that can go wrong with a call ends as its `Reply`, and the first reply stands.
2. A call is "refused" only if its request never left, or the worker said that no handler ran.
3. A call that is cancelled or times out after it was sent asks the worker to stop, and waits `stop_timeout`
   for its reply. Only that reply confirms the stop.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, TypedDict, Unpack

import anyio

from ditto_trio._support.kept import uninterrupted
from ditto_trio._support.rules import DELAY
from ditto_trio._support.wire_text import dump
from ditto_trio.contracts import (
    ConfigError,
    ContractError,
    DittoError,
    JsonObject,
    JsonValue,
    NodeResult,
    NodeType,
    from_json,
)
from ditto_trio.runtime import Invocation, Runtime, WorkerAddress, WorkerHandle

from ._artifacts import INLINE_LIMIT, PayloadCodec, release_quietly
from ._call import Pending, RemoteCall
from ._checks import BODY_LIMIT, BYTES
from ._directory import built_in_node, register_directory, write_directory
from ._replies import Reply, error_for
from ._wire import ANYWHERE, write_envelope


class TransportOptions(TypedDict, total=False):
    """The keyword options of every `RemoteTransport`."""

    timeout: float
    """Seconds that one call may take, after which it is stopped. 30 by default."""
    stop_timeout: float
    """Seconds to wait for word that a stopped call has ended. 5 by default."""
    remote_cancel: bool
    """Whether a cancel reaches the handler, as it does by default. If not, it ends only the caller's wait."""
    inline_limit_bytes: float
    """If the runtime has an artifact store, larger inputs go through it. 65,536 by default."""


class RemoteTransport(ABC):
    """A `Transport` that speaks the wire format, with timeouts, confirmed stops, reports and artifacts.

    A subclass only moves messages. It implements the three `send_` methods, and gives what comes back to the
    `hear` method of the call in `calls`. A `Receiver` is the other end.
    """

    def __init__(self, id: str, **options: Unpack[TransportOptions]) -> None:
        if not isinstance(id, str) or not id.strip():
            raise ConfigError(f"A transport's id must be a non-blank string, not {id!r}.")
        if unknown := options.keys() - TransportOptions.__annotations__.keys():
            raise TypeError(f"A transport has no option {min(unknown)!r}.")
        self.id = id
        self._timeout = DELAY.check("timeout", options.get("timeout", 30))
        if not self._timeout:
            raise ConfigError("timeout must be more than 0 seconds. For no limit, use math.inf.")
        self._stop_timeout = DELAY.check("stop_timeout", options.get("stop_timeout", 5))
        self._remote_cancel = options.get("remote_cancel", True)
        inline_limit = options.get("inline_limit_bytes", INLINE_LIMIT)
        self._inline_limit = BYTES.check("inline_limit_bytes", inline_limit)
        self._true_addresses: dict[WorkerAddress, WorkerAddress] = {}  # of workers registered under other ids
        self._pending: dict[str, Pending] = {}
        self._broken: Reply | None = None  # why no call can be sent now

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id!r}>"

    @property
    def available(self) -> bool:
        """False while the transport is closed or has lost its connection."""
        return self._broken is None

    async def register_workers(
        self, runtime: Runtime, nodes: Iterable[NodeType[Any, Any] | str] = ()
    ) -> list[WorkerHandle]:
        """Install this transport in `runtime`, and register the workers at its other end.

        `nodes` gives types to your own nodes, for graphs that name them by plain strings. On a transport with
        no list of workers, such as NATS, they are the nodes to route there. A worker whose id is taken
        already is registered as `"<its id>@<this transport's id>"`.
        """
        if isinstance(nodes, str | NodeType):
            raise ConfigError(f"nodes must be a list: write [{nodes!r}].")
        nodes = list(nodes)
        directory = await self.list_workers([str(node) for node in nodes])
        return register_directory(runtime, self, directory, nodes, self._true_addresses)

    async def invoke(self, invocation: Invocation) -> Any:
        """Carry one call. The runtime calls this; see `Transport`."""
        uninterrupted(RemoteTransport.invoke)  # or Ctrl-C could leave a request written by half, or twice
        call = Pending(invocation, self._true_addresses.get(invocation.target, invocation.target))
        codec = PayloadCodec(invocation.artifacts, inline_limit_bytes=self._inline_limit)
        try:
            await self._carry(call, codec)
        except anyio.get_cancelled_exc_class():
            outcome = call.reply.outcome if call.reply else "unknown" if call.sent else "refused"
            invocation.stop_confirmed = outcome != "unknown"
            # A handler that ended by itself is recorded as it ended. The scope stays cancelled.
            if outcome not in ("succeeded", "failed"):
                raise
        assert call.reply is not None
        if call.reply.outcome != "succeeded":
            raise error_for(call.reply, invocation)
        return await self._output(invocation, call.reply, codec)

    async def _carry(self, call: Pending, codec: PayloadCodec) -> None:
        invocation, payload = call.invocation, None
        try:
            try:
                with self._using_store(invocation):
                    payload = await codec.encode(invocation.input)
                # The worker stops by itself a little after we would ask it to, in case we are gone by then.
                stop_after = self._timeout + self._stop_timeout / 2 if self._remote_cancel else None
                envelope = write_envelope(invocation, call.target, payload, stop_after=stop_after)
                call.request = self.dump_request(envelope)
            except Exception as error:
                code = "INVALID_REQUEST" if isinstance(error, ContractError) else "ARTIFACT_STORE_FAILED"
                return call.refuse(code, f"its request cannot be sent: {_reason(error)}")
            if self._pending.setdefault(call.id, call) is not call:
                return call.refuse("INVALID_REQUEST", "a call with its id is in flight")
            try:
                await self._converse(call)
            finally:
                del self._pending[call.id]
        finally:
            if payload is not None:
                await release_quietly(codec, payload)

    async def _converse(self, call: Pending) -> None:
        """Send the call and follow it to its end. Unless this is cancelled, it then has a reply."""
        call.timer = timer = anyio.move_on_after(self._timeout)
        try:
            with timer:
                await anyio.lowlevel.checkpoint_if_cancelled()
                await self.wait_for_room(call)
                if self._broken is not None:
                    call.end(self._broken)
                if call.reply is None:
                    call.sent = True
                    self.send_request(call)
                await call.follow(self.send_more)
        finally:
            call.stopping = True
            if call.sent and call.reply is None:
                await self._stop(call)
            if call.reports:
                await call.pass_on_last_reports()
        if call.reply is None or (call.reply.outcome == "cancelled" and timer.cancelled_caught):
            why = f"it took longer than the transport's timeout of {self._timeout:g} s"
            call.reply = Reply("unknown" if call.sent else "refused", "TIMEOUT", why)

    async def _stop(self, call: Pending) -> None:
        if self._remote_cancel:
            call.changed.notify()
            with anyio.move_on_after(self._stop_timeout, shield=True):
                self.send_cancel(call)
                while call.reply is None:
                    await call.changed.wait()
        elif call.invocation.report is not None:
            self.send_more(call)  # the handler goes on, and may be waiting to report

    async def _output(self, invocation: Invocation, reply: Reply, codec: PayloadCodec) -> Any:
        try:
            with self._using_store(invocation):
                value = await codec.decode(reply.payload)
            return _rebuild(value, invocation.node, reply.node_result)
        except Exception as error:
            why = f"it ran, but its result cannot be read: {_reason(error)}"
            raise error_for(Reply("unknown", "INVALID_RESPONSE", why), invocation) from error
        finally:
            await release_quietly(codec, reply.payload)

    def _using_store(self, invocation: Invocation) -> AbstractContextManager[object]:
        # Shielded, or a cancel could lose the reference to an artifact, or the result of a finished call.
        return nullcontext() if invocation.artifacts is None else anyio.fail_after(self._timeout, shield=True)

    # What a subclass uses

    @property
    def calls(self) -> Mapping[str, RemoteCall]:
        """The calls in flight, by their ids."""
        return self._pending

    def mark_disconnected(self, code: str, why: str) -> None:
        """End the calls in flight, and refuse new ones. `why` is a clause for their errors' messages."""
        self._broken = Reply("refused", code, why)
        for call in self._pending.values():
            call.end(Reply("unknown", code, why) if call.sent else self._broken)

    def mark_connected(self) -> None:
        """Take calls again."""
        self._broken = None

    def close(self) -> None:
        """Ask the workers to stop the calls in flight, end those as `unknown`, and refuse new ones."""
        for call in self._pending.values():
            if call.sent:
                self._abandon(call)
        self.mark_disconnected("CHANNEL_CLOSED", "its transport is closed")

    def give_up(self, call: RemoteCall, code: str, why: str) -> None:
        """End one call as `unknown`, and ask its worker to stop it in case that is still there."""
        call.lose(code, why)
        self._abandon(call)

    def _abandon(self, call: RemoteCall) -> None:
        if self._remote_cancel:
            self.send_cancel(call)

    # What a subclass implements. The `send_` methods queue a message: they neither wait nor raise.

    @abstractmethod
    def send_request(self, call: RemoteCall) -> None:
        """Send `call.request`, for the worker's `Receiver.answer`."""

    @abstractmethod
    def send_cancel(self, call: RemoteCall) -> None:
        """Send `call.id`, for the worker's `Receiver.cancel`."""

    @abstractmethod
    def send_more(self, call: RemoteCall) -> None:
        """Send `call.id`, for the worker's `Receiver.more`."""

    def dump_request(self, envelope: JsonObject) -> bytes:
        """Give the text of a request, or raise `ContractError`. By default it is JSON of at most 1 MiB."""
        return dump(envelope, BODY_LIMIT)

    async def wait_for_room(self, call: RemoteCall) -> None:  # noqa: B027 (optional)
        """Wait until a request may be sent, or end its call. By default there is always room."""

    async def list_workers(self, nodes: Sequence[str]) -> JsonValue:
        """Give the workers at the other end, in wire shape.

        By default there is one that offers `nodes`, and stands for whichever worker a request reaches.
        """
        if not nodes:
            raise ConfigError(
                f"Transport {self.id!r} keeps no list of workers. Name the nodes to route there: nodes=[...]."
            )
        address = WorkerAddress(
            worker_id=self.id, worker_type=ANYWHERE, host_id=ANYWHERE, process_id=ANYWHERE
        )
        return write_directory([(address, nodes)])


def _rebuild(value: JsonValue, node: NodeType[Any, Any], is_node_result: bool) -> Any:
    if node.output is not Any:
        return from_json(node.output, value, ignore_unknown=True)
    if (output := built_in_node(node.name).output) is not Any:
        with suppress(ContractError):  # a worker may use a built-in name for something of its own
            return from_json(output, value, ignore_unknown=True)
    return from_json(NodeResult[Any], value, ignore_unknown=True) if is_node_result else value


def _reason(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "the artifact store did not answer"
    # The text of a store's own error may hold its password.
    return str(error).rstrip(".") if isinstance(error, DittoError) else f"{type(error).__name__} was raised"
