"""An MCP server behind streamable HTTP."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import Any

import anyio
import httpx2
from mcp.client.streamable_http import streamable_http_client

from ditto_trio._support.permissions import origin_of
from ditto_trio._support.waiting import in_thread
from ditto_trio.contracts import ConfigError

from ._connection import MAX_MESSAGE_BYTES, McpConnection, connect


def connect_mcp_http(
    url: str,
    *,
    headers: Mapping[str, str] | None = None,
    connect_timeout: float = 30.0,
    name: str | None = None,
) -> AbstractAsyncContextManager[McpConnection]:
    """Connect to the MCP endpoint at `url` for an `async with` block. Credentials go in `headers`.

    An expired session is opened again, and the call that met it is sent once more.
    """
    origin = origin_of(url)
    if origin is None:
        raise ConfigError("An MCP server's url is like https://host/mcp. Credentials go in headers=.")
    headers = dict(headers or {})
    for name, value in headers.items():
        # Checked here, since the HTTP library's own error would quote the value.
        if not (value.isascii() and value.isprintable() and value == value.strip()):
            raise ConfigError(f"The header {name} holds a line break, an outer space or a non-ASCII letter.")
    return connect(f"at {origin}", lambda _: _open(url, headers, connect_timeout), connect_timeout, name)


@asynccontextmanager
async def _open(url: str, headers: dict[str, str], connect_timeout: float) -> AsyncIterator[Any]:
    # A tool may be silent for as long as its step allows, and a waiting call must not hold up a cancel.
    timeout = httpx2.Timeout(None, connect=min(connect_timeout, 3600))
    limits = httpx2.Limits(max_connections=None)
    # In a thread, because it reads the trusted certificates.
    http = await in_thread(partial(httpx2.AsyncClient, headers=headers, timeout=timeout, limits=limits))
    try:
        async with streamable_http_client(
            url, http_client=http, max_sse_event_size=MAX_MESSAGE_BYTES, keep_open_on_network_error=True
        ) as streams:
            yield streams
    finally:
        with anyio.CancelScope(shield=True):
            await http.aclose()
