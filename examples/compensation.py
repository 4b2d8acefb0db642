"""Retry a flaky step, and undo what may have happened when the order cannot be finished."""

import anyio

from ditto_trio import Graph, Plan, Retry, RunRecord, Runtime, WorkerContext, define_worker


async def charge(order: str, ctx: WorkerContext) -> None:
    first_try = not ctx.resources
    ctx.resources[ctx.idempotency_key] = order  # the same key on every attempt, so one charge
    if first_try:
        raise ConnectionError("the reply was lost")
    print(f"charged {order}, {len(ctx.resources)} charge on the books")


async def ship(order: str, ctx: WorkerContext) -> None:
    raise LookupError("out of stock")


async def refund(order: str, ctx: WorkerContext) -> None:
    ctx.resources.clear()
    print(f"refunded {order}")


nodes = {"SHOP.CHARGE": charge, "SHOP.SHIP": ship, "SHOP.REFUND": refund}
shop = define_worker("SHOP", nodes=nodes, resources=dict)

fulfil = (
    Graph[str]("fulfil")
    .node("charge", "SHOP.CHARGE", [], lambda order, _: order, retry=Retry(backoff=0.01, on=ConnectionError))
    .node("ship", "SHOP.SHIP", ["charge"], lambda order, _: order)
)
undo = Graph[str]("undo").node("refund", "SHOP.REFUND", [], lambda order, _: order)


async def place(plan: Plan, order: str) -> None:
    record = RunRecord()
    try:
        await plan.run(fulfil, order, record=record)
    finally:  # after an error, a stop or a cancellation alike
        if record.steps and record.steps["charge"].attempts and record.steps["ship"].status != "succeeded":
            await plan.cleanup(undo, order, timeout=5)


async def main() -> None:
    async with Runtime(workers=[shop]) as runtime:
        try:
            await runtime.plan(place, "order 17")
        except LookupError as error:
            print(f"not placed: {error}")


if __name__ == "__main__":
    anyio.run(main, backend="trio")
