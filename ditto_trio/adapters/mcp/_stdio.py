"""An MCP server as a child process.

The SDK has such a transport, but it leaves the rest of the process group running when the first process exits
by itself, as a wrapper script does, and it buffers a line of any length.
"""

import json
import logging
import os
import re
import signal
import subprocess
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import anyio
from anyio.abc import ByteReceiveStream, ByteSendStream, ObjectReceiveStream, ObjectSendStream, Process
from anyio.streams.buffered import BufferedByteReceiveStream
from mcp import types
from mcp.client.stdio import get_default_environment
from mcp.shared.message import SessionMessage

from ditto_trio._support.canonical import dump_json
from ditto_trio._support.processes import LINGER, end_group, signal_group, start_group, wait_for_group
from ditto_trio._support.text import well_formed
from ditto_trio.contracts import ConfigError

from ._connection import MAX_MESSAGE_BYTES, McpConnection, connect

logger = logging.getLogger("ditto_trio.mcp")

# How long a server gets to exit once its input has closed, and again after SIGTERM.
_EXIT_GRACE = 1.0
_PIPE_ENDED = (anyio.BrokenResourceError, anyio.ClosedResourceError, anyio.IncompleteRead, OSError)


def connect_mcp_stdio(
    command: str,
    args: Sequence[str] = (),
    *,
    env: Mapping[str, str] | None = None,
    cwd: str | os.PathLike[str] | None = None,
    connect_timeout: float = 30.0,
    name: str | None = None,
) -> AbstractAsyncContextManager[McpConnection]:
    """Run an MCP server for an `async with` block. Leaving it ends the server's whole process group.

    The server gets `env`, and of this process's variables only HOME, LOGNAME, PATH, SHELL, TERM and USER.

    Its error output is yours. To end it, its input is closed; it gets SIGTERM after a second, and is killed
    after another. The connection ends with the process that it started, and is not restarted.
    """
    if isinstance(args, str):
        raise ConfigError(f"args must be a list of strings, like {args.split()[:1]}.")
    environment = {**get_default_environment(), **(env or {})}
    folder = None if cwd is None else Path(cwd)
    return connect(
        repr(command), partial(_open, [command, *args], environment, folder), connect_timeout, name
    )


@asynccontextmanager
async def _open(
    argv: list[str], env: dict[str, str], cwd: Path | None, on_end: Callable[[], None]
) -> AsyncIterator[Any]:
    pipe = subprocess.PIPE
    process = await start_group(argv, cwd=cwd, env=env, stdin=pipe, stdout=pipe, stderr=None)
    assert process.stdin and process.stdout
    to_client, incoming = anyio.create_memory_object_stream[SessionMessage]()
    outgoing, from_client = anyio.create_memory_object_stream[SessionMessage]()
    written = anyio.Event()
    waiting: set[types.RequestId | None] = set()  # the requests that have no answer yet
    try:
        with to_client, incoming, outgoing, from_client:
            async with anyio.create_task_group() as group:
                group.start_soon(_read, process.stdout, to_client, on_end, waiting)
                group.start_soon(_write, from_client, process.stdin, to_client, written, waiting)
                group.start_soon(_watch, process, to_client, on_end)
                yield incoming, outgoing
                outgoing.close()
                await _ask_to_exit(process, written)
                group.cancel_scope.cancel()
    finally:
        await end_group(process)


async def _ask_to_exit(process: Process, written: anyio.Event) -> None:
    assert process.stdin
    with anyio.move_on_after(_EXIT_GRACE), suppress(*_PIPE_ENDED):
        await written.wait()
        await process.stdin.aclose()
        await wait_for_group(process)
    signal_group(process, signal.SIGTERM)
    with anyio.move_on_after(_EXIT_GRACE):
        await wait_for_group(process)


async def _watch(
    process: Process, to_client: ObjectSendStream[SessionMessage], on_end: Callable[[], None]
) -> None:
    """Notice that the server has died, even if something that it started still holds its output open."""
    await process.wait()
    await anyio.sleep(LINGER)
    on_end()
    await to_client.aclose()


async def _read(
    stdout: ByteReceiveStream,
    to_client: ObjectSendStream[SessionMessage],
    on_end: Callable[[], None],
    waiting: set[types.RequestId | None],
) -> None:
    lines = BufferedByteReceiveStream(stdout)
    try:
        with suppress(*_PIPE_ENDED):
            while True:
                line = await lines.receive_until(b"\n", MAX_MESSAGE_BYTES)
                for message in _messages_in(line.decode(errors="replace"), waiting):
                    if isinstance(message, types.JSONRPCResponse | types.JSONRPCError):
                        waiting.discard(message.id)
                    await to_client.send(SessionMessage(message))
                await anyio.lowlevel.checkpoint()
    except anyio.DelimiterNotFound:
        logger.warning("An MCP server sent a message of over %d bytes, and is ended", MAX_MESSAGE_BYTES)
    on_end()
    await to_client.aclose()


def _messages_in(line: str, waiting: set[types.RequestId | None]) -> list[types.JSONRPCMessage]:
    """Read a line. An answer that cannot be read becomes an error, or its request would wait for ever."""
    with suppress(ValueError):
        return [types.jsonrpc_message_adapter.validate_json(line)]
    logger.warning("An MCP server wrote a line that is not a valid message (%d characters)", len(line))
    # What a server prints without a line break stands in front of its next answer.
    line = "{" + line.partition("{")[2]
    try:
        data = well_formed(json.loads(line))  # unlike pydantic, this reads half an emoji
    except (ValueError, RecursionError):
        if not re.match(r'\{\s*"(jsonrpc|id|result|error)"', line) or '"method"' in line[:100]:
            return []
        lost = list(waiting)  # it could be any request's
    else:
        if "method" in data or not data.keys() & {"jsonrpc", "result", "error"}:
            return []
        with suppress(ValueError):
            return [types.jsonrpc_message_adapter.validate_python(data)]
        lost = [id for id in waiting if id == data.get("id")]
    error = types.ErrorData(code=types.PARSE_ERROR, message="The answer could not be read.")
    return [types.JSONRPCError(jsonrpc="2.0", id=id, error=error) for id in lost]


async def _write(
    from_client: ObjectReceiveStream[SessionMessage],
    stdin: ByteSendStream,
    to_client: ObjectSendStream[SessionMessage],
    written: anyio.Event,
    waiting: set[types.RequestId | None],
) -> None:
    try:
        async for item in from_client:
            # Through Python's values, since pydantic's own JSON fails on a lone surrogate.
            message = item.message.model_dump(by_alias=True, exclude_unset=True)
            if isinstance(item.message, types.JSONRPCRequest):
                waiting.add(item.message.id)
            elif message.get("method") == "notifications/cancelled":
                waiting.discard(message["params"]["requestId"])
            await stdin.send(dump_json(message) + b"\n")
    except _PIPE_ENDED:
        await to_client.aclose()
        await from_client.aclose()
    written.set()
