"""Connections to MCP servers, and an agent as one, through the official SDK (extra `mcp`)."""

from ditto_trio._support.extras import needs_extra

with needs_extra("mcp"):
    from ._connection import McpConnection
    from ._http import connect_mcp_http
    from ._server import create_mcp_server, serve_mcp_stdio
    from ._stdio import connect_mcp_stdio

__all__ = ["McpConnection", "connect_mcp_http", "connect_mcp_stdio", "create_mcp_server", "serve_mcp_stdio"]
