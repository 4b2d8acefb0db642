"""Run one graph with its worker in this process, in a child, behind HTTP and, given a URL, on NATS.

python examples/placement.py [nats://127.0.0.1:4222]

HTTP needs the extra `server`, and NATS the extra `nats`.
"""

import os
import secrets
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import anyio

from ditto_trio import START, Graph, NodeType, Runtime, Step, WorkerContext, define_worker
from ditto_trio.transports import create_http_transport, open_worker_process

SHOUT = NodeType("TEXT.SHOUT", str, str)
PID = NodeType[None, int]("TEXT.PID", None, int)


async def shout(text: str, ctx: WorkerContext) -> str:
    return text.upper()


async def pid(_: None, ctx: WorkerContext) -> int:
    return os.getpid()


workers = {"text": define_worker("TEXT", nodes={SHOUT: shout, PID: pid})}

loud, where = Step("loud", SHOUT), Step("where", PID)
graph = Graph[str]("greet").step(loud, START, lambda text: text).step(where, START, lambda _: None)


async def show(placement: str, runtime: Runtime) -> None:
    results = await runtime.run(graph, "hello")
    print(
        f"{placement}: {results[loud]} from {'this' if results[where] == os.getpid() else 'another'} process"
    )


@asynccontextmanager
async def serving(*options: str, token: str = "") -> AsyncIterator[str]:
    """Stand in for whatever starts your servers. Yields the last word that the server prints: its URL."""
    command = [sys.executable, "-m", "ditto_trio.cli", "serve", "placement:workers", *options]
    env = {**os.environ, "DITTO_TRANSPORT_HTTP_WORKER_TOKEN": token}
    async with await anyio.open_process(command, cwd=Path(__file__).parent, env=env, stderr=None) as server:
        assert server.stdout is not None
        line = await anext(server.stdout, None) or sys.exit("The server did not start.")
        try:
            yield line.decode().split()[-1]
        finally:
            server.terminate()


async def main(nats_url: str | None = None) -> None:
    async with Runtime(workers=workers) as runtime:
        await show("direct", runtime)

    async with Runtime() as runtime, open_worker_process(runtime, "placement:workers"):
        await show("IPC", runtime)

    token = secrets.token_urlsafe()
    async with (
        serving("--http", "127.0.0.1:0", token=token) as url,
        create_http_transport(id="web", url=url, token=token) as transport,
        Runtime() as runtime,
    ):
        await transport.register_workers(runtime)
        await show("HTTP", runtime)

    if nats_url is not None:
        from ditto_trio.adapters.nats import create_nats_transport

        async with (
            serving("--nats", nats_url),
            create_nats_transport(id="nats", url=nats_url) as transport,
            Runtime() as runtime,
        ):
            await transport.register_workers(runtime, [SHOUT, PID])
            await show("NATS", runtime)


if __name__ == "__main__":
    anyio.run(main, *sys.argv[1:], backend="trio")
