"""Ask several mirrors, take the first answer, and cancel the losers."""

from functools import partial

import anyio

from ditto_trio import NodeType, Plan, RunRecord, Runtime, WorkerContext, define_worker

FETCH = NodeType("MIRROR.FETCH", str, str)
LATENCY = {"far": 60.0, "near": 0.02, "slow": 30.0}


async def fetch(mirror: str, ctx: WorkerContext) -> str:
    await anyio.sleep(LATENCY[mirror])
    return f"the page from {mirror}"


async def fastest(plan: Plan, mirrors: list[str]) -> str:
    async def ask(mirror: str, plan: Plan) -> str:
        return await plan.invoke(FETCH, mirror)

    return await plan.race(*(partial(ask, mirror) for mirror in mirrors))


async def main() -> None:
    record = RunRecord()
    async with Runtime(workers=[define_worker("MIRROR", nodes={FETCH: fetch})]) as runtime:
        print(await runtime.plan(fastest, list(LATENCY), record=record))
    print(sorted(step.status for graph in record.graphs for step in graph.steps.values()))


if __name__ == "__main__":
    anyio.run(main, backend="trio")
