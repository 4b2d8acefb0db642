"""An MCP server on the official SDK: over stdio, or over HTTP on the socket whose number it is given."""

import os
import socket
import sys
from pathlib import Path

import anyio
from mcp import MCPError, types
from mcp.server import Server

NAMES = ["echo", "fail", "mixed", "wait", "exit"]
PAGE = 2


def text(value):
    return types.TextContent(type="text", text=value)


async def list_tools(ctx, params):
    start = int(params.cursor) if params and params.cursor else 0
    tools = [types.Tool(name=name, input_schema={"type": "object"}) for name in NAMES[start : start + PAGE]]
    return types.ListToolsResult(
        tools=tools, next_cursor=str(start + PAGE) if start + PAGE < len(NAMES) else None
    )


async def call_tool(ctx, params):
    arguments = params.arguments or {}
    match params.name:
        case "echo":
            facts = {"pid": os.getpid(), "env": [name for name in os.environ if name.startswith("TEST_")]}
            return types.CallToolResult(content=[text(arguments.get("text", ""))], structured_content=facts)
        case "fail":
            return types.CallToolResult(content=[text("No such city.")], is_error=True)
        case "mixed":
            link = types.ResourceLink(type="resource_link", name="a", uri="file:///a", mime_type="text/plain")
            return types.CallToolResult(
                content=[types.ImageContent(data="AA==", mime_type="image/png"), link]
            )
        case "wait":
            note(arguments["folder"], "started")
            try:
                await anyio.sleep_forever()
            finally:
                note(arguments["folder"], "ended")
        case "exit":
            os._exit(1)
    raise MCPError(types.INVALID_PARAMS, f"Unknown tool {params.name}")


def note(folder, event):
    Path(folder, event).write_text(f"{os.getpid()}\n")


server = Server("test", on_list_tools=list_tools, on_call_tool=call_tool)


async def over_stdio():
    from mcp.server.stdio import stdio_server

    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


def over_http(fd):
    import uvicorn

    app = server.streamable_http_app()

    async def guarded(scope, receive, send):
        if scope["type"] == "http" and (b"authorization", b"Bearer SECRET") not in scope["headers"]:
            await send({"type": "http.response.start", "status": 401})
            await send({"type": "http.response.body"})
        else:
            await app(scope, receive, send)

    uvicorn.Server(uvicorn.Config(guarded, log_level="critical")).run([socket.socket(fileno=fd)])


if __name__ == "__main__":
    over_http(int(sys.argv[1])) if sys.argv[1:] else anyio.run(over_stdio)
