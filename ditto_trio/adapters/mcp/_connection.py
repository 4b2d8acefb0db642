"""A connection to an MCP server: one session at a time, and a new one when the server has forgotten it."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Literal, TypeVar

import anyio
from anyio.abc import TaskGroup
from mcp import Client, MCPError, types
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from ditto_trio._support.rules import SECONDS, TEXT
from ditto_trio._support.text import well_formed
from ditto_trio._support.waiting import wait_despite_cancel
from ditto_trio.contracts import ErrorInfo, JsonObject, JsonValue, Reference
from ditto_trio.workers.interaction import InteractionError, ToolResult

from ._session import OpenTransport, Session

T = TypeVar("T")

logger = logging.getLogger("ditto_trio.mcp")

MAX_MESSAGE_BYTES = 16 * 1024 * 1024

# The SDK also uses these codes for an answer that was lost or unreadable.
_NO_ANSWER = (types.CONNECTION_CLOSED, types.REQUEST_TIMEOUT, types.INTERNAL_ERROR, types.PARSE_ERROR)
# For these two, only its words differ from a server's refusal.
_TAKEN_BUT_NOT_ANSWERED = ("server answered a request with 202", "Unexpected content type")


class _Sessions:
    """The sessions of one connection. All but the current one are opening or closing."""

    _current: Session

    def __init__(self, label: str, open_transport: OpenTransport, timeout: float, group: TaskGroup) -> None:
        self.label = label
        self._open_transport = open_transport
        self._timeout = timeout
        self._group = group
        self._sessions: list[Session] = []
        self._opening = anyio.Lock(fast_acquire=True)
        self._closing = False

    async def open(self) -> Client:
        """Start a session, and make it the current one once the server has answered."""
        session = Session()
        self._sessions = [session, *(other for other in self._sessions if not other.closed.is_set())]
        self._group.start_soon(session.hold, self._open_transport)
        try:
            with anyio.move_on_after(self._timeout):
                await session.settled.wait()
            if session.client is None:
                raise self.unavailable(_why(session.failure, self._timeout)) from session.failure
        except BaseException:
            session.request_close()
            raise
        self._current = session
        return session.client

    async def request(self, send: Callable[[Client], Awaitable[T]]) -> T:
        """Send a request. A server that has forgotten the session did not run it, so it is sent once more."""
        with suppress(SessionNotFoundError):
            return await self._send(send)
        return await self._send(send)

    async def _send(self, send: Callable[[Client], Awaitable[T]]) -> T:
        async with self._opening:
            if self._current.expired and not self._closing:
                await self.open()
        session = self._current
        if session.client is None:
            raise self.unavailable("is no longer connected") from session.failure
        with session.in_use():
            try:
                return await send(session.client)
            except SessionNotFoundError:
                session.expired = True
                raise

    def request_close(self) -> list[anyio.Event]:
        """Close every session, and give the events that say when they have."""
        self._closing = True
        for session in self._sessions:
            session.request_close()
        return [session.closed for session in self._sessions]

    def unavailable(self, what: str) -> InteractionError:
        return InteractionError(f"The MCP server {self.label} {what}.", code="MCP_UNAVAILABLE")


class McpConnection:
    """An open connection to an MCP server, for an agent's `tools` or an interaction worker's `mcp`.

    An agent knows it by `name`, which is the server's own unless one was given when connecting.

    In a result, text blocks become text parts, resource links `references`, and other blocks JSON parts. A
    model is not sent structured content that only repeats the text. Any task may call `aclose()` early.
    """

    def __init__(self, name: str, sessions: _Sessions) -> None:
        self.name = name
        self._sessions = sessions

    async def list_tools(self, cursor: str | None = None) -> JsonObject:
        """Give one page of the server's tools."""
        try:
            page = await self._sessions.request(lambda client: client.list_tools(cursor=cursor))
        except InteractionError:
            raise
        except Exception as error:
            raise self._sessions.unavailable("did not list its tools") from error
        return page.model_dump(mode="json", by_alias=True, exclude_none=True)

    async def call_tool(self, name: str, arguments: JsonObject) -> ToolResult:
        """Call a tool. A cancellation is passed on to the server."""
        sent = well_formed(dict(arguments))
        try:
            return _as_result(await self._sessions.request(lambda client: client.call_tool(name, sent)))
        except InteractionError:
            raise
        except Exception as error:
            if isinstance(error, MCPError) and _is_refusal(error):
                return _unsuccessful("failed", "MCP_TOOL_ERROR", f"The server refused: {error.message}")
            logger.warning(
                "The MCP server %s gave no answer to %r", self._sessions.label, name, exc_info=True
            )
            return _unsuccessful("unknown", "MCP_NO_ANSWER", "No valid answer came. The tool may have run.")

    async def aclose(self) -> None:
        """Close the connection and wait for that, even when cancelled. Any task may, any number of times."""
        for closed in self._sessions.request_close():
            await wait_despite_cancel(closed)


@asynccontextmanager
async def connect(
    label: str, open_transport: OpenTransport, connect_timeout: float, name: str | None
) -> AsyncIterator[McpConnection]:
    """Hold a connection open for a block."""
    SECONDS.check("connect_timeout", connect_timeout)
    if name is not None:
        TEXT.check("name", name)
    await anyio.lowlevel.checkpoint()
    raised: BaseException | None = None
    async with anyio.create_task_group() as group:
        sessions = _Sessions(label, open_transport, connect_timeout, group)
        try:
            about = (await sessions.open()).server_info
            yield McpConnection(name or (about.name.strip() if about else "") or "mcp", sessions)
        except BaseException as error:
            # Raised outside the task group, which would wrap it.
            raised = error
        sessions.request_close()
    if raised is not None:
        raise raised


def _is_refusal(error: MCPError) -> bool:
    if isinstance(error, SessionNotFoundError):
        return True
    return error.code not in _NO_ANSWER and not error.message.startswith(_TAKEN_BUT_NOT_ANSWERED)


def _why(failure: BaseException | None, timeout: float) -> str:
    if failure is None:
        return f"did not answer within {timeout:g} s. If it is slow to start, raise connect_timeout"
    if isinstance(failure, OSError):
        return f"could not be started: {failure.strerror}"
    if isinstance(failure, ConnectionClosedError):
        return "could not be reached, or ended before it answered. Check the address, or its error output"
    return "refused the connection or does not speak MCP. Check the address and the credentials"


def _unsuccessful(status: Literal["failed", "unknown"], code: str, message: str) -> ToolResult:
    return ToolResult(status=status, error=ErrorInfo(code=code, message=message))


def _as_result(answer: types.CallToolResult) -> ToolResult:
    parts: list[JsonValue] = []
    references = []
    for block in answer.content:
        if isinstance(block, types.ResourceLink):
            references.append(Reference(uri=str(block.uri), media_type=block.mime_type))
        elif isinstance(block, types.TextContent):
            parts.append({"type": "text", "text": block.text})
        else:
            parts.append(
                {"type": "json", "data": block.model_dump(mode="json", by_alias=True, exclude_none=True)}
            )
    error = ErrorInfo(code="MCP_TOOL_ERROR", message="The tool reported an error.")
    return ToolResult(
        status="failed" if answer.is_error else "success",
        error=error if answer.is_error else None,
        content=parts,
        structured_content=answer.structured_content,
        references=references or None,
    )
