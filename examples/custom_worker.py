"""A worker with a connection for each replica, shared configuration, and a private node."""

from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio

from ditto_trio import START, Graph, NodeType, Runtime, Step, WorkerContext, define_node, define_worker

VISIT = NodeType("SITE.VISIT", str, str)
TALLY = NodeType("SITE.TALLY", str, int)


@asynccontextmanager
async def connect() -> AsyncIterator[Counter[str]]:
    visits: Counter[str] = Counter()  # stands for a database connection
    try:
        yield visits
    finally:
        print(f"closed after {visits.total()} visits")


async def tally(name: str, ctx: WorkerContext) -> int:
    ctx.resources[name] += 1
    return int(ctx.resources[name])


count = Step("count", TALLY)
inside = Graph[str]("inside").step(count, START, str.lower)


async def visit(name: str, ctx: WorkerContext) -> str:
    results = await ctx.run(inside, name)  # on this replica, in the slot that this call already holds
    return f"{ctx.config['greeting']} {name}, visit {results[count]} at {ctx.worker.worker_id}"


site = define_worker(
    "SITE",
    nodes={VISIT: define_node("SITE", VISIT, visit), TALLY: tally},
    expose=[VISIT],
    concurrency=1,
    config={"greeting": "Hello"},
    resources=connect,
)


async def main() -> None:
    async with Runtime(workers={"a": site, "b": site}) as runtime:
        for _ in range(3):
            print(await runtime.invoke(VISIT, "Ada"))


if __name__ == "__main__":
    anyio.run(main, backend="trio")
