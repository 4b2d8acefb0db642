"""Running allowed commands on this machine."""

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import anyio

from ditto_trio._support.contract import Contract
from ditto_trio._support.kept import uninterrupted
from ditto_trio._support.processes import LINGER, end_group, start_group
from ditto_trio._support.rules import SECONDS
from ditto_trio._support.settings import COMMAND_OUTPUT_BYTES, SandboxExecution
from ditto_trio._support.waiting import in_child_task
from ditto_trio.contracts import ConfigError, PermissionDeniedError

from ._files import SandboxError

_DEFAULTS = SandboxExecution()


@dataclass(frozen=True, slots=True, kw_only=True)
class CommandResult(Contract):
    """What a command wrote, and its exit code: minus the signal's number if a signal ended it."""

    stdout: str
    stderr: str
    exit_code: int


class SandboxExecutor(Protocol):
    """Where a sandbox's commands run. Implement it to run them in a container."""

    async def run(self, command: str, args: Sequence[str], *, workspace: Path) -> CommandResult:
        """Run the command in `workspace`. When cancelled, end it before returning."""
        ...


def create_local_sandbox_executor(
    *,
    commands: Collection[str],
    timeout: float = _DEFAULTS.timeout,
    max_output_bytes: int = _DEFAULTS.max_output_bytes,
    env: Mapping[str, str] | None = None,
) -> SandboxExecutor:
    """Give an executor for trusted `commands`, which are exact names or absolute paths.

    A command gets no shell, no input, and only `env` and `PATH=/usr/bin:/bin`. A timeout, a cancellation, or
    over `max_output_bytes` on both streams together ends its whole process group and raises.

    A command runs in the workspace, and a non-zero exit is a result. What it leaves running when it exits is
    killed a quarter of a second later. A process that leaves the group, as a daemon does, survives, but
    cannot hold the call up. If your own process is killed, a small `/bin/sh` that guards each command kills
    the group. This needs POSIX.
    """
    if isinstance(commands, str):
        raise ConfigError(f"commands must be a list, like [{commands!r}].")
    for command in commands:
        if not isinstance(command, str) or not command.strip() or ("/" in command and command[0] != "/"):
            raise ConfigError(f"The command {command!r} must be a program's name or its absolute path.")
    SECONDS.check("timeout", timeout)
    COMMAND_OUTPUT_BYTES.check("max_output_bytes", max_output_bytes)
    env = {"PATH": "/usr/bin:/bin", **(env or {})}
    if not all(isinstance(name, str) and isinstance(value, str) for name, value in env.items()):
        raise ConfigError("env must map strings to strings.")
    return _LocalExecutor(frozenset(commands), timeout, max_output_bytes, env)


class _LocalExecutor:
    def __init__(self, commands: frozenset[str], timeout: float, limit: int, env: dict[str, str]) -> None:
        self._commands = commands
        self._timeout = timeout
        self._limit = limit
        self._env = env

    async def run(self, command: str, args: Sequence[str], *, workspace: Path) -> CommandResult:
        if command not in self._commands:
            raise PermissionDeniedError(
                f"The executor does not run {command!r}. "
                "Add it to create_local_sandbox_executor(commands=[...])."
            )
        # Or Ctrl-C could come between a command's start and the `try` that ends it.
        run = uninterrupted(self._run)
        return await in_child_task(lambda: run(command, args, workspace))

    async def _run(self, command: str, args: Sequence[str], workspace: Path) -> CommandResult:
        # Pipes of our own, so that what is left in them can be read without waiting for whoever holds them.
        with ExitStack() as readers:
            with ExitStack() as writers:
                try:
                    out, err = _Pipe(readers, writers), _Pipe(readers, writers)
                    process = await start_group(
                        [command, *args], cwd=workspace, env=self._env, stdout=out.writer, stderr=err.writer
                    )
                except (OSError, ValueError) as error:
                    message = f"Cannot start {command!r} (PATH={self._env['PATH']}): {error}."
                    raise SandboxError(message, code="COMMAND_NOT_STARTED") from error

            def room() -> int:
                return self._limit - len(out.data) - len(err.data)

            async def collect(pipe: _Pipe) -> None:
                while not pipe.ended and room() >= 0:
                    await anyio.wait_readable(pipe.reader)
                    pipe.read(room() + 1)
                if room() < 0:
                    group.cancel_scope.cancel()

            exit_code = None
            try:
                async with anyio.create_task_group() as group:
                    group.cancel_scope.deadline = anyio.current_time() + self._timeout
                    group.start_soon(collect, out)
                    group.start_soon(collect, err)
                    exit_code = await process.wait()
                    group.cancel_scope.deadline = anyio.current_time() + LINGER
            finally:
                await end_group(process)
            out.read(room() + 1)
            err.read(room() + 1)

        if room() < 0:
            message = f"{command!r} wrote over {self._limit} bytes and was ended. Raise max_output_bytes."
            raise SandboxError(message, code="COMMAND_OUTPUT_LIMIT")
        if exit_code is None:
            message = f"{command!r} ran for over {self._timeout:g} s and was ended. Raise the timeout."
            raise SandboxError(message, code="COMMAND_TIMEOUT")
        stdout, stderr = (pipe.data.decode(errors="replace") for pipe in (out, err))
        return CommandResult(stdout=stdout, stderr=stderr, exit_code=exit_code)


class _Pipe:
    def __init__(self, readers: ExitStack, writers: ExitStack) -> None:
        self.reader, self.writer = os.pipe()
        readers.callback(os.close, self.reader)
        writers.callback(os.close, self.writer)
        os.set_blocking(self.reader, False)
        self.data = bytearray()
        self.ended = False

    def read(self, most: int) -> None:
        """Take what the pipe holds now, up to `most` bytes."""
        while most > 0 and not self.ended:
            try:
                chunk = os.read(self.reader, min(most, 65536))
            except BlockingIOError:
                return
            self.data += chunk
            self.ended = not chunk
            most -= len(chunk)
