"""Node's IPC framing on a Unix socket: one JSON document on each line."""

import os
import re
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio

from ditto_trio._support.kept import uninterrupted
from ditto_trio._support.processes import inherited_channel
from ditto_trio._support.wakeup import Wakeup
from ditto_trio._support.wire_text import is_id, load
from ditto_trio.contracts import ConfigError, ContractError

PROTOCOL = "ditto:invoke:1"
LINE_LIMIT = 16 * 2**20

_BACKLOG = 2**20  # bytes unsent, past which requests and reports wait
_FLUSH_TIMEOUT = 5.0

# Both implementations begin a packet like this, so the call behind an unreadable one can still be told.
_HEAD = re.compile(rb'\{"protocol":"ditto:invoke:1","kind":"(\w+)","id":"([\w-]{1,256})"')

Hear = Callable[[str, str, dict[str, Any] | ContractError], None]
"""Takes a packet's kind, its id, and the packet or the reason why it cannot be read."""


def packet(kind: str, id: str, **fields: Any) -> dict[str, Any]:
    return {"protocol": PROTOCOL, "kind": kind, "id": id, **fields}


@asynccontextmanager
async def open_channel(given: socket.socket | None) -> "AsyncIterator[Channel]":
    """Use `given` or the inherited channel, which stays open afterwards. Leaving sends what is unsent."""
    descriptor = inherited_channel() if given is None else given.fileno()
    try:
        os.set_inheritable(descriptor, False)  # or a grandchild would hide this process's end from the peer
        own = socket.fromfd(descriptor, socket.AF_UNIX, socket.SOCK_STREAM)
    except OSError as error:
        raise ConfigError(f"The IPC channel is not an open socket: {error.strerror}.") from error
    with own:
        own.setblocking(False)
        channel = Channel(own)
        async with anyio.create_task_group() as group:
            group.start_soon(uninterrupted(channel.write_backlog))
            yield channel
            with anyio.move_on_after(_FLUSH_TIMEOUT):
                await channel.room(0)
            group.cancel_scope.cancel()


class Channel:
    def __init__(self, sock: socket.socket) -> None:
        self.open = True
        self._socket = sock
        self._unsent = bytearray()
        self._backlogged = Wakeup()
        self._progress = Wakeup()

    def send(self, text: bytes) -> None:
        """Send a whole line, without waiting. Whoever can wait, awaits `room` first."""
        if self.open:
            was_idle = not self._unsent
            self._unsent += text
            self._unsent += b"\n"
            if was_idle:
                self._write()
                if self._unsent:
                    self._backlogged.notify()

    async def room(self, backlog: int = _BACKLOG) -> None:
        while len(self._unsent) > backlog:
            await self._progress.wait()

    async def read(self, limit: float, hear: Hear) -> None:
        """Pass on packets until the peer has gone. Lines that are not ours are skipped."""
        line, too_long = bytearray(), False
        while piece := await self._receive():
            *ends, rest = piece.split(b"\n")
            for end in ends:
                if not too_long:
                    line += end
                    _deliver(line, limit, hear)
                line, too_long = bytearray(), False
            if not too_long:
                line += rest
                if too_long := len(line) > limit:
                    _deliver(line, limit, hear)
        self._lose_peer()

    async def _receive(self) -> bytes:
        while True:
            await anyio.wait_readable(self._socket)
            try:
                return self._socket.recv(2**16)
            except BlockingIOError:
                continue
            except OSError:
                return b""

    def _write(self) -> None:
        try:
            with suppress(BlockingIOError):
                del self._unsent[: self._socket.send(self._unsent)]
        except OSError:
            self._lose_peer()

    async def write_backlog(self) -> None:
        """Send, for as long as the channel is open, what did not fit the socket at once."""
        while True:
            while self._unsent:
                await anyio.wait_writable(self._socket)
                self._write()
                self._progress.notify()
            await self._backlogged.wait()

    def _lose_peer(self) -> None:
        self.open = False
        self._unsent.clear()
        self._progress.notify()


def _deliver(line: bytearray, limit: float, hear: Hear) -> None:
    try:
        if len(line) > limit:
            raise ContractError(f"it is larger than {limit:.0f} bytes")
        data = load(line)
    except ContractError as error:
        if head := _HEAD.match(line):
            hear(head[1].decode(), head[2].decode(), error)
    else:
        ours = type(data) is dict and data.get("protocol") == PROTOCOL
        if ours and type(data.get("kind")) is str and is_id(data.get("id")):
            hear(data["kind"], data["id"], data)
