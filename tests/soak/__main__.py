"""Put troubled graphs, agents and jobs through every placement, on both backends, and look for leaks.

python -m tests.soak [RUNS [BACKEND]]

Runs fail, are cancelled and are stopped at random, while worker processes are drained, killed and started
again. Afterwards no task, socket, process or capacity slot may be left, here or in a worker, and the memory
after the last batch may be no more than a little above that after the first. After each batch come bursts of
short-lived callers, whose descriptors the workers must let go of.
"""

import collections
import gc
import os
import random
import sys
import tempfile
import time
import uuid
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path

import anyio

from ditto_trio import DittoError, Graph, RunRecord, Runtime, StopSignal, define_worker
from tests.support.nats import NatsServer
from tests.support.placements import Server, until
from tests.support.programs import free_port
from tests.support.streaming_model import model_server

from .agents import open_agents
from .worker import CAPACITY, NODES, work

CALLERS, BATCHES = 48, 10
# Of every 1,000 runs. The quick ones look for leaks of a few bytes, which only a great number shows.
KINDS = {
    "quick graphs": 870,
    "local graphs": 86,
    "placed graphs": 30,
    "agents": 8,
    "sub-agents": 4,
    "jobs": 2,
}
BURSTS, BURST_CALLERS, BURST_CALLS = 3, 8, 8
GROWTH = 1.10  # of Python's allocated blocks, from the first batch to the last
PLACES = {"direct": 10, "ipc": 5, "nats": 4, "http": 1}  # with the share of the steps that each gets


def fork(places):
    left, right = (f"{place.upper()}.WORK" for place in places)
    return (
        Graph("fork")
        .node("a", "DIRECT.WORK", [], lambda jobs, _: jobs[0])
        .node("b", left, ["a"], lambda jobs, _: jobs[1])
        .node("c", right, ["a"], lambda jobs, _: jobs[2])
        .node("d", "DIRECT.WORK", ["b", "c"], lambda jobs, _: jobs[3])
    )


GRAPHS = {(left, right): fork((left, right)) for left in PLACES for right in PLACES}


async def one_graph(runtime, rng, tally, places):
    graph = GRAPHS[tuple(rng.choices(list(places), list(places.values()), k=2))]
    jobs = [{"sleep": rng.choice([0, 0, 0.002, 0.02]), "fail": rng.random() < 0.03} for _ in range(4)]
    record, signal, trouble = (
        RunRecord(),
        StopSignal(),
        rng.choice(["none", "none", "cancel", "stop", "stream"]),
    )
    run = partial(runtime.run, graph, jobs, record=record, signal=signal, wait_for_worker=0.1)

    with suppress(DittoError), anyio.move_on_after(rng.uniform(0, 0.05) if trouble == "cancel" else None):
        if trouble in ("stop", "stream"):
            async with runtime.stream(run, buffer=2) as events:
                async for _ in events:
                    if rng.random() < 0.1:
                        if trouble == "stream":
                            break
                        signal.stop(grace=rng.choice([0, 1]))
        else:
            await run()
    for job, step in zip(jobs, record.steps.values(), strict=False):
        assert step.status != "running", record
        assert not (step.status == "succeeded" and job["fail"]), record
        tally[step.status] += 1


async def at_once(job, ctx):
    if job == "fail":
        raise DittoError("on purpose")
    if isinstance(job, StopSignal):
        job.stop()


QUICK = Graph("quick").node("a", "DIRECT.QUICK", [], lambda job, _: job)
QUICK = QUICK.node("b", "DIRECT.QUICK", ["a"], lambda *_: None)


async def one_quick_graph(runtime, rng, tally):
    """Run two steps that never wait, of which the first may fail or stop the run."""
    record, signal = RunRecord(), StopSignal()
    job = rng.choices([None, "fail", signal], [8, 1, 1])[0]
    with suppress(DittoError):
        await runtime.run(QUICK, job, record=record, signal=signal)
    assert record.steps["b"].status == ("succeeded" if job is None else "not_started"), record


