"""Durable runs whose steps cross a transport."""

import socket
from contextlib import asynccontextmanager

import anyio
import pytest

from ditto_trio import DittoError, Runtime
from ditto_trio.checkpoints import UnknownOutcomeError
from ditto_trio.transports import create_ipc_transport, serve_worker_ipc
from tests.support.durable import asks, result, steps

pytestmark = pytest.mark.anyio


@asynccontextmanager
async def remotely(job):
    """Give a runtime that reaches the job's worker over a socket, and a function that cuts that socket."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        async with (
            Runtime(workers=[job.worker]) as server,
            anyio.create_task_group() as group,
            create_ipc_transport(id="ipc", channel=ours) as transport,
            Runtime() as runtime,
        ):
            await group.start(serve_worker_ipc, server, theirs)
            await transport.register_workers(runtime)
            yield runtime, lambda: theirs.shutdown(socket.SHUT_RDWR)
            await server.close()


async def test_a_step_whose_reply_was_lost_is_unknown_and_keeps_its_key_in_another_place(job):
    graph = steps("a", "b:a", tries=["a"])
    async with remotely(job) as (runtime, cut):

        async def loses_the_connection(ctx):
            cut()
            await anyio.sleep_forever()

        job.script("a", result("success"))
        job.script("b", loses_the_connection)
        with pytest.raises(DittoError) as lost:
            await runtime.run(graph, None, checkpoint=job.checkpoint)
    assert lost.value.status == "outcome_unknown"
    with pytest.raises(UnknownOutcomeError) as raised:
        await job.run(graph)
    await job.checkpoint.retry(raised.value.steps[0].id)
    assert (await job.run(graph))["a"].output == "fine"
    assert (job.ran, job.keys["b"]) == ({"a": 1, "b": 2}, {raised.value.steps[0].id})


async def test_a_remote_handler_is_told_that_it_cannot_ask(job):
    job.script("a", asks("May I?"))
    async with remotely(job) as (runtime, _):
        with pytest.raises(DittoError) as raised:
            await runtime.run(steps("a"), None, checkpoint=job.checkpoint)
    assert (raised.value.code, await job.statuses()) == ("NOT_DURABLE", {"a": "failed"})
