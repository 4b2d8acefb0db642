"""Reading standard input so that a cancellation ends the wait, which a read in a thread does not allow."""

import os
import stat

import anyio
from anyio.abc import ByteReceiveStream
from anyio.streams.buffered import BufferedByteReceiveStream

from ditto_trio.contracts import ContractError

from .waiting import in_thread

MAX_LINE_BYTES = 16 * 1024 * 1024


class _Descriptor(ByteReceiveStream):
    def __init__(self, fd: int) -> None:
        self._fd = fd
        mode = os.fstat(fd).st_mode
        self._can_wait = os.isatty(fd) or stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)

    async def receive(self, max_bytes: int = 65536) -> bytes:
        if self._can_wait:
            await anyio.wait_readable(self._fd)
            data = os.read(self._fd, max_bytes)
        else:  # a file, which an event loop cannot watch
            data = await in_thread(lambda: os.read(self._fd, max_bytes))
        if not data:
            raise anyio.EndOfStream
        return data

    async def aclose(self) -> None:
        """Leave the descriptor to its owner."""


class Lines:
    """The lines of a terminal, a pipe or a file, in UTF-8."""

    def __init__(self, fd: int) -> None:
        self._bytes = BufferedByteReceiveStream(_Descriptor(fd))

    async def read(self) -> str:
        """Give the next line with its line break, or `""` at the end."""
        try:
            line = await self._bytes.receive_until(b"\n", MAX_LINE_BYTES) + b"\n"
        except anyio.IncompleteRead:
            line = await self._bytes.receive(len(self._bytes.buffer)) if self._bytes.buffer else b""
        except anyio.DelimiterNotFound:
            raise ContractError(f"A line of input is longer than {MAX_LINE_BYTES} bytes.") from None
        return line.decode("utf-8-sig", "replace")
