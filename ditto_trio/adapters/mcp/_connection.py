"""One MCP session, whatever carries it.

The SDK's client is a stack of task groups, which only the task that entered them may leave. So it lives in a
task of its own, and closing is a message to that task. The task is shielded: a runtime inside the block
can still finish its steps, and tell the server of their cancellation, after the block has been cancelled.
"""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Literal

import anyio
from mcp import Client, MCPError, types
from mcp.client import Transport
from mcp.shared.exceptions import ConnectionClosedError

from ditto_trio._support.rules import SECONDS
from ditto_trio._support.waiting import first_error, wait_despite_cancel
from ditto_trio.contracts import ErrorInfo, JsonObject, JsonValue, Reference
from ditto_trio.workers.interaction import InteractionError, ToolResult

logger = logging.getLogger("ditto_trio.mcp")

MAX_MESSAGE_BYTES = 16 * 1024 * 1024

# The SDK also uses these codes for an answer that was lost or unreadable.
_NO_ANSWER = (types.CONNECTION_CLOSED, types.REQUEST_TIMEOUT, types.INTERNAL_ERROR, types.PARSE_ERROR)


class McpConnection:
    """An open connection to an MCP server, for `create_interaction_worker(mcp={name: connection})`."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._client: Client | None = None
        self._failure: BaseException | None = None
        self._scope = anyio.CancelScope(shield=True)
        self._settled = anyio.Event()
        self._closing = anyio.Event()
        self._closed = anyio.Event()

    async def list_tools(self, cursor: str | None = None) -> JsonObject:
        """Give one page of the server's tools."""
        client = self._open_client()
        try:
            page = await client.list_tools(cursor=cursor)
        except Exception as error:
            raise self._unavailable("did not list its tools") from error
        return page.model_dump(mode="json", by_alias=True, exclude_none=True)

    async def call_tool(self, name: str, arguments: JsonObject) -> ToolResult:
        """Call a tool. A cancellation is passed on to the server."""
        client = self._open_client()
        try:
            return _as_result(await client.call_tool(name, dict(arguments)))
        except Exception as error:
            if isinstance(error, MCPError) and error.code not in _NO_ANSWER:
                return _unsuccessful("failed", "MCP_TOOL_ERROR", f"The server refused: {error.message}")
            logger.warning("The MCP server %s gave no answer to %r", self._label, name, exc_info=True)
            return _unsuccessful("unknown", "MCP_NO_ANSWER", "No valid answer came. The tool may have run.")

    async def aclose(self) -> None:
        """Close the connection and wait for that, even when cancelled. Any task may, any number of times."""
        self._request_close()
        await wait_despite_cancel(self._closed)

    def _request_close(self) -> None:
        self._client = None
        self._closing.set()
        if not self._settled.is_set():
            self._scope.cancel()

    def _open_client(self) -> Client:
        if self._client is None:
            raise self._unavailable("is no longer connected") from self._failure
        return self._client

    def _unavailable(self, what: str) -> InteractionError:
        return InteractionError(f"The MCP server {self._label} {what}.", code="MCP_UNAVAILABLE")

    async def _hold(self, open_transport: "Callable[[Callable[[], None]], Transport]") -> None:
        try:
            with self._scope:
                # A result that breaks the tool's own output schema still says what the tool did.
                transport = open_transport(self._note_end)
                async with Client(transport, cache=None, validate_tool_results=False) as self._client:
                    self._settled.set()
                    await self._closing.wait()
        except Exception as error:
            self._failure = first_error(error)
        finally:
            self._client = None
            self._settled.set()
            self._closed.set()

    def _note_end(self) -> None:
        if self._client is not None:
            self._request_close()


@asynccontextmanager
async def connect(
    label: str, open_transport: "Callable[[Callable[[], None]], Transport]", connect_timeout: float
) -> AsyncIterator[McpConnection]:
    """Hold a session open for a block. `open_transport` takes a function to call if the server goes away."""
    SECONDS.check("connect_timeout", connect_timeout)
    await anyio.lowlevel.checkpoint()
    connection = McpConnection(label)
    raised: BaseException | None = None
    async with anyio.create_task_group() as group:
        group.start_soon(connection._hold, open_transport)
        try:
            with anyio.move_on_after(connect_timeout):
                await connection._settled.wait()
            if connection._client is None:
                cause = connection._failure
                raise connection._unavailable(_why(cause, connect_timeout)) from cause
            yield connection
        except BaseException as error:
            # Raised outside the task group, which would wrap it.
            raised = error
        connection._request_close()
    if raised is not None:
        raise raised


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
