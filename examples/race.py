"""Ask several mirrors, take the first answer, and cancel the losers."""

import anyio

from ditto_trio import NodeType, Plan, RunRecord, Runtime, WorkerContext, define_worker

FETCH = NodeType("MIRROR.FETCH", str, str)
LATENCY = {"far": 60.0, "near": 0.02, "slow": 30.0}


async def fetch(mirror: str, ctx: WorkerContext) -> str:
    await anyio.sleep(LATENCY[mirror])
    return f"the page from {mirror}"


async def fastest(plan: Plan, mirrors: list[str]) -> str:
    answers = []

    async def ask(mirror: str) -> None:
        answers.append(await plan.invoke(FETCH, mirror))
        group.cancel_scope.cancel()

    async with anyio.create_task_group() as group:
        for mirror in mirrors:
            group.start_soon(ask, mirror)
    return answers[0]


async def main() -> None:
    record = RunRecord()
    async with Runtime(workers=[define_worker("MIRROR", nodes={FETCH: fetch})]) as runtime:
        print(await runtime.plan(fastest, list(LATENCY), record=record))
    print(sorted(step.status for graph in record.graphs for step in graph.steps.values()))


if __name__ == "__main__":
    anyio.run(main, backend="trio")
