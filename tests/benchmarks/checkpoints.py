"""What a checkpointed step costs in SQLite, how that grows, and LangGraph's SQLite checkpointer beside it.

Both sides write to a WAL file with `synchronous=FULL`, and neither starts a step before the last one's output
is on the disk: LangGraph runs with `durability="sync"`. CPU time includes the database's threads.
"""

import asyncio
import importlib.util
import itertools
import sqlite3
import statistics
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TypedDict

import anyio

from ditto_trio import Graph, Loop, NodeType, Runtime, define_worker
from ditto_trio.checkpoints import Checkpoint, SqliteCheckpointStore

ROUNDS = 5
WORKLOADS = {"chain": 100, "loop": 300, "fan-out": 100}
ADD = NodeType("BENCH.ADD", int, int)
ONE_STEP = Graph("round").node("add", ADD, [], lambda count, _: count)


async def add(count, ctx):
    return count + 1


async def adding(plan, size, tasks):
    async def add_up(plan, start):
        for count in range(start, size, tasks):
            await plan.run(ONE_STEP, count)

    await (add_up(plan, 0) if tasks == 1 else plan.map(add_up, range(tasks)))


def our_call(runtime, workload, size):
    if workload == "loop":
        loop = Loop(
            graph=ONE_STEP,
            bind=lambda count: count,
            update=lambda _, results: results["add"],
            done=lambda count, _: count == size,
            max_iterations=size,
        )
        return partial(runtime.loop, loop, 0)
    if workload == "map":
        return partial(
            runtime.plan, lambda plan: plan.map(lambda plan, n: plan.run(ONE_STEP, n), range(size), 100)
        )
    if workload.endswith("plan"):
        return partial(
            runtime.plan, adding, size, 10 if workload == "concurrent plan" else 1, max_graphs=size
        )
    graph = Graph(workload)
    for n in range(size):
        needs = [f"s{n - 1}"] if n and workload == "chain" else []
        graph = graph.node(f"s{n}", ADD, needs, lambda start, out: start + sum(out.values()))
    return partial(runtime.run, graph, 0)


async def ours(workload, size, path):
    async with (
        SqliteCheckpointStore(path) as store,
        Runtime(workers=[define_worker("BENCH", nodes={ADD: add})]) as runtime,
    ):
        await our_call(runtime, workload, 3)(checkpoint=Checkpoint(store, "warm-up"))
        call = partial(our_call(runtime, workload, size), checkpoint=Checkpoint(store, "measured"))
        return await timed(call, size)


class State(TypedDict):
    count: int


def their_graph(workload, size):
    from langgraph.graph import END, START, StateGraph

    async def step(state):
        return {} if workload == "fan-out" else {"count": state["count"] + 1}

    graph = StateGraph(State)
    for n in range(1 if workload == "loop" else size):
        graph.add_node(f"s{n}", step)
        graph.add_edge(f"s{n - 1}" if n and workload == "chain" else START, f"s{n}")
    if workload == "loop":
        graph.add_conditional_edges("s0", lambda state: END if state["count"] == size else "s0")
    return graph


async def theirs(workload, size, path):
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

    async with AsyncSqliteSaver.from_conn_string(str(path)) as saver:

        def call(size, run_id):
            config = {"configurable": {"thread_id": run_id}, "recursion_limit": size + 10}
            graph = their_graph(workload, size).compile(checkpointer=saver)
            return partial(graph.ainvoke, {"count": 0}, config, durability="sync")

        await call(3, "warm-up")()
        assert await saver.conn.execute_fetchall("PRAGMA synchronous") == [(2,)]
        return await timed(call(size, "measured"), size)


async def timed(call, steps):
    """Give the µs of CPU and of wall time that each step took."""
    cpu, wall = time.process_time(), time.perf_counter()
    await call()
    return (time.process_time() - cpu) / steps * 1e6, (time.perf_counter() - wall) / steps * 1e6


def in_new_file(measure):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "runs.db"
        cpu, wall = measure(path)
        with closing(sqlite3.connect(path)) as database:
            assert database.execute("PRAGMA journal_mode").fetchone() == ("wal",)
        return cpu, wall, path.stat().st_size


def compare():
    runners = {
        "ditto_trio, asyncio": partial(anyio.run, ours, backend="asyncio"),
        "ditto_trio, trio": partial(anyio.run, ours, backend="trio"),
    }
    if importlib.util.find_spec("langgraph"):
        runners["LangGraph"] = lambda *args: asyncio.run(theirs(*args))
    else:
        print("For the comparison, install langgraph and langgraph-checkpoint-sqlite.")
    print(f"{'µs per step':<36}{'CPU':>8}{'wall':>8}{'LangGraph CPU / this':>22}")
    for workload, size in WORKLOADS.items():
        samples = {name: [] for name in runners}
        for _ in range(ROUNDS):
            for name, runner in runners.items():
                samples[name].append(in_new_file(partial(runner, workload, size)))
        medians = {name: [*map(statistics.median, zip(*rows, strict=True))] for name, rows in samples.items()}
        for name, (cpu, wall, _) in medians.items():
            ratio = f"{medians['LangGraph'][0] / cpu:.1f}" if "LangGraph" in medians else ""
            print(f"{f'{workload} of {size}':<16}{name:<20}{cpu:8.0f}{wall:8.0f}{ratio:>22}")


def plans():
    print(f"\n{'per graph of one step':<36}{'µs CPU':>8}")
    for workload in ("plan", "concurrent plan"):
        for backend in ("asyncio", "trio"):
            measure = partial(anyio.run, ours, workload, 300, backend=backend)
            cpu = statistics.median(in_new_file(measure)[0] for _ in range(ROUNDS))
            print(f"{workload:<16}{backend:<20}{cpu:8.0f}")


def growth():
    print(f"\n{'per round or branch':<24}{'µs CPU':>8}{'bytes':>8}{'µs CPU to replay':>18}")
    for workload, size in itertools.product(("loop", "map"), (1_000, 10_000)):

        def twice(path, workload=workload, size=size):
            return [anyio.run(ours, workload, size, path)[0] for _ in ("run", "replay")]

        first, replay, stored = in_new_file(twice)
        print(f"{f'{workload} of {size:,}':<24}{first:8.0f}{stored / size:8.0f}{replay:18.0f}")


if __name__ == "__main__":
    compare()
    plans()
    growth()
