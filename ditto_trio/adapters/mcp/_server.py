"""An agent as an MCP server with one tool."""

import itertools
import logging
import math
import os
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, TextIO

import anyio
from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.server.stdio import stdio_server

from ditto_trio._support.kept import without_groups
from ditto_trio._support.lines import Lines
from ditto_trio._support.messages import json_text
from ditto_trio._support.text import well_formed
from ditto_trio.agents import Agent, AgentEvent, HandedOff, ToolEnded, ToolStarted
from ditto_trio.contracts import DittoError, to_json

logger = logging.getLogger("ditto_trio.mcp")

_TASK = {
    "type": "object",
    "properties": {"task": {"type": "string", "description": "What to do, with all that is needed for it."}},
    "required": ["task"],
}
_TEXT_PROGRESS_EVERY = 1.0  # seconds


def create_mcp_server(agent: Agent[Any, Any], *, deps: object = None) -> Server[Any]:
    """Give a server of the official SDK whose one tool has the agent's name and takes `task`.

    Each call is a run with a new history. It reports progress, and a cancel from the client stops it.

    A typed answer is structured content too. A tool that requires approval is denied unless the agent has an
    `approver`.
    """
    tool = types.Tool(name=agent.name, description=agent.description, input_schema=_TASK)

    async def list_tools(ctx: object, params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[tool])

    async def call_tool(
        ctx: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        if params.name != agent.name:
            raise MCPError(types.INVALID_PARAMS, f"The only tool is {agent.name}.")
        task = (params.arguments or {}).get("task")
        if not isinstance(task, str) or not task.strip():
            return _result(f"{agent.name} did not run: task must be a string that is not blank.", failed=True)
        try:
            return await _run(agent, task, deps, ctx.session.report_progress)
        except DittoError as error:
            logger.warning("%s gave no answer: %s", agent.name, error, exc_info=error.__cause__)
            return _result(f"{error.code}: {error}", failed=True)
        except Exception as error:  # its text may hold a secret, which is not for the client
            logger.exception("%s raised", agent.name)
            return _result(
                f"{agent.name} raised {type(error).__name__}. The server's log has more.", failed=True
            )

    return Server(agent.name, on_list_tools=list_tools, on_call_tool=call_tool)


async def serve_mcp_stdio(agent: Agent[Any, Any], *, deps: object = None) -> None:
    """Serve an agent on standard input and output, until the input ends or this is cancelled.

    Either stops the runs in flight, and waits for them. Meanwhile, what a tool prints goes to standard error.
    """
    server = create_mcp_server(agent, deps=deps)
    with _taken_input() as wire:
        async with agent:
            try:
                async with stdio_server(_CancellableInput(wire)) as (incoming, outgoing):
                    await server.run(incoming, outgoing, server.create_initialization_options())
            except ExceptionGroup as group:
                raise without_groups(group) from None


async def _run(
    agent: Agent[Any, Any], task: str, deps: object, report: Callable[..., Awaitable[None]]
) -> types.CallToolResult:
    count, reported_at = itertools.count(1), -math.inf
    async with agent.stream(task, deps=deps) as run:
        async for event in run:
            news = _news_in(event)
            if news or anyio.current_time() >= reported_at + _TEXT_PROGRESS_EVERY:
                await report(next(count), message=well_formed(news or f"{event.agent[-1]} is working"))
                reported_at = anyio.current_time()
    output = to_json(run.result.output)
    if isinstance(output, str):
        return _result(output)
    return _result(json_text(output), structured=output if isinstance(output, dict) else None)


def _news_in(event: AgentEvent) -> str | None:
    match event:
        case ToolStarted(call=call):
            return f"{event.agent[-1]} calls {call.name}"
        case ToolEnded(call=call, status=status):
            return f"{call.name}: {status}"
        case HandedOff(to=other):
            return f"{other} takes over"
    return None


def _result(
    text: str, *, failed: bool = False, structured: dict[str, Any] | None = None
) -> types.CallToolResult:
    content: list[types.ContentBlock] = [types.TextContent(type="text", text=well_formed(text))]
    return types.CallToolResult(content=content, structured_content=structured, is_error=failed)


@contextmanager
def _taken_input() -> Iterator[TextIO]:
    """Keep standard input to ourselves, so that no program that a tool starts can read the requests."""
    with open(os.dup(0), encoding="utf-8") as wire, open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
        try:
            yield wire
        finally:
            os.dup2(wire.fileno(), 0)


class _CancellableInput(anyio.AsyncFile[str]):
    """The SDK's own input is read in a thread, which would hold up a stop until the next line."""

    def __init__(self, file: TextIO) -> None:
        super().__init__(file)
        self._lines = Lines(file.fileno())

    async def readline(self, *_: object) -> str:
        return await self._lines.read()
