"""Worker processes that a runtime starts and ends."""

import os
import signal
import subprocess
import sys
import textwrap

import anyio
import pytest

from ditto_trio import Runtime, TransportError
from ditto_trio.transports import open_worker_process
from tests.support.docs import ROOT
from tests.support.placements import until

pytestmark = pytest.mark.anyio

TARGET = "tests.support.remote:workers"


@pytest.fixture(autouse=True)
def in_the_project(monkeypatch):
    monkeypatch.chdir(ROOT)


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return bool(state.strip()) and not state.startswith("Z")


async def test_the_workers_are_there_inside_the_block_and_leaving_drains_them(trail, anyio_backend, capfd):
    results = []

    async def hold():
        results.append(await runtime.invoke("LAB.HOLD", trail.folder))

    async def release_when_draining():
        await until(lambda: not runtime.workers())
        await anyio.sleep(0.1)
        trail.mark("go")

    async with Runtime(host_id="here") as runtime, anyio.create_task_group() as group:
        async with open_worker_process(runtime, TARGET) as child:
            assert {each.address.host_id for each in child.workers} == {"here"}
            about = await runtime.invoke("LAB.ABOUT", None, worker_id="lab")
            assert (about["pid"], about["backend"]) == (child.pid, anyio_backend)
            group.start_soon(hold)
            await trail.wait("started")
            group.start_soon(release_when_draining)
        with pytest.raises(ProcessLookupError):
            os.kill(child.pid, 0)
    assert results == ["held"]
    assert "is no packet" in capfd.readouterr().out


async def test_cancelling_the_block_cancels_calls_in_flight_without_a_drain(trail):
    async def hold():
        with pytest.raises(TransportError, match="cancelled it"):
            await runtime.invoke("LAB.HOLD", trail.folder)

    async with Runtime() as runtime, anyio.create_task_group() as group:
        with anyio.CancelScope() as scope:
            async with open_worker_process(runtime, TARGET, drain_timeout=600) as child:
                group.start_soon(hold)
                await trail.wait("started")
                scope.cancel()
        assert trail.has("cleaned") and not is_running(child.pid)


async def test_a_module_that_cannot_be_imported_is_an_error_at_once(capfd):
    async with Runtime() as runtime:
        with pytest.raises(TransportError, match="'no_such:workers' did not start"):
            async with open_worker_process(runtime, "no_such:workers"):
                pass
    assert "There is no module 'no_such'" in capfd.readouterr().err


async def test_a_program_without_a_main_guard_does_not_start_children_without_end(
    tmp_path, monkeypatch, capfd
):
    source = """
        import anyio, os
        from ditto_trio import Runtime
        from ditto_trio.transports import open_worker_process

        async def main():
            # So that this test ends even where the refusal is missing.
            assert "NESTED" not in os.environ
            env = {**os.environ, "NESTED": "1"}
            async with Runtime() as runtime, open_worker_process(runtime, "unguarded:workers", env=env):
                pass

        anyio.run(main)
    """
    (tmp_path / "unguarded.py").write_text(textwrap.dedent(source))
    monkeypatch.chdir(tmp_path)
    async with Runtime() as runtime:
        with pytest.raises(TransportError, match="did not start"):
            async with open_worker_process(runtime, "unguarded:workers"):
                pass
    assert 'under `if __name__ == "__main__":`' in capfd.readouterr().err


@pytest.mark.parametrize(("killed", "anyio_backend"), [(False, "trio"), (True, "asyncio")])
async def test_what_the_process_started_ends_with_it(tmp_path, monkeypatch, killed, anyio_backend):
    source = """
        import contextlib, os, time
        from ditto_trio import define_worker

        @contextlib.asynccontextmanager
        async def workers():
            assert "NODE_CHANNEL_FD" not in os.environ  # a Node program would take it for its own
            if not (sleeper := os.fork()):  # as in a process pool, it holds the channel open
                time.sleep(600)
            async def pid(_, ctx):
                return sleeper
            yield {"w": define_worker("W", nodes={"W.PID": pid})}
    """
    (tmp_path / "careless.py").write_text(textwrap.dedent(source))
    monkeypatch.chdir(tmp_path)
    async with Runtime() as runtime, open_worker_process(runtime, "careless:workers") as child:
        sleeper = await runtime.invoke("W.PID", None)
        assert is_running(sleeper)
        if killed:
            os.kill(child.pid, signal.SIGKILL)
            await until(lambda: not runtime.workers()[0].available)
    await until(lambda: not is_running(sleeper))


@pytest.mark.parametrize(("node", "anyio_backend"), [("LAB.HOLD", "trio"), ("LAB.BLOCK", "asyncio")])
async def test_the_process_exits_when_its_parent_is_killed(trail, node, anyio_backend):
    source = f"""
        import anyio
        from ditto_trio import Runtime
        from ditto_trio.transports import open_worker_process

        async def main():
            async with Runtime() as runtime, open_worker_process(runtime, {TARGET!r}) as child:
                print(child.pid, flush=True)
                await runtime.invoke({node!r}, {trail.folder!r})

        anyio.run(main, backend={anyio_backend!r})
    """
    async with await anyio.open_process(
        [sys.executable, "-c", textwrap.dedent(source)], stderr=None
    ) as parent:
        pid = int(await parent.stdout.receive())
        await trail.wait("started")
        parent.kill()
    await until(lambda: not is_running(pid))
    assert trail.has("cleaned") == (node == "LAB.HOLD")
