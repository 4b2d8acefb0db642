"""What the tests of the sandbox, of tools and of MCP share."""

import os
import time
from pathlib import Path

import anyio


def is_running(pid):
    """Say whether a process lives on. A killed one needs the CPU once more, and may stay as a zombie.

    This blocks on purpose: no task gets the chance to end the process late.
    """
    for _ in range(500):
        try:
            os.kill(int(pid), 0)
            if Path("/proc").exists() and ") Z " in Path(f"/proc/{pid}/stat").read_text():
                return False
        except (ProcessLookupError, FileNotFoundError):
            return False
        time.sleep(0.01)
    return True


async def line_in(path):
    """Wait for another process to write a line to a file."""
    with anyio.fail_after(60):
        while not (path.exists() and path.read_text().endswith("\n")):  # noqa: ASYNC110
            await anyio.sleep(0.01)
    return path.read_text().strip()


async def cancel_when(ready, async_fn):
    """Run `async_fn`, and cancel it once `ready()` returns."""
    async with anyio.create_task_group() as group:
        group.start_soon(async_fn)
        await ready()
        group.cancel_scope.cancel()
