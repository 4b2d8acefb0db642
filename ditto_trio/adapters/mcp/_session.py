"""One MCP session, whatever carries it.

The SDK's client is a stack of task groups, which only the task that entered them may leave. So it lives in a
task of its own, and closing is a message to that task. The task is shielded: a runtime inside the block
can still finish its steps, and tell the server of their cancellation, after the block has been cancelled.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

import anyio
from mcp import Client
from mcp.client import Transport

from ditto_trio._support.waiting import first_error

OpenTransport: TypeAlias = Callable[[Callable[[], None]], Transport]
"""Opens the transport. Its argument is a function to call if the server goes away."""


class Session:
    """`client` is there from a successful handshake until the session begins to close."""

    def __init__(self) -> None:
        self.client: Client | None = None
        self.failure: BaseException | None = None
        self.expired = False
        self.settled = anyio.Event()
        self.closed = anyio.Event()
        self._closing = anyio.Event()
        self._scope = anyio.CancelScope(shield=True)
        self._requests = 0

    async def hold(self, open_transport: OpenTransport) -> None:
        """Be the session's task."""
        try:
            with self._scope:
                # A result that breaks the tool's own output schema still says what the tool did.
                transport = open_transport(self._note_end)
                async with Client(transport, cache=None, validate_tool_results=False) as self.client:
                    self.settled.set()
                    await self._closing.wait()
        except Exception as error:
            self.failure = first_error(error)
        finally:
            self.client = None
            self.settled.set()
            self.closed.set()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Count a request. An expired session closes after its last one, so that each gets its own answer."""
        self._requests += 1
        try:
            yield
        finally:
            self._requests -= 1
            if self.expired and not self._requests:
                self.request_close()

    def request_close(self) -> None:
        """Tell the task to close the session."""
        self.client = None
        self._closing.set()
        if not self.settled.is_set():
            self._scope.cancel()

    def _note_end(self) -> None:
        if self.client is not None:
            self.request_close()
