"""The caller's end of every transport: sending a call, passing on its reports, and stopping it.

Invariants:

1. Everything that can go wrong with a call ends as its `Reply`, and the first reply stands.
2. A call is "refused" only if its request never left, or the worker said that no handler ran.
3. A call that is cancelled or times out after it was sent asks the worker to stop, and waits `stop_timeout`
   for its reply. Only that reply confirms the stop.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypedDict, Unpack

import anyio

from ditto_trio._support.kept import uninterrupted
from ditto_trio._support.rules import DELAY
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

from ._artifacts import INLINE_LIMIT, PayloadCodec, logger, release_quietly
from ._checks import check_bytes
from ._directory import register_directory
from ._replies import Reply, error_for, invalid_reply, read_reply
from ._wire import REPORT_WINDOW, write_envelope


class TransportOptions(TypedDict, total=False):
    """The keyword options of every built-in transport."""

    timeout: float
    """Seconds that one call may take, after which it is stopped. 30 by default."""
    stop_timeout: float
    """Seconds to wait for word that a stopped call has ended. 5 by default."""
    remote_cancel: bool
    """Whether a cancel reaches the handler, as it does by default. If not, it ends only the caller's wait."""
    inline_limit_bytes: float
    """If the runtime has an artifact store, larger inputs go through it. 65,536 by default."""


class Pending:
    """One call on its way, and the mailbox for what the worker says about it."""

    def __init__(self, invocation: Invocation) -> None:
        self.invocation = invocation
        self.id = invocation.id
        self.text = b""
        self.sent = False
        self.stopping = False
        self.reply: Reply | None = None
        self.reports: deque[JsonValue] = deque()
        self._changed: anyio.Event | None = None

    def end(self, reply: Reply) -> None:
        if self.reply is None:
            self.reply = reply
            self.wake()

    def hear(self, message: JsonValue) -> None:
        """Take a report or a reply from the worker."""
        if type(message) is not dict or "report" not in message:
            self.end(read_reply(self.id, message))
        elif len(self.reports) >= REPORT_WINDOW and not self.stopping:
            self.end(invalid_reply("it holds more reports than were asked for"))
        elif self.invocation.report is not None and not self.stopping:
            self.reports.append(message["report"])
            self.wake()

    def wake(self) -> None:
        if self._changed is not None:
            self._changed.set()
            self._changed = None

    async def changed(self) -> None:
        self._changed = self._changed or anyio.Event()
        await self._changed.wait()


