"""Jobs on PostgreSQL: runs a second beside DBOS, the delay after an answer, and the cost of sleeping runs.

    DBOS_PYTHON=/path/to/python python -m tests.benchmarks.jobs [throughput] [answers] [sleepers]

DBOS_PYTHON names an interpreter that has `dbos`; by default it is this one. Both sides use one server, with
fsync on, and take turns. The runs have three steps and are queued beforehand. A rate is taken from the first
tenth of them to the last, so that no start-up counts, and each side is shown at the best of its settings.
RUNS, ROUNDS, WORKERS and CONCURRENCY in the environment change the sizes. It needs Linux's /proc.
"""

import os
import statistics
import subprocess
import sys
import time
import uuid
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import anyio
import psycopg

from ditto_trio import NodeType, Runtime, define_worker
from ditto_trio.adapters.postgres import PostgresCheckpointStore
from ditto_trio.jobs import JobQueue

RUNS = int(os.environ.get("RUNS", 1000))
ROUNDS = int(os.environ.get("ROUNDS", 3))
DBOS = [os.environ.get("DBOS_PYTHON", sys.executable), "-P", Path(__file__).with_name("jobs_dbos.py")]
SETTINGS = {"ditto-trio": ["trio", "asyncio"], "DBOS": ["threads", "async"]}
CONCURRENCY = os.environ.get("CONCURRENCY", "10 50").split()
FINISHED = {
    "ditto-trio": "SELECT count(*) FROM ditto_jobs WHERE status = 'finished'",
    "DBOS": "SELECT count(*) FROM dbos.workflow_status WHERE status = 'SUCCESS'",
}

ADD, ASK, NOW = NodeType("BENCH.ADD", int, int), NodeType("BENCH.ASK"), NodeType("BENCH.NOW")


async def add(count, ctx):
    return count + 1


async def ask(question, ctx):
    return await ctx.ask(question)


async def now(input, ctx):
    return time.time()


async def three(plan, count: int):
    return await plan.invoke(ADD, await plan.invoke(ADD, await plan.invoke(ADD, count)))


async def approval(plan):
    await plan.invoke(ASK, "May I?")
    return await plan.invoke(NOW, None)


async def clock(plan):
    return await plan.invoke(NOW, None)


async def sleeper(plan):
    await plan.invoke(ADD, 0)
    await plan.sleep(86400)


@asynccontextmanager
async def queue_at(dsn):
    async with PostgresCheckpointStore(dsn) as store, JobQueue(store) as jobs:
        yield jobs


async def work(dsn, concurrency):
    bench = define_worker("BENCH", nodes={ADD: add, ASK: ask, NOW: now})
    async with queue_at(dsn) as jobs, Runtime(workers=[bench]) as runtime:
        print("ready", flush=True)
        sys.stdin.readline()
        named = {job.__name__: job for job in (three, approval, clock, sleeper)}
        await jobs.work(runtime, named, concurrency=concurrency)


@asynccontextmanager
async def workers(side, dsn, style="trio", concurrency="10", count=1):
    program = DBOS if side == "DBOS" else [sys.executable, "-m", __spec__.name]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": None}
    processes = [
        await anyio.open_process([*program, "work", dsn, style, concurrency], **pipes) for _ in range(count)
    ]
    try:
        for process in processes:
            await process.stdout.receive()
        for process in processes:
            await process.stdin.send(b"go\n")
        yield processes
    finally:
        for process in processes:
            process.kill()
            await process.aclose()


def new_database():
    name = f"bench_{uuid.uuid4().hex}"
    server.execute(f"CREATE DATABASE {name}")
    return server.dsn.removesuffix("postgres") + name


def cpu_time(processes):
    """Give the seconds of CPU that these processes have used. Other load disturbs this less."""
    stats = [
        Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split() for process in processes
    ]
    return sum(int(stat[11]) + int(stat[12]) for stat in stats) / os.sysconf("SC_CLK_TCK")


