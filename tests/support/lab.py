"""A worker that runs whatever async function it is given, and steps that a test holds open."""

import asyncio
import contextlib
from types import SimpleNamespace

import anyio
import pytest

from ditto_trio import Graph, Runtime, define_worker

DO = "LAB.DO"

asyncio_only = pytest.mark.parametrize("anyio_backend", ["asyncio"])


async def do(action, ctx):
    return await action(ctx)


def lab_worker(**options):
    return define_worker("LAB", nodes={DO: do}, **options)


def lab(*, concurrency=None, **options):
    return Runtime(workers={"lab": lab_worker(concurrency=concurrency)}, **options)


def step(action, *needs, **options):
    return action, needs, options


def graph_of(id="g", /, **steps):
    graph = Graph(id)
    for name, spec in steps.items():
        action, needs, options = spec if isinstance(spec, tuple) else step(spec)
        graph = graph.node(name, DO, needs, lambda _, out, action=action: action, **options)
    return graph


def gives(value):
    async def action(ctx):
        return value

    return action


def raises(error, *, after=None):
    async def action(ctx):
        if after is not None:
            await after.wait()
        raise error

    return action


class Gate:
    """An action that waits until the test opens it, and remembers how it ended."""

    def __init__(self, value="done"):
        self.value = value
        self.started = anyio.Event()
        self.opened = anyio.Event()
        self.outcome = None
        self.ctx = None

    async def __call__(self, ctx):
        self.ctx = ctx
        self.outcome = "running"
        self.started.set()
        try:
            await self.opened.wait()
        except anyio.get_cancelled_exc_class():
            self.outcome = "cancelled"
            raise
        self.outcome = "finished"
        return self.value

    def open(self):
        self.opened.set()


def statuses(record):
    return {id: step.status for id, step in record.steps.items()}


async def settle():
    # On asyncio, all tasks can look blocked while callbacks that will wake them are still queued.
    for _ in range(30):
        await anyio.lowlevel.checkpoint()
    await anyio.wait_all_tasks_blocked()


@contextlib.asynccontextmanager
async def background(fn, *args, native=False, **options):
    """Run a call beside the test. On leaving, wait for it; `.result` or `.error` says how it ended."""
    job = SimpleNamespace(result=None, error=None, cancelled=False, done=False)
    scope = anyio.CancelScope()
    job.cancel = scope.cancel

    async def run():
        with scope:
            try:
                job.result = await fn(*args, **options)
            except anyio.get_cancelled_exc_class():
                job.cancelled = True
                raise
            except Exception as error:
                job.error = error
            finally:
                job.done = True

    if native:
        task = asyncio.create_task(run())
        job.cancel = task.cancel
        try:
            yield job
        except BaseException:
            task.cancel()
            raise
        await asyncio.wait([task])
    else:
        async with anyio.create_task_group() as group:
            group.start_soon(run)
            yield job