class RemoteTransport(ABC):
    """A built-in `Transport`, as `create_http_transport` and its siblings give it. Not for subclassing."""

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
        self._inline_limit = check_bytes("inline_limit_bytes", inline_limit, least=0)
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

        `nodes` gives types to your own nodes, for graphs that name them by plain strings. On NATS, which has
        no list of workers, they are the nodes to route there. A worker whose id is taken already is
        registered as `"<its id>@<this transport's id>"`.
        """
        if isinstance(nodes, str | NodeType):
            raise ConfigError(f"nodes must be a list: write [{nodes!r}].")
        nodes = list(nodes)
        return register_directory(runtime, self, await self._directory(nodes), nodes, self._true_addresses)

    async def invoke(self, invocation: Invocation) -> Any:
        """Carry one call. The runtime calls this; see `Transport`."""
        uninterrupted(RemoteTransport.invoke)  # or Ctrl-C could leave a request written by half, or twice
        call = Pending(invocation)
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
                target = self._true_addresses.get(invocation.target, invocation.target)
                # The worker stops by itself a little after we would ask it to, in case we are gone by then.
                stop_after = self._timeout + self._stop_timeout / 2 if self._remote_cancel else None
                call.text = self._dump(write_envelope(invocation, target, payload, stop_after=stop_after))
            except Exception as error:
                code = "INVALID_REQUEST" if isinstance(error, ContractError) else "ARTIFACT_STORE_FAILED"
                return call.end(Reply("refused", code, f"its request cannot be sent: {_reason(error)}"))
            if self._pending.setdefault(call.id, call) is not call:
                return call.end(Reply("refused", "INVALID_REQUEST", "a call with its id is in flight"))
            try:
                await self._converse(call)
            finally:
                del self._pending[call.id]
        finally:
            if payload is not None:
                await release_quietly(codec, payload)

    async def _converse(self, call: Pending) -> None:
        """Send the call and follow it to its end. Unless this is cancelled, it then has a reply."""
        try:
            with anyio.move_on_after(self._timeout) as timer:
                await anyio.lowlevel.checkpoint_if_cancelled()
                await self._room(call)
                if self._broken is not None:
                    call.end(self._broken)
                if call.reply is None:
                    call.sent = True
                    self._send(call)
                await self._follow(call)
        finally:
            call.stopping = True
            if call.sent and call.reply is None and self._remote_cancel:
                call.wake()
                with anyio.move_on_after(self._stop_timeout, shield=True):
                    self._cancel(call)
                    while call.reply is None:
                        await call.changed()
            elif call.sent and call.reply is None and call.invocation.report is not None:
                self._grant(call)  # the handler goes on, and may be waiting to report
        if call.reply is None or (call.reply.outcome == "cancelled" and timer.cancelled_caught):
            why = f"it took longer than the transport's timeout of {self._timeout:g} s"
            call.reply = Reply("unknown" if call.sent else "refused", "TIMEOUT", why)

    async def _follow(self, call: Pending) -> None:
        passed_on = 0
        while call.reports or call.reply is None:
            if not call.reports:
                await call.changed()
                continue
            assert call.invocation.report is not None
            try:
                await call.invocation.report(call.reports.popleft())
            except ContractError as error:  # too large for our own caller, and too late to tell the handler
                logger.warning("A report of %s was dropped. %s", call.invocation.node, error)
            passed_on += 1
            if passed_on % (REPORT_WINDOW // 2) == 0:
                self._grant(call)

    async def _output(self, invocation: Invocation, reply: Reply, codec: PayloadCodec) -> Any:
        try:
            with self._using_store(invocation):
                value = await codec.decode(reply.payload)
            output = invocation.node.output
            if output is Any and reply.node_result:
                output = NodeResult[Any]
            return value if output is Any else from_json(output, value, ignore_unknown=True)
        except Exception as error:
            why = f"it ran, but its result cannot be read: {_reason(error)}"
            raise error_for(Reply("unknown", "INVALID_RESPONSE", why), invocation) from error
        finally:
            await release_quietly(codec, reply.payload)

    def _using_store(self, invocation: Invocation) -> AbstractContextManager[object]:
        # Shielded, or a cancel could lose the reference to an artifact, or the result of a finished call.
        return nullcontext() if invocation.artifacts is None else anyio.fail_after(self._timeout, shield=True)

    def _close(self) -> None:
        for call in self._pending.values():
            if call.sent and self._remote_cancel:
                self._cancel(call)
        self._break("CHANNEL_CLOSED", "its transport is closed")

    def _break(self, code: str, why: str) -> None:
        """Refuse new calls, and end those in flight."""
        self._broken = Reply("refused", code, why)
        for call in self._pending.values():
            call.end(Reply("unknown", code, why) if call.sent else self._broken)

    # What each transport does its own way

    @abstractmethod
    def _dump(self, envelope: JsonObject) -> bytes:
        """Give the text of a request, or raise `ContractError`."""

    @abstractmethod
    async def _room(self, call: Pending) -> None:
        """Wait until the request may be sent, or end the call."""

    @abstractmethod
    def _send(self, call: Pending) -> None: ...

    @abstractmethod
    def _cancel(self, call: Pending) -> None: ...

    @abstractmethod
    def _grant(self, call: Pending) -> None:
        """Let the worker send half a window of reports more."""

    @abstractmethod
    async def _directory(self, nodes: list[NodeType[Any, Any] | str]) -> JsonValue:
        """Give the list of workers, in wire shape."""


def _reason(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "the artifact store did not answer"
    # The text of a store's own error may hold its password.
    return str(error).rstrip(".") if isinstance(error, DittoError) else f"{type(error).__name__} was raised"
