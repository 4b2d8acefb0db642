"""One branch for each item that a step found, and in each the first three quotes of five."""

from collections import Counter
from functools import partial

import anyio

from ditto_trio import NodeType, Plan, RunRecord, Runtime, WorkerContext, define_worker

PARTS = NodeType("SHOP.PARTS", str, list[str])
QUOTE = NodeType("SHOP.QUOTE", tuple[str, str], int)
PRICES = {"north": 12, "south": 9, "east": 11}


async def parts(product: str, ctx: WorkerContext) -> list[str]:
    return ["frame", "wheel", "bell"]


async def quote(input: tuple[str, str], ctx: WorkerContext) -> int:
    supplier, part = input
    if supplier == "far":
        await anyio.sleep(3600)
    if supplier == "west":
        raise ConnectionError("west is down")
    await anyio.sleep(0.01)
    return PRICES[supplier] * len(part)


async def best_price(plan: Plan, part: str) -> int:
    async def ask(supplier: str, plan: Plan) -> int:
        return await plan.invoke(QUOTE, (supplier, part))

    # A failure only drops out. With the third quote the rest are cancelled, and waited for.
    return min(await plan.first(3, *(partial(ask, supplier) for supplier in ["west", "far", *PRICES])))


async def cost(plan: Plan, product: str) -> dict[str, int]:
    needed = await plan.invoke(PARTS, product)
    return dict(zip(needed, await plan.map(best_price, needed, concurrency=2), strict=True))


async def main() -> None:
    record = RunRecord()
    async with Runtime(workers=[define_worker("SHOP", nodes={PARTS: parts, QUOTE: quote})]) as runtime:
        print(await runtime.plan(cost, "bicycle", record=record))
    quotes = [step for graph in record.graphs for step in graph.steps.values() if step.node == QUOTE.name]
    print(sorted(Counter(step.status for step in quotes).items()))


if __name__ == "__main__":
    anyio.run(main, backend="trio")
