"""What a benchmark needs of a runtime, and the adapters for ditto_trio and for bare tasks.

An adapter turns bodies, which are async functions of no arguments, into a `Plan`:

    chain(bodies)     one after another
    branches(chains)  a source, the chains side by side, and a join
    map(n, body)      the same with n dynamic copies of one body, where a runtime has that
    loop(n, body)     one body, n times
"""

import asyncio
import importlib
import json
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import anyio

from ditto_trio import Graph, Loop, Runtime, define_worker


@dataclass
class Plan:
    run: Callable  # awaits one whole run
    stream: Callable | None = None  # opens the runtime's own way to stream one
    native: Any = None


async def nothing():
    pass


def in_fresh_process(module, *args):
    """Give what `python -m module args` prints last, as JSON."""
    command = [sys.executable, "-m", module, *args]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=300, check=True).stdout
    return json.loads(printed.splitlines()[-1])


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)
    print()


class Adapter:
    def __init__(self, backend=None):
        self.backend = backend or "asyncio"
        self.library = importlib.import_module(self.backend)
        self.sleep = self.library.sleep

    def main(self, fn):
        return self.library.run(fn) if self.backend == "trio" else asyncio.run(fn())

    async def many(self, n, fn):
        if self.backend == "trio":
            async with self.library.open_nursery() as nursery:
                for _ in range(n):
                    nursery.start_soon(fn)
        else:
            async with asyncio.TaskGroup() as group:
                for _ in range(n):
                    group.create_task(fn())


class Ditto(Adapter):
    """The public API with default options. Every step is routed to a registered worker."""

    replicas = 1

    def main(self, fn):
        async def handler(body, ctx):
            await body()

        async def inside_runtime():
            worker = define_worker("BENCH", nodes={"BENCH.RUN": handler})
            async with Runtime(workers=[worker] * self.replicas) as self.runtime:
                return await fn()

        return super().main(inside_runtime)

    def _add(self, graph, previous, prefix, bodies):
        for i, body in enumerate(bodies):
            graph = graph.node(f"{prefix}{i}", "BENCH.RUN", previous, lambda _, out, body=body: body)
            previous = [f"{prefix}{i}"]
        return graph, previous

    def _plan(self, graph):
        run = partial(self.runtime.run, graph, None)
        return Plan(run, partial(self.runtime.stream, run), self.runtime)

    def chain(self, bodies):
        return self._plan(self._add(Graph("bench"), [], "n", bodies)[0])

    def branches(self, chains):
        graph, source = self._add(Graph("bench"), [], "source", [nothing])
        tails = []
        for i, bodies in enumerate(chains):
            graph, tail = self._add(graph, source, f"b{i}_", bodies)
            tails += tail
        return self._plan(self._add(graph, tails, "join", [nothing])[0])

    def loop(self, n, body):
        graph, _ = self._add(Graph("bench"), [], "n", [body])
        loop = Loop(
            graph=graph,
            bind=lambda i: i,
            update=lambda i, out: i + 1,
            done=lambda i, out: i >= n,
            max_iterations=n,
        )
        return Plan(partial(self.runtime.loop, loop, 0))


class BareTasks(Adapter):
    """No runtime at all: an anyio task group for each run, and a task for each body."""

    def chain(self, bodies):
        async def node(group, i):
            await bodies[i]()
            if i + 1 < len(bodies):
                group.start_soon(node, group, i + 1)

        async def run():
            async with anyio.create_task_group() as group:
                group.start_soon(node, group, 0)

        return Plan(run)

    def branches(self, chains):
        async def run():
            await nothing()
            async with anyio.create_task_group() as group:
                for (body,) in chains:
                    group.start_soon(body)
            await nothing()

        return Plan(run)

    def loop(self, n, body):
        async def run():
            for _ in range(n):
                async with anyio.create_task_group() as group:
                    group.start_soon(body)

        return Plan(run)
