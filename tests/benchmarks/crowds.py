"""For `scaling`: work in which many tasks fail, or wait for the same thing, at once."""

import gc
import time
from contextlib import suppress

import anyio

from ditto_trio import Event, Graph, Runtime, define_worker


async def fail(_, ctx):
    await anyio.sleep(0.3)
    raise ConnectionError


async def talk(_, ctx):
    for number in range(5):
        await ctx.report(number)


async def hold(event, ctx):
    await event.wait()


def wide(size, node):
    graph = Graph()
    for number in range(size):
        graph = graph.node(str(number), node, [], lambda *_: None)
    return graph


async def all_fail(runtime, size):
    graph, start = wide(size, "CROWD.FAIL"), time.process_time()
    with suppress(ConnectionError):
        await runtime.run(graph, None)
    return time.process_time() - start


async def streamed(runtime, size):
    graph, start = wide(size, "CROWD.TALK"), time.process_time()
    async with runtime.stream(runtime.run, graph, None) as events:
        async for _ in events:
            pass
    return time.process_time() - start


async def emitters(runtime, size):
    async def emit():
        for _ in range(10):
            await runtime.emit(Event(type="ping"))

    runtime.subscribe("ping", lambda event: None)
    start = time.process_time()
    async with anyio.create_task_group() as group:
        for _ in range(size):
            group.start_soon(emit)
    await runtime.drain_events()
    return time.process_time() - start


async def beside_waiters(runtime, size):
    await runtime.register(define_worker("SLOW", nodes={"SLOW.HOLD": hold}, concurrency=1))
    released = anyio.Event()
    async with anyio.create_task_group() as group:
        for _ in range(size):
            group.start_soon(lambda: runtime.invoke("SLOW.HOLD", released, wait_for_worker=600))
        await anyio.wait_all_tasks_blocked()
        start = time.process_time()
        for _ in range(size):
            await runtime.invoke("CROWD.TALK", None)
        spent = time.process_time() - start
        released.set()
    return spent


CROWDS = {
    "400 and 4,000 steps that all fail": (all_fail, 400),
    "400 and 4,000 streamed steps": (streamed, 400),
    "200 and 2,000 emitters on a full queue": (emitters, 200),
    "calls beside 400 and 4,000 that wait": (beside_waiters, 400),
}


def cost_in_crowd(backend, name, factor):
    """Give the microseconds of CPU for each step, emitter or call."""
    case, size = CROWDS[name]

    async def measure(size):
        worker = define_worker("CROWD", nodes={"CROWD.FAIL": fail, "CROWD.TALK": talk})
        async with Runtime(workers=[worker]) as runtime:
            gc.collect()
            return await case(runtime, size) / size * 1e6

    anyio.run(measure, 10, backend=backend)
    return anyio.run(measure, size * factor, backend=backend)
