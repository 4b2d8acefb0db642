"""The life of `ditto-trio chat`: open the agent and the store, and then talk or serve."""

import argparse
import signal
import socket
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

import anyio

from ditto_trio.agents import Agent, Conversation
from ditto_trio.chat import ConversationStore, create_chat_app
from ditto_trio.checkpoints import SqlCheckpointStore
from ditto_trio.contracts import ConfigError

from ._agents import open_agent
from ._asgi import listen, serve_asgi
from ._runs import store_at
from ._terminal import chat_in_terminal


async def chat(arguments: argparse.Namespace) -> None:
    if arguments.conversation is not None and arguments.store is None:
        raise ConfigError("--conversation needs --store, where conversations are kept.")
    async with AsyncExitStack() as stack:
        place = arguments.store
        if arguments.web is not None:
            host = arguments.web.rpartition(":")[0]
            if host and host.lower() not in ("127.0.0.1", "localhost", "[::1]"):
                raise ConfigError(
                    f"--web has no login, so it serves only on loopback, like 127.0.0.1:8000, not on {host}. "
                    "To serve others, mount create_chat_app(agent, authenticate=...) in a server of your own."
                )
            listener = stack.enter_context(listen(arguments.web, "--web"))
            place = place or str(Path(stack.enter_context(tempfile.TemporaryDirectory())) / "chats.db")
        agent = await stack.enter_async_context(
            open_agent(
                arguments.target,
                model=arguments.model,
                mcp=arguments.mcp,
                instructions=arguments.instructions,
            )
        )
        if place is None:
            return await chat_in_terminal(agent, Conversation())
        store = await stack.enter_async_context(store_at(place, create=True))
        if arguments.web is not None:
            return await _serve(agent, store, listener, host)
        async with ConversationStore(store).open(arguments.conversation or "terminal") as conversation:
            await chat_in_terminal(agent, conversation.history)


async def _serve(
    agent: Agent[Any, Any], store: SqlCheckpointStore, listener: socket.socket, host: str
) -> None:
    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        async with agent:
            app = create_chat_app(agent, store=store)
            print(f"Chat with {agent.name} at http://{host}:{listener.getsockname()[1]}", flush=True)
            # With no grace: a cancelled turn saves itself, and can be resumed after the restart.
            await serve_asgi(app, listener, None, until=lambda: anext(signals), grace=0)