class Place:
    """A worker process that can be replaced, and its registration."""

    def __init__(self, kind, runtime, broker):
        self.kind, self.runtime, self.port = kind, runtime, free_port()
        self.options = {"nats": broker, "prefix": uuid.uuid4().hex, "target": f"{__package__}.worker:{kind}"}

    async def keep(self, rng, task_status):
        """Run one process until `restart` is set, and then end it, by a drain or by a kill."""
        self.restart, self.ended = anyio.Event(), anyio.Event()
        backend = f"--backend={rng.choice(['trio', 'asyncio'])}"
        async with AsyncExitStack() as stack:
            server = self.server = Server(self.kind, backend, port=self.port, **self.options)
            await anyio.to_thread.run_sync(stack.enter_context, server)
            transport = await stack.enter_async_context(server.transport(self.kind))
            (self.handle,) = await transport.register_workers(self.runtime, NODES[self.kind])
            remove_transport = self.runtime.add_transport(transport)
            task_status.started()
            await self.restart.wait()
            drains = rng.random() < 0.7
            server.terminate() if drains else server.process.kill()
            assert (await server.exit_status() == 0) == drains
            await self.handle.close()
        remove_transport()
        self.ended.set()

    async def check_is_idle(self):
        """Check that the worker has nothing but the asking call, and all its slots."""
        pin = self.handle.address.worker_id
        ask = partial(self.runtime.invoke, f"{self.kind.upper()}.CENSUS", worker_id=pin)
        async with anyio.create_task_group() as group:
            for _ in range(CAPACITY):
                group.start_soon(partial(ask, CAPACITY))  # each returns only once all have begun
        assert await ask(1) == {"working": 0, "calls": 1}

    async def check_descriptors(self):
        """Let callers come and go, some in the middle of their calls, and count what the worker keeps."""

        async def call(runtime, patience):
            with suppress(DittoError), anyio.move_on_after(patience):
                await runtime.invoke(f"{self.kind.upper()}.WORK", {"sleep": 0.05, "fail": False})

        async def come_and_go(number):
            async with (
                self.server.transport("brief", remote_cancel=bool(number % 2)) as transport,
                Runtime() as runtime,
                anyio.create_task_group() as group,
            ):
                await transport.register_workers(runtime, NODES[self.kind])
                for each in range(BURST_CALLS):
                    group.start_soon(call, runtime, 0.03 if each % 2 else None)

        before = descriptors(self.server.process.pid)
        for _ in range(BURSTS):
            async with anyio.create_task_group() as callers:
                for number in range(BURST_CALLERS):
                    callers.start_soon(come_and_go, number)
        await anyio.sleep(0.2)  # for the handlers that nobody cancelled
        with anyio.move_on_after(5):
            await until(lambda: descriptors(self.server.process.pid) <= before)
        assert descriptors(self.server.process.pid) <= before, (self.kind, before)


async def soak(runs, broker, origin, folder):
    rng, tally, blocks = random.Random(1), collections.Counter(), []

    async def call_until(total):
        while tally["begun"] < total:
            tally["begun"] += 1
            (kind,) = rng.choices(list(KINDS), list(KINDS.values()))
            await runners[kind](rng, tally)
            tally[kind] += 1

    async def replace(place):
        await anyio.sleep(0.5)
        place.restart.set()
        await place.ended.wait()
        await processes.start(place.keep, rng)
        tally["restarts"] += 1

    direct = define_worker("SOAK", nodes={"DIRECT.WORK": work, "DIRECT.QUICK": at_once}, concurrency=CALLERS)
    tasks = len(anyio.get_running_tasks())
    async with (
        Runtime(workers={"direct": direct}) as runtime,
        open_agents(runtime, origin, folder) as agents,
        anyio.create_task_group() as processes,
    ):
        runners = {
            "quick graphs": partial(one_quick_graph, runtime),
            "local graphs": partial(one_graph, runtime, places={"direct": 1}),
            "placed graphs": partial(one_graph, runtime, places=PLACES),
            "agents": partial(agents.one_run, delegate=False),
            "sub-agents": partial(agents.one_run, delegate=True),
            "jobs": agents.one_job,
        }
        places = [Place(kind, runtime, broker) for kind in ("ipc", "http", "nats")]
        for place in places:
            await processes.start(place.keep, rng)
        for batch in range(1, BATCHES + 1):
            async with anyio.create_task_group() as group:
                for _ in range(CALLERS):
                    group.start_soon(call_until, runs * batch // BATCHES)
                group.start_soon(replace, places[batch % 3])
            assert not any(worker.active for worker in runtime.workers())
            for place in places:
                if place.kind != "ipc":  # which has one caller for life
                    await place.check_descriptors()
                await place.check_is_idle()
            assert len(runtime._engine.calls) <= 1  # the queue's worker
            gc.collect()
            blocks.append(sys.getallocatedblocks())
            print(f"  after {tally['begun']:,} runs: {blocks[-1]:,} allocated blocks", flush=True)
        for place in places:
            place.restart.set()
    assert len(anyio.get_running_tasks()) == tasks
    assert blocks[-1] <= blocks[0] * GROWTH, blocks
    return dict(tally)


def descriptors(pid="self"):
    return len(os.listdir(f"/proc/{pid}/fd"))


def children():
    return "".join(path.read_text() for path in Path("/proc/self/task").glob("*/children")).split()


runs, backends = int(sys.argv[1]) if sys.argv[1:] else 1_000_000, sys.argv[2:] or ["trio", "asyncio"]
for backend in backends:
    start, cpu, before = time.monotonic(), sum(os.times()[:4]), descriptors()
    with NatsServer() as nats, model_server() as origin, tempfile.TemporaryDirectory() as folder:
        tally = anyio.run(soak, runs // len(backends), nats, origin, folder, backend=backend)
    assert (descriptors(), children()) == (before, [])
    seconds = (
        f"{time.monotonic() - start:.0f} s, with {sum(os.times()[:4]) - cpu:.0f} s of CPU in all processes"
    )
    print(f"{backend}: {tally} in {seconds}", flush=True)
