"""Parallel steps of which one fails. The others finish, and the record keeps their outputs."""

import anyio

from ditto_trio import Graph, NodeType, RunRecord, Runtime, WorkerContext, define_worker

QUOTE = NodeType("SHOP.QUOTE", str, int)


async def quote(shop: str, ctx: WorkerContext) -> int:
    if shop == "south":
        await anyio.sleep(0.01)
        raise ConnectionError("south is down")
    await anyio.sleep(0.03)
    return {"north": 12, "east": 9}[shop]


quotes = Graph[None]("quotes")
for name in ("north", "south", "east"):
    quotes = quotes.node(name, QUOTE, [], lambda _, __, shop=name: shop)


async def main() -> None:
    record = RunRecord()
    async with Runtime(workers=[define_worker("SHOP", nodes={QUOTE: quote})]) as runtime:
        try:
            await runtime.run(quotes, None, record=record)
        except ConnectionError as error:
            print(f"One quote is missing: {error}")
    print({id: step.output for id, step in record.steps.items() if step.status == "succeeded"})


if __name__ == "__main__":
    anyio.run(main, backend="trio")
