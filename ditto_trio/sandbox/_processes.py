"""A child process in a group of its own, so that ending it also ends whatever it started."""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import anyio

if TYPE_CHECKING:
    from anyio.abc import Process

# How long the processes that the first one leaves behind may go on writing.
LINGER = 0.25

# A killed process runs no more of its code, but stays listed until it is reaped: in a container, maybe never.
_REAP_WAIT = 0.1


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
    with anyio.CancelScope(shield=True):
        process = await anyio.open_process(
            argv, cwd=cwd, env=env, stdin=stdin, stdout=stdout, stderr=stderr, start_new_session=True
        )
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
        await process.aclose()
        with anyio.move_on_after(_REAP_WAIT):
            await wait_for_group(process)


async def wait_for_group(process: "Process") -> None:
    """Wait until the process and the rest of its group have ended."""
    await process.wait()
    while signal_group(process, 0):  # noqa: ASYNC110 (only its parent can wait for a process)
        await anyio.sleep(0.005)
