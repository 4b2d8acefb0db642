"""What only Temporal has: a server of its own, and a thread."""

import socket

import anyio
import pytest

from ditto_trio.adapters.temporal import TemporalJobQueue
from ditto_trio.checkpoints import CheckpointError
from tests.support.jobs import chain
from tests.support.lab import Gate

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("back_end", ["temporal"])
async def test_a_cancelled_worker_leaves_no_step_running_and_its_run_in_the_queue(desk):
    desk.script("a", gate := Gate("never"))
    id = await desk.jobs.start("chain", "a")
    with anyio.CancelScope() as scope:
        async with desk.worker({"chain": chain}, lease=600):
            await gate.started.wait()
            scope.cancel()
            await anyio.sleep_forever()
    state = await desk.jobs.inspect(id)
    assert (state.info.status, state.steps[0].status) == ("queued", "unknown")


async def test_a_server_that_is_not_there_and_a_queue_that_is_not_open_are_named(desk):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        queue = TemporalJobQueue(desk.store, f"127.0.0.1:{unused.getsockname()[1]}")
        with pytest.raises(CheckpointError, match="Cannot connect to Temporal"):
            await queue.__aenter__()
    with pytest.raises(CheckpointError, match="async with"):
        await queue.start("chain")
