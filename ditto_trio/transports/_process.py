"""A worker process that this one starts, calls over IPC, and ends."""

import os
import signal
import socket
import subprocess
import sys
import uuid
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any, Unpack

import anyio
import sniffio
from anyio.abc import Process

from ditto_trio._support.kept import kept
from ditto_trio._support.processes import end_group
from ditto_trio._support.rules import DELAY
from ditto_trio.contracts import ConfigError, NodeType, TransportError
from ditto_trio.runtime import Runtime, WorkerHandle

from ._caller import RemoteTransport, TransportOptions
from ._ipc import create_ipc_transport

_EXIT_TIMEOUT = 5.0  # seconds after the drain for the child to clean up and exit, before it is killed
_GUARD_TIMEOUT = 1.0


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkerProcess:
    """A running worker process, and the handles of its workers in the runtime that started it."""

    pid: int
    workers: Sequence[WorkerHandle]


@asynccontextmanager
async def open_worker_process(
    runtime: Runtime,
    target: str,
    nodes: Iterable[NodeType[Any, Any] | str] = (),
    *,
    args: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
    drain_timeout: float = 30,
    **options: Unpack[TransportOptions],
) -> AsyncIterator[WorkerProcess]:
    """Run `ditto-trio serve target --ipc`, and register its workers in `runtime`, for an `async with` block.

    `target` is `"module:attribute"`, found from the current folder or beside the running script. `nodes` is
    as for `register_workers`, `args` holds more options of the command, and `env` replaces the environment.
    Leaving lets calls in flight go on for `drain_timeout` seconds, or cancels them if the block is being
    cancelled, and returns when the process and all that it started have ended.
    """
    if isinstance(args, str):
        raise ConfigError(f"args must be a list: write {args.split()!r}.")
    _refuse_while_importing(target.partition(":")[0])
    id = f"process-{uuid.uuid4().hex[:8]}"
    command = [sys.executable, "-m", "ditto_trio.cli", "serve", target, "--ipc"]
    command += [f"--host-id={runtime.host_id}", f"--process-id={id}"]
    command += [f"--backend={sniffio.current_async_library()}"]
    command += [f"--drain-timeout={DELAY.check('drain_timeout', drain_timeout)}", *args]

    ours, theirs = socket.socketpair()
    with ours, theirs:
        # The transport outlives the process, to hear the replies of its drain.
        async with (
            create_ipc_transport(id=id, channel=ours, **options) as transport,
            kept(_until_hung_up(transport)),
            _child(command, os.environ if env is None else env, theirs) as child,
        ):
            try:
                handles = await transport.register_workers(runtime, nodes)
            except TransportError as error:
                message = f"The worker process for {target!r} did not start. Its error output says why."
                raise TransportError(message, code=error.code, status="not_sent") from error
            remove_transport, cancelled = runtime.add_transport(transport), False
            try:
                yield WorkerProcess(pid=child.pid, workers=handles)
            except BaseException as error:
                cancelled = not isinstance(error, Exception)
                raise
            finally:
                for handle in handles:
                    handle.unregister()
                remove_transport()
                if not cancelled:
                    await _stop(child, signal.SIGTERM, drain_timeout + _EXIT_TIMEOUT)


@asynccontextmanager
async def _until_hung_up(transport: RemoteTransport) -> AsyncIterator[None]:
    # The guards of the child's commands hold its channel open until they have killed those commands.
    yield
    with anyio.move_on_after(_GUARD_TIMEOUT):
        while transport.available:  # noqa: ASYNC110 (a few milliseconds, and only after a crash)
            await anyio.sleep(0.002)


def _refuse_while_importing(module: str) -> None:
    # The child imports the module too, so it would start a child of its own, and so on without end.
    if getattr(getattr(sys.modules.get(module), "__spec__", None), "_initializing", False):
        raise ConfigError(
            f"Importing {module!r} starts a worker process that imports it again. "
            'Put the program\'s start under `if __name__ == "__main__":`.'
        )


def _child(
    command: list[str], env: Mapping[str, str], channel: socket.socket
) -> AbstractAsyncContextManager[Process]:
    paths = [sys.path[0], *filter(None, [env.get("PYTHONPATH")])]
    env = {**env, "NODE_CHANNEL_FD": str(channel.fileno()), "NODE_CHANNEL_SERIALIZATION_MODE": "json"}
    env["PYTHONPATH"] = os.pathsep.join(paths)

    @asynccontextmanager
    async def run() -> AsyncIterator[Process]:
        # In a session of its own, so that a terminal's Ctrl-C reaches only this process, which then stops it.
        with anyio.CancelScope(shield=True), channel:
            process = await anyio.open_process(
                command,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=None,
                stderr=None,
                pass_fds=[channel.fileno()],
                start_new_session=True,
            )
        async with anyio.create_task_group() as group:
            group.start_soon(_reap, process)
            yield process
            await _stop(process, signal.SIGINT, _EXIT_TIMEOUT)
            group.cancel_scope.cancel()

    return kept(run())


async def _reap(process: Process) -> None:
    # As soon as it dies: its forks, such as a process pool's, hold the channel open and would hide that.
    try:
        await process.wait()
    finally:
        await end_group(process)


async def _stop(process: Process, number: int, patience: float) -> None:
    if process.returncode is None:
        with suppress(ProcessLookupError):  # not send_signal, which may reap the child behind asyncio's back
            os.kill(process.pid, number)
        with anyio.move_on_after(patience):
            await process.wait()
