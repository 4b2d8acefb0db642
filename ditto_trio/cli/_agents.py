"""What the commands that run an agent share: finding or building it, and stopping it on a signal."""

import shlex
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import anyio

from ditto_trio._support.kept import without_groups
from ditto_trio.agents import Agent
from ditto_trio.contracts import ConfigError

from ._target import find

if TYPE_CHECKING:
    from ditto_trio.adapters.mcp import McpConnection

T = TypeVar("T")


def find_agent(target: str) -> Agent[Any, Any]:
    """Import `MODULE:AGENT`."""
    agent = find(target, "app:agent")
    if not isinstance(agent, Agent):
        raise ConfigError(f"{target} must be an Agent, not a {type(agent).__name__}.")
    if agent.deps_type not in (None, type(None)):
        raise ConfigError(
            f"{target} needs deps, which a command cannot give. Run it from Python, with deps=."
        )
    return agent


@asynccontextmanager
async def open_agent(
    target: str | None, *, model: str | None, mcp: Sequence[str], instructions: str | None
) -> AsyncIterator[Agent[Any, Any]]:
    """Give the named agent, or a new one, as the options change it and with its MCP servers running."""
    if target is None and model is None:
        raise ConfigError("Name an agent, like app:agent, or a model, like --model ollama:llama3.2.")
    agent: Agent[Any, Any] = Agent(model, name="assistant") if target is None else find_agent(target)
    async with AsyncExitStack() as stack:
        servers: dict[str, McpConnection] = {}
        for number, command in enumerate(mcp, 1):
            server = await stack.enter_async_context(_connect(command))
            if server.name in servers:  # the same program twice
                server.name += str(number)
            servers[server.name] = server
        yield agent.replace(
            model=agent.model if model is None else model,
            instructions=agent.instructions if instructions is None else instructions,
            tools=[*agent.tools, *servers.values()],
        )


def _connect(command: str) -> "AbstractAsyncContextManager[McpConnection]":
    from ditto_trio.adapters.mcp import connect_mcp_http, connect_mcp_stdio

    if command.lower().startswith(("http://", "https://")):
        return connect_mcp_http(command)
    try:
        program, *args = shlex.split(command)
    except ValueError:
        raise ConfigError("--mcp takes a URL, or a command whose quotes are all closed.") from None
    return connect_mcp_stdio(program, args)


async def until(interrupt: Callable[[], Awaitable[object]], work: Callable[[], Awaitable[T]]) -> T | None:
    """Give the result of `work`. If `interrupt` returns first, cancel and await the work, and give `None`."""

    async def watch() -> None:
        await interrupt()
        group.cancel_scope.cancel()

    result = None
    try:
        async with anyio.create_task_group() as group:
            group.start_soon(watch)
            result = await work()
            group.cancel_scope.cancel()
    except ExceptionGroup as errors:
        raise without_groups(errors) from None
    return result
