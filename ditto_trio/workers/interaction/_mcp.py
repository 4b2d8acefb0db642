"""MCP servers by name, and the node that lists and calls their tools."""

import json
import re
import zlib
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Protocol, runtime_checkable

import anyio

from ditto_trio._support.text import well_formed
from ditto_trio.contracts import ConfigError, ContractError, JsonObject, from_json, to_json
from ditto_trio.runtime import WorkerContext

from ._contracts import InteractionError, McpCapability, McpInput, McpOutput, ToolResult
from ._results import conclude, require_text
from ._tools import add_removably

MAX_PAGES = 100
MAX_CAPABILITIES = 1000


@runtime_checkable
class McpClient(Protocol):
    """An open connection to an MCP server. `ditto_trio.adapters.mcp` makes them."""

    async def list_tools(self, cursor: str | None) -> JsonObject:
        """Give one page as MCP sends it: `{"tools": [{"name": ..., ...}], "nextCursor": ...}`."""
        ...

    async def call_tool(self, name: str, arguments: JsonObject) -> ToolResult:
        """Call a tool. The status is `"unknown"` if the call may have run but no answer came."""
        ...


class McpRegistry:
    """MCP connections by name. Pass one as a worker's `mcp` to add and remove servers while it runs."""

    def __init__(self, clients: Mapping[str, McpClient] | None = None) -> None:
        self._clients: dict[str, McpClient] = {}
        for name, client in (clients or {}).items():
            self.register(name, client)

    def register(self, name: str, client: McpClient) -> Callable[[], None]:
        """Add a server, and give the function that removes it. Closing it stays the application's job."""
        if not isinstance(name, str) or not name.strip() or name in self._clients:
            raise ConfigError(f"Each MCP server needs a name of its own, and {name!r} is blank or taken.")
        if not (hasattr(client, "list_tools") and hasattr(client, "call_tool")):
            raise ConfigError(
                f"The MCP server {name!r} is not an open connection. "
                "Use `async with connect_mcp_stdio(...) as connection`, and pass that."
            )
        return add_removably(self._clients, name, client)

    def get(self, name: str) -> McpClient | None:
        """Give the connection of that name, if there is one."""
        return self._clients.get(name)

    def names(self) -> list[str]:
        """Give the servers' names, in the order of registration."""
        return list(self._clients)


def mcp_handler(
    servers: Mapping[str, McpClient] | McpRegistry,
) -> Callable[[McpInput, WorkerContext], Awaitable[McpOutput]]:
    """Give a handler of `MCP`, for a step's `handler=`. It does what the worker does."""
    return partial(_act, servers if isinstance(servers, McpRegistry) else McpRegistry(servers))


async def _act(registry: McpRegistry, input: McpInput, ctx: WorkerContext) -> McpOutput:
    input = from_json(McpInput, well_formed(to_json(input)))
    server, call = input.server, input.call
    if input.operation == "discover":
        if call is not None:
            raise ContractError("Invalid McpInput: the operation 'discover' takes no call.")
        names = registry.names() if server is None else [server]
        clients = {name: _permitted_client(registry, name, ctx) for name in names}
        return McpOutput(operation="discover", capabilities=await discover_mcp_tools(clients))
    if server is None or call is None:
        raise ContractError("Invalid McpInput: the operation 'invoke' needs a server and a call.")
    require_text(call.id, "call.id")
    require_text(call.name, "call.name")
    client = _permitted_client(registry, server, ctx)
    await anyio.lowlevel.checkpoint_if_cancelled()
    try:
        answer = await client.call_tool(call.name, call.arguments)
    except anyio.get_cancelled_exc_class():
        ctx.mark_unknown()  # MCP never confirms a cancellation, and the server may go on
        raise
    result = conclude(answer, call, f"{server}:{call.name}", input.max_chars, ctx)
    return McpOutput(operation="invoke", result=result)


def _permitted_client(registry: McpRegistry, name: str, ctx: WorkerContext) -> McpClient:
    sandbox = ctx.services.sandbox
    sandbox.require("mcp", name)
    client = registry.get(name)
    if client is None:
        known = ", ".join(other for other in registry.names() if sandbox.allows("mcp", other)) or "none"
        message = f"No MCP server is called {name!r}. There are: {known}."
        raise InteractionError(message, code="UNKNOWN_MCP_SERVER")
    return client


def name_mcp_tools(tools: Sequence[McpCapability], taken: Collection[str] = ()) -> list[str]:
    """Give each tool a name that every model vendor accepts, and that no other tool has.

    It is `<server>_<tool>`, with `_` for what vendors refuse. Tools that would then share a name, or get one
    that is `taken`, end in a digest of their real names, so that no name depends on the order of the list.
    """
    real = [f"{tool.server}_{tool.name}" for tool in tools]
    cleaned = [_acceptable(name, 64) for name in real]
    uses = Counter([*cleaned, *taken])
    return [
        name if uses[name] == 1 else f"{_acceptable(name, 55)}_{_digest(tool)}"
        for tool, name in zip(tools, cleaned, strict=True)
    ]


def _acceptable(name: str, length: int) -> str:
    name = re.sub(r"[^A-Za-z0-9_-]", "_", name)[-length:]
    return name if re.match(r"[A-Za-z_]", name) else "_" + name[1 - length :]  # Gemini's rule


def _digest(tool: McpCapability) -> str:
    return f"{zlib.crc32(json.dumps([tool.server, tool.name]).encode()):08x}"


async def discover_mcp_tools(clients: Mapping[str, McpClient]) -> tuple[McpCapability, ...]:
    """List the tools of servers, outside any step. No sandbox is asked."""
    found: list[McpCapability] = []
    pages = 0
    for server, client in clients.items():
        cursor: str | None = None
        seen: set[str | None] = set()
        while cursor not in seen:
            seen.add(cursor)
            pages += 1
            if pages > MAX_PAGES:
                raise _over_limit(server, f"{MAX_PAGES} pages")
            tools, cursor = _read_page(server, await client.list_tools(cursor))
            found += tools
            if len(found) > MAX_CAPABILITIES:
                raise _over_limit(server, f"{MAX_CAPABILITIES} tools")
        if cursor is not None:
            raise InteractionError(f"The MCP server {server!r} repeats a cursor, so its list has no end.")
    return tuple(found)


def _read_page(server: str, page: JsonObject) -> tuple[list[McpCapability], str | None]:
    try:
        page = from_json(JsonObject, page, lenient=True)
        tools = [{**tool, "server": server} for tool in from_json(list[JsonObject], page.get("tools"))]
        cursor = from_json(str | None, page.get("nextCursor"))
        return from_json(list[McpCapability], tools, ignore_unknown=True), cursor or None
    except ContractError as error:
        raise InteractionError(f"The MCP server {server!r} sent an invalid list of tools. {error}") from None


def _over_limit(server: str, limit: str) -> InteractionError:
    message = f"Discovery passed its limit of {limit} at the MCP server {server!r}. Ask one server at a time."
    return InteractionError(message, code="MCP_DISCOVERY_LIMIT")
