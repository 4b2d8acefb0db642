"""The life of a serving process: start the runtime, serve it, and close it on a signal."""

import argparse
import inspect
import os
import select
import signal
import socket
import ssl
import threading
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

import anyio

from ditto_trio._support.kept import kept, without_groups
from ditto_trio._support.processes import guard_own_group, inherited_channel
from ditto_trio.config import load_config
from ditto_trio.contracts import ConfigError
from ditto_trio.runtime import Runtime
from ditto_trio.transports import create_worker_http_handler, serve_worker_ipc

# How long a draining server goes on refusing, so that busy callers hear of it before their connections close.
_LINGER = 0.5
_LAST_READS = 3.0  # seconds that callers then have to read their replies
_ORPHAN_GRACE = 3.0


def exit_with_parent() -> None:
    """Make this process and all that it starts end after its parent, even if a handler blocks the loop."""
    channel = inherited_channel()

    def parent_has_gone(milliseconds: int | None = 0) -> bool:
        hang_up = select.poll()
        hang_up.register(channel, select.POLLHUP)
        return bool(hang_up.poll(milliseconds))

    def watch() -> None:
        parent_has_gone(None)
        time.sleep(_ORPHAN_GRACE)
        if os.getpgrp() == os.getpid():  # then the group holds only what this process started
            os.killpg(0, signal.SIGKILL)
        os._exit(1)

    try:
        guard_own_group(channel, parent_has_gone)
    except OSError as error:
        raise ConfigError(f"The IPC channel is not an open socket: {error.strerror}.") from error
    threading.Thread(target=watch, name="ditto-trio parent watch", daemon=True).start()


async def serve(arguments: argparse.Namespace, workers: Any) -> None:
    async with AsyncExitStack() as stack:
        options: dict[str, Any] = {"config": load_config(arguments.config)}
        if arguments.http is not None:
            from ._asgi import listen

            arguments.listener = stack.enter_context(listen(arguments.http))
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
            runtime.request_close(arguments.drain_timeout if number == signal.SIGTERM else 0)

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
    from ._asgi import serve_asgi

    async def closed() -> None:
        await runtime.wait_closed()
        await anyio.sleep(_LINGER)

    tls = _load_tls(arguments.tls_cert, arguments.tls_key) if arguments.tls_cert else None
    host, port = arguments.http.rpartition(":")[0], arguments.listener.getsockname()[1]
    _announce(runtime, f"at {'https' if tls else 'http'}://{host}:{port}/ditto/invoke")
    await serve_asgi(app, arguments.listener, tls, until=closed, grace=_LAST_READS)


def _load_tls(certificate: str, key: str | None) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.set_alpn_protocols(["http/1.1"])
    try:
        context.load_cert_chain(certificate, key)
    except OSError as error:
        raise ConfigError(f"Cannot use the TLS certificate and key: {error.strerror}.") from error
    return context


def _announce(runtime: Runtime, where: str) -> None:
    print(f"Serving {', '.join(each.address.worker_id for each in runtime.workers())} {where}", flush=True)