async def rate(side, style, concurrency, count):
    dsn = new_database()
    if side == "DBOS":
        await anyio.run_process([*DBOS, "enqueue", dsn, style, str(RUNS)])
    else:
        async with queue_at(dsn) as jobs:
            for number in range(RUNS):
                await jobs.start("three", number)
    samples = []
    with psycopg.connect(dsn, autocommit=True) as connection:
        async with workers(side, dsn, style, concurrency, count) as processes:
            while not samples or samples[-1][0] < RUNS:
                await anyio.sleep(0.05)
                (done,) = connection.execute(FINISHED[side]).fetchone()
                samples += [(done, time.monotonic(), cpu_time(processes))] * (done >= RUNS / 10)
    runs, seconds, cpu = (last - first for first, last in zip(samples[0], samples[-1], strict=True))
    return runs / seconds, 1000 * cpu / runs


async def throughput():
    has_dbos = (await anyio.run_process([DBOS[0], "-c", "import dbos"], check=False)).returncode == 0
    sides = [*SETTINGS][: 1 + has_dbos]
    for count in map(int, os.environ.get("WORKERS", "1 2").split()):
        rates = {(side, SETTINGS[side][n], c): [] for c in CONCURRENCY for n in (0, 1) for side in sides}
        for _ in range(ROUNDS):
            for setting, found in rates.items():
                found.append(await rate(*setting, count))
        medians = {key: statistics.median(rate for rate, _ in found) for key, found in rates.items()}
        for (side, style, concurrency), median in sorted(medians.items()):
            cpu = statistics.median(cpu for _, cpu in rates[side, style, concurrency])
            what = f"{count} worker(s), {side}, {style}, {concurrency} at a time"
            print(f"{what}: {median:.0f} runs/s, {cpu:.1f} ms of worker CPU a run")
        best = [max(median for setting, median in medians.items() if setting[0] == side) for side in sides]
        print(
            f"{count} worker(s), best against best: {best[0] / best[1]:.2f}x" if has_dbos else "No DBOS.",
            flush=True,
        )


async def delay(jobs, run_id, wake):
    """Give the milliseconds from the call of `wake` to a step of the run, which returns the time."""
    began = time.time()
    await wake()
    await anyio.sleep(0.05)  # so that asking for the result does not compete with the run
    return 1000 * (await jobs.result(run_id) - began)


async def answers():
    async with queue_at(dsn := new_database()) as jobs, workers("ditto-trio", dsn):
        ids, delays = [await jobs.start("approval") for _ in range(100)], []
        while len(await jobs.list_runs(status="paused")) < len(ids):  # noqa: ASYNC110
            await anyio.sleep(0.05)
        for id in ids:
            (question,) = (await jobs.inspect(id)).questions
            delays.append(await delay(jobs, id, partial(jobs.answer, id, question.id, True)))
    median = statistics.median(delays)
    print(f"From an answer to the next step: median {median:.1f} ms, most {max(delays):.1f} ms")


async def sleepers():
    """Put 2,000 runs to sleep through the worker, and copy one's rows for the rest."""

    async def measure(count):
        ids = [uuid.uuid4().hex for _ in range(60)]
        delays = [await delay(jobs, id, partial(jobs.start, "clock", run_id=id)) for id in ids]
        memory = int((await anyio.run_process(["ps", "-o", "rss=", "-p", str(worker.pid)])).stdout) / 1024
        print(
            f"{count:,} asleep: {statistics.median(delays):.1f} ms from a start to its step, {memory:.0f} MiB"
        )

    async with queue_at(dsn := new_database()) as jobs, workers("ditto-trio", dsn) as (worker,):
        await measure(0)
        ids = [await jobs.start("sleeper") for _ in range(2000)]
        while len(await jobs.list_runs(status="sleeping", limit=2000)) < len(ids):  # noqa: ASYNC110
            await anyio.sleep(0.5)
        await measure(2000)
        for table, key in (("ditto_runs", "id"), ("ditto_jobs", "run_id"), ("ditto_run_entries", "run_id")):
            copy = f"""
                INSERT INTO {table}
                SELECT (jsonb_populate_record(row, jsonb_build_object('{key}', n::text))).*
                FROM {table} AS row, generate_series(1, 98000) AS n WHERE {key} = %s"""
            server.execute(copy, ids[:1], dsn=dsn)
        await measure(100_000)


if sys.argv[1:2] == ["work"]:
    anyio.run(work, sys.argv[2], int(sys.argv[4]), backend=sys.argv[3])
elif __name__ == "__main__":
    from tests.support.postgres import PostgresServer

    server = PostgresServer(fsync=True)
    for part in (throughput, answers, sleepers):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            anyio.run(part)
