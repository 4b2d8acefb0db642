"""The INTERACTION worker."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from ditto_trio.contracts import ConfigError
from ditto_trio.runtime import WorkerDefinition, define_worker

from ._approval import Approver
from ._calls import tool_handler
from ._contracts import MCP, OBSERVE, OUTPUT, TOOL
from ._functions import ToolLike
from ._mcp import McpClient, McpRegistry, mcp_handler
from ._results import OutputSink, deliver, observe
from ._tools import ToolRegistry


def create_interaction_worker(
    *,
    tools: Iterable[ToolLike[Any]] | ToolRegistry = (),
    mcp: Mapping[str, McpClient] | McpRegistry | None = None,
    output: OutputSink | None = None,
    approver: Approver | None = None,
    concurrency: int | None = None,
    deps: object = None,
) -> WorkerDefinition:
    """Give a worker with `TOOL` and `OBSERVE`, and with `MCP` and `OUTPUT` if `mcp` and `output` are given.

    The sandbox must permit each tool and each server by name. A tool that requires approval runs only after
    `approver` has accepted the call; with no approver it is denied. `deps` is what a `ToolContext` holds.

    Listing the tools of all servers fails if the sandbox denies any one of them.
    """
    nodes: dict[Any, Any] = {TOOL: tool_handler(tools, deps=deps, approver=approver), OBSERVE: observe}
    if mcp is not None:
        nodes[MCP] = mcp_handler(mcp)
    if output is not None:
        if not hasattr(output, "deliver"):
            raise ConfigError("output must be an object with the method `async def deliver(input, ctx)`.")
        nodes[OUTPUT] = partial(deliver, output)
    return define_worker("INTERACTION", nodes=nodes, concurrency=concurrency)
