"""The life of a serving process: start the runtime, serve it, and close it on a signal."""

import argparse
import inspect
import logging
import os
import select
import signal
import socket
import ssl
import threading
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any

import anyio

from ditto_trio._support.extras import needs_extra
from ditto_trio._support.kept import kept, without_groups
from ditto_trio.config import load_config
from ditto_trio.contracts import ConfigError
from ditto_trio.runtime import Runtime
from ditto_trio.transports import create_worker_http_handler, serve_worker_ipc
from ditto_trio.transports._channel import inherited_descriptor

# How long a draining server goes on refusing, so that busy callers hear of it before their connections close.
_LINGER = 0.5
_LAST_READS = 3.0  # seconds that callers then have to read their replies
_ORPHAN_GRACE = 3.0
# Far longer than callers keep a connection. After a handler has blocked the loop, this timer would otherwise
# close connections on which requests have been waiting.
_KEEP_ALIVE = 600


def exit_with_parent() -> None:
    """Make sure that this process ends after its parent, even if a handler never gives the loop a turn."""
    descriptor = inherited_descriptor()

    def watch() -> None:
        hang_up = select.poll()
        hang_up.register(descriptor, select.POLLHUP)
        hang_up.poll()
        time.sleep(_ORPHAN_GRACE)
        if os.getpgrp() == os.getpid():  # then the group holds only what this process started
            os.killpg(0, signal.SIGKILL)
        os._exit(1)

    threading.Thread(target=watch, name="ditto-trio parent watch", daemon=True).start()


async def serve(arguments: argparse.Namespace, workers: Any) -> None:
    async with AsyncExitStack() as stack:
        options: dict[str, Any] = {"config": load_config(arguments.config)}
        if arguments.http is not None:
            arguments.listener = stack.enter_context(_listen(arguments.http))
            options["process_id"] = f"port-{arguments.listener.getsockname()[1]}"
        if arguments.process_id is not None:
            options["process_id"] = arguments.process_id
        if arguments.artifacts:
            from ditto_trio.adapters.redis import RedisArtifactStore

            options["artifacts"] = await stack.enter_async_context(RedisArtifactStore(arguments.artifacts))
        if arguments.otel:
            from ditto_trio.adapters.otel import OtelInstrument

            options["instruments"] = [OtelInstrument()]
        if inspect.isasyncgenfunction(getattr(workers, "__wrapped__", None)):
            workers = await stack.enter_async_context(kept(workers()))
        if not isinstance(workers, Mapping) or not workers:
            raise ConfigError(
                f"{arguments.target} must map worker ids to definitions, like {{'a': define_worker(...)}}, "
                "or be an @asynccontextmanager function that yields such a mapping."
            )
        host_id = socket.gethostname() if arguments.host_id is None else arguments.host_id
        runtime = Runtime(workers=workers, host_id=host_id, drain_timeout=arguments.drain_timeout, **options)
        await stack.enter_async_context(runtime)
        signals = stack.enter_context(anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT))
        try:
            await _serve_until_closed(arguments, runtime, signals)
        except ExceptionGroup as group:
            raise without_groups(group) from None


async def _serve_until_closed(
    arguments: argparse.Namespace, runtime: Runtime, signals: AsyncIterator[int]
) -> None:
    async def close_on_signals() -> None:
        async for number in signals:
            runtime._engine.begin_close(arguments.drain_timeout if number == signal.SIGTERM else 0)

    limit = {} if arguments.max_body_bytes is None else {"max_body_bytes": arguments.max_body_bytes}
    async with anyio.create_task_group() as outer:
        outer.start_soon(close_on_signals)
        if arguments.ipc:
            await serve_worker_ipc(runtime, **limit)
        elif arguments.nats is not None:
            from ditto_trio.adapters.nats import serve_worker_nats

            async with anyio.create_task_group() as group:
                await group.start(
                    partial(serve_worker_nats, runtime, arguments.nats, prefix=arguments.nats_prefix)
                )
                _announce(runtime, "on NATS")
        else:
            app = create_worker_http_handler(runtime, token=arguments.token, **limit)
            await _serve_http(arguments, runtime, app)
        outer.cancel_scope.cancel()


async def _serve_http(arguments: argparse.Namespace, runtime: Runtime, app: Any) -> None:
    with needs_extra("server"):
        from hypercorn.asyncio import serve as serve_on_asyncio
        from hypercorn.config import Config
        from hypercorn.trio import serve as serve_on_trio

    config = Config()
    config.certfile, config.keyfile = arguments.tls_cert, arguments.tls_key or arguments.tls_cert
    config.errorlog, config.backlog = logging.getLogger("hypercorn.error"), socket.SOMAXCONN
    config.keep_alive_timeout, config.graceful_timeout = _KEEP_ALIVE, 2 * _LAST_READS
    try:
        config.create_ssl_context()
    except (OSError, ssl.SSLError) as error:
        raise ConfigError(f"Cannot use the TLS certificate and key: {error.strerror}.") from error
    host, port = arguments.http.rpartition(":")[0], arguments.listener.getsockname()[1]
    config.bind = [f"fd://{arguments.listener.detach()}"]

    async def closed() -> None:
        await runtime._engine.wait_closed()
        await anyio.sleep(_LINGER)

    async def serve_to_the_end() -> None:
        await serve_app(app, config, shutdown_trigger=closed, mode="asgi")
        group.cancel_scope.cancel()

    _announce(runtime, f"at {'https' if config.ssl_enabled else 'http'}://{host}:{port}/ditto/invoke")
    serve_app = serve_on_trio if arguments.backend == "trio" else serve_on_asyncio
    # In a task of its own, which on Python 3.11 an asyncio.TaskGroup leaves marked as cancelled.
    async with anyio.create_task_group() as group:
        group.start_soon(serve_to_the_end)
        try:
            await closed()
            await anyio.sleep(_LAST_READS)
        finally:
            _hang_up(port)


def _hang_up(port: int) -> None:
    """End the connections to `port`. Hypercorn waits for ever to write to a caller that does not read."""
    for name in os.listdir("/dev/fd"):
        with suppress(OSError):  # not a socket, or not a connected one
            connection = socket.socket(fileno=int(name))
            try:
                if (
                    connection.family in (socket.AF_INET, socket.AF_INET6)
                    and connection.getsockname()[1] == port
                ):
                    connection.getpeername()
                    connection.shutdown(socket.SHUT_RDWR)
            finally:
                connection.detach()


def _listen(address: str) -> socket.socket:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise ConfigError(f"--http takes HOST:PORT, like 127.0.0.1:8080, not {address!r}.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host.strip("[]"), int(port)), family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        raise ConfigError(f"Cannot listen on {address}: {error.strerror}.") from error


def _announce(runtime: Runtime, where: str) -> None:
    print(f"Serving {', '.join(each.address.worker_id for each in runtime.workers())} {where}", flush=True)
