"""Both ends of a transport in the test's own process, on real sockets."""

import socket
import uuid
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import anyio

from ditto_trio._support.kept import kept
from ditto_trio.adapters.nats import create_nats_transport, serve_worker_nats
from ditto_trio.cli._asgi import serve_asgi
from ditto_trio.transports import (
    create_http_transport,
    create_ipc_transport,
    create_worker_http_handler,
    serve_worker_ipc,
)

TOKEN = "a-worker-token"


@asynccontextmanager
async def http_server(runtime):
    """Serve an open runtime as `ditto-trio serve --http` does, and give the port."""
    done, app = anyio.Event(), create_worker_http_handler(runtime, token=TOKEN)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        async with anyio.create_task_group() as group:
            group.start_soon(partial(serve_asgi, app, listener, None, until=done.wait, grace=1))
            yield listener.getsockname()[1]
            done.set()


def transport_to(runtime, kind, broker=None, **options):
    """Serve an open runtime over "ipc", "http" or "nats", and give a transport to it, for `async with`."""

    @asynccontextmanager
    async def open():
        async with AsyncExitStack() as stack:
            ours, theirs = map(stack.enter_context, socket.socketpair())
            group = await stack.enter_async_context(anyio.create_task_group())
            stack.callback(group.cancel_scope.cancel)
            if kind == "ipc":
                await group.start(serve_worker_ipc, runtime, theirs)
                connect = partial(create_ipc_transport, channel=ours)
            elif kind == "nats":
                where = {"url": broker.url, "prefix": uuid.uuid4().hex}
                await group.start(partial(serve_worker_nats, runtime, **where))
                connect = partial(create_nats_transport, **where)
            else:
                port = await stack.enter_async_context(http_server(runtime))
                connect = partial(create_http_transport, url=f"http://127.0.0.1:{port}", token=TOKEN)
            yield await stack.enter_async_context(connect(**{"id": kind, **options}))

    return kept(open())
