"""A child process in a group of its own, so that ending it also ends whatever it started.

A process that is killed cannot end its children. So each group has a guard: a shell that waits on a pipe
from this process, and kills the group when the pipe closes. Invariants:

1. Only this process holds the pipe's writing end, so it closes exactly when this process has ended.
2. A guard is in a session of its own, so that what kills this process's group does not kill the guard.
3. A guard is dismissed together with its group, so it never signals a number that has been used again.
"""

import atexit
import functools
import os
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anyio

from ditto_trio.contracts import ConfigError

if TYPE_CHECKING:
    from anyio.abc import Process

# How long the processes that the first one leaves behind may go on writing.
LINGER = 0.25

# A killed process runs no more of its code, but stays listed until it is reaped: in a container, maybe never.
_REAP_WAIT = 0.1

_GUARD = ["/bin/sh", "-c", 'read group && { read _; kill -s KILL -- "-$group"; }', "ditto-trio-guard"]

_guards: "dict[Process, tuple[Process, int]]" = {}  # of each group, with the writing end of its pipe
_lifelines: set[int] = set()  # all such writing ends
_held_by_guards: list[int] = []


async def start_group(
    argv: Sequence[str],
    *,
    cwd: str | Path | None,
    env: Mapping[str, str],
    stdin: int = subprocess.DEVNULL,
    stdout: int,
    stderr: int | None,
) -> "Process":
    """Start a process. A cancellation cannot come between its start and the caller's `try`."""
    await anyio.lowlevel.checkpoint_if_cancelled()
    if any("\0" in str(word) for word in argv):  # uvloop would cut the word there, and run what is left
        raise ValueError("embedded null byte")
    with anyio.CancelScope(shield=True):
        guard = await _start_guard()
        try:
            process = await anyio.open_process(
                argv, cwd=cwd, env=env, stdin=stdin, stdout=stdout, stderr=stderr, start_new_session=True
            )
        except BaseException:
            await _dismiss(guard)
            raise
    if guard is not None:
        _guards[process] = guard
        _name_group(guard[1], process.pid)
    return process


def signal_group(process: "Process", number: int) -> bool:
    """Signal the process's group, and say whether it still had a member."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)
        return True
    return False


async def end_group(process: "Process") -> None:
    """Kill the process's group and wait for it, also in a cancelled scope."""
    with anyio.CancelScope(shield=True):
        signal_group(process, signal.SIGKILL)
        try:
            await _dismiss(_guards.pop(process, None))
        finally:
            await process.aclose()
        with anyio.move_on_after(_REAP_WAIT):
            await wait_for_group(process)


async def wait_for_group(process: "Process") -> None:
    """Wait until the process and the rest of its group have ended."""
    await process.wait()
    while signal_group(process, 0):  # noqa: ASYNC110 (only its parent can wait for a process)
        await anyio.sleep(0.005)


@functools.cache
def inherited_channel() -> int:
    """Give the descriptor of the IPC channel that this process's parent passed to it."""
    try:
        # Taken out, as Node does: a Node program that a handler starts would use the number, and crash.
        return int(os.environ.pop("NODE_CHANNEL_FD"))
    except (KeyError, ValueError):
        raise ConfigError(
            "This process has inherited no IPC channel: NODE_CHANNEL_FD is not set. "
            "Start it with open_worker_process, or from Node with an 'ipc' stdio slot."
        ) from None


def guard_own_group(channel: int, parent_has_gone: Callable[[], bool]) -> None:
    """Make what this process starts end with it, even if its parent is not there to see to that.

    From now on every guard holds `channel` open, so the parent sees it close only when they have acted.
    """
    _held_by_guards.append(channel)
    if os.getpgrp() != os.getpid():  # the group holds more than what this process started
        return
    reader, lifeline = _open_pipe()
    try:
        guard = subprocess.Popen(_GUARD, **_guard_options(reader))
    except FileNotFoundError:
        return _close(lifeline)
    finally:
        os.close(reader)
    _name_group(lifeline, os.getpid())

    @atexit.register
    def dismiss() -> None:
        if lifeline in _lifelines and not parent_has_gone():
            guard.kill()
            guard.wait()


async def _start_guard() -> "tuple[Process, int] | None":
    reader, lifeline = _open_pipe()
    try:
        return await anyio.open_process(_GUARD, **_guard_options(reader)), lifeline
    except BaseException as error:
        _close(lifeline)
        if isinstance(error, FileNotFoundError):  # a system without a shell can still run commands
            return None
        raise
    finally:
        os.close(reader)


async def _dismiss(guard: "tuple[Process, int] | None") -> None:
    if guard is not None:
        process, lifeline = guard
        signal_group(process, signal.SIGKILL)
        _close(lifeline)
        await process.aclose()


def _guard_options(reader: int) -> dict[str, Any]:
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return {"stdin": reader, **quiet, "env": {}, "pass_fds": _held_by_guards, "start_new_session": True}


def _name_group(lifeline: int, group: int) -> None:
    with suppress(BrokenPipeError):  # somebody has killed the guard
        os.write(lifeline, b"%d\n" % group)


def _open_pipe() -> tuple[int, int]:
    reader, lifeline = os.pipe()
    _lifelines.add(lifeline)
    return reader, lifeline


def _close(lifeline: int) -> None:
    _lifelines.remove(lifeline)
    os.close(lifeline)


def _forget_guards() -> None:
    _guards.clear()
    for lifeline in list(_lifelines):
        _close(lifeline)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_guards)  # invariant 1
