"""Real `ditto-trio serve` processes, and runtimes that call them."""

import os
import signal
import socket
import subprocess
import sys
import uuid
from contextlib import AsyncExitStack, asynccontextmanager

import anyio
import anyio.lowlevel

from ditto_trio import Runtime
from ditto_trio.adapters.nats import create_nats_transport
from ditto_trio.transports import create_http_transport, create_ipc_transport
from tests.support import remote
from tests.support.docs import ROOT

TOKEN = "a-worker-token"
OTHER_BACKEND = {"trio": "asyncio", "asyncio": "trio"}


class Server:
    """One serving process, as a context manager. `kind` is "ipc", "http" or "nats"."""

    def __init__(self, kind, *options, nats=None, prefix=None, port=0, target="tests.support.remote:workers"):
        self.kind, self.nats, self.prefix = kind, nats, prefix or uuid.uuid4().hex
        env, descriptors = {**os.environ, "DITTO_TRANSPORT_HTTP_WORKER_TOKEN": TOKEN}, []
        if kind == "ipc":
            self.channel, theirs = socket.socketpair()
            env["NODE_CHANNEL_FD"], descriptors, where = str(theirs.fileno()), [theirs.fileno()], ["--ipc"]
        elif kind == "http":
            where = ["--http", f"127.0.0.1:{port}"]
        else:
            where = ["--nats", nats.url, "--nats-prefix", self.prefix]
        self.process = subprocess.Popen(
            [sys.executable, "-m", "ditto_trio.cli", "serve", target, *where, *options],
            cwd=ROOT,
            env=env,
            pass_fds=descriptors,
            stdout=subprocess.PIPE,
            text=True,
        )
        if kind == "ipc":
            theirs.close()

    def __enter__(self):
        return self.ready()

    def ready(self):
        if self.kind != "ipc":
            line = self.process.stdout.readline()
            assert line.startswith("Serving"), "the server did not start"
            self.url = line.split()[-1]
        return self

    def __exit__(self, *exc_info):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()
        if self.kind == "ipc":
            self.channel.close()

    def terminate(self):
        self.process.send_signal(signal.SIGTERM)

    async def exit_status(self):
        return await anyio.to_thread.run_sync(self.process.wait, 60)

    def transport(self, id="far", **options):
        if self.kind == "ipc":
            return create_ipc_transport(id=id, channel=self.channel, **options)
        if self.kind == "http":
            return create_http_transport(id=id, url=self.url, **{"token": TOKEN, **options})
        return create_nats_transport(id=id, url=self.nats.url, prefix=self.prefix, **options)


@asynccontextmanager
async def calling(*servers, runtime=None, **options):
    """Give a runtime in which the workers of these servers are registered."""
    async with AsyncExitStack() as stack:
        options.setdefault("stop_timeout", 30)  # so that a slow machine still confirms a stop
        transports = [
            await stack.enter_async_context(server.transport(f"far{number or ''}", **options))
            for number, server in enumerate(servers)
        ]
        caller = await stack.enter_async_context(runtime or Runtime())
        for transport in transports:
            await transport.register_workers(caller, remote.PUBLIC)
        yield caller


async def cancel_when(trail, mark, async_fn, then=lambda: None):
    """Run `async_fn`, and cancel it once the mark is there."""
    async with anyio.create_task_group() as group:
        group.start_soon(async_fn)
        await trail.wait(mark)
        group.cancel_scope.cancel()
        then()


async def until(condition):
    with anyio.fail_after(60):
        while not condition():  # noqa: ASYNC110
            await anyio.sleep(0.005)
