"""What a process started ends when that process is killed."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import anyio
import pytest

from ditto_trio import DittoError, Runtime, define_worker
from ditto_trio.sandbox import Sandbox, SandboxPolicy, create_local_sandbox_executor
from ditto_trio.transports import open_worker_process
from tests.support.docs import ROOT
from tests.support.placements import until

pytestmark = [pytest.mark.anyio, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

TARGET = "tests.transports.test_orphans:workers"


async def start_things(note, ctx):
    """Start a plain child, and then a command that has a child of its own. The note gets all their ids."""
    child = subprocess.Popen(["sleep", "100"])  # noqa: ASYNC220
    script = f'sleep 100 & sleep 0.1; echo {os.getpid()} {child.pid} $$ $! > "$0.new"; mv "$0.new" "$0"; wait'
    executor = create_local_sandbox_executor(commands=["sh"], timeout=100)
    await Sandbox(".", SandboxPolicy(execute=True), executor).run("sh", ["-c", script, note])


workers = {"w": define_worker("W", nodes={"W.START": start_things})}


def running(note):
    found = []
    for pid in note.read_text().split():
        with suppress(FileNotFoundError, ProcessLookupError):
            found += (
                [pid] if Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z" else []
            )
    return found


async def call(runtime, note):
    with suppress(DittoError):
        await runtime.invoke("W.START", str(note))


async def parent(note):
    async with Runtime() as runtime, open_worker_process(runtime, TARGET):
        await call(runtime, note)


async def test_a_killed_worker_takes_its_commands_with_it(tmp_path):
    note = tmp_path / "ids"
    async with Runtime() as runtime, open_worker_process(runtime, TARGET) as worker:
        async with anyio.create_task_group() as group:
            group.start_soon(call, runtime, note)
            await until(note.exists)
            assert len(running(note)) == 4
            os.kill(worker.pid, signal.SIGKILL)
    await until(lambda: not running(note))


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("the_worker_too", [False, True])
async def test_a_killed_parent_takes_its_worker_and_all_that_that_started(
    tmp_path, anyio_backend, the_worker_too
):
    note = tmp_path / "ids"
    program = f"import anyio, sys, {TARGET.partition(':')[0]} as it; anyio.run(it.parent, sys.argv[1])"
    async with await anyio.open_process(
        [sys.executable, "-c", program, note], cwd=ROOT, stderr=None
    ) as process:
        await until(note.exists)
        process.kill()
        if the_worker_too:
            os.kill(int(note.read_text().split()[0]), signal.SIGKILL)
    await until(lambda: not running(note))
