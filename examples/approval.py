"""Pause for a person's approval, exit, and finish in another process.

python examples/approval.py                            # pauses, and prints the next command
ditto-trio runs answer runs.db order-17 QUESTION true
python examples/approval.py                            # pays, without looking the order up again
"""

import anyio

from ditto_trio import Graph, Runtime, WorkerContext, define_worker
from ditto_trio.checkpoints import Checkpoint, RunPausedError, SqliteCheckpointStore


async def look_up(order: str, ctx: WorkerContext) -> int:
    print(f"looked up {order}")
    return 120


async def approve(amount: int, ctx: WorkerContext) -> bool:
    # What comes before the question runs again on resume, so the effect has a step of its own.
    return await ctx.ask(f"Refund {amount}?") is True


async def pay(amount: int, ctx: WorkerContext) -> None:
    print(f"paid {amount}")


shop = define_worker("SHOP", nodes={"SHOP.LOOK_UP": look_up, "SHOP.APPROVE": approve, "SHOP.PAY": pay})

refund = (
    Graph[str]("refund")
    .node("amount", "SHOP.LOOK_UP", [], lambda order, _: order)
    .node("ok", "SHOP.APPROVE", ["amount"], lambda _, out: out["amount"])
    .node("pay", "SHOP.PAY", ["amount", "ok"], lambda _, out: out["amount"], when=lambda _, out: out["ok"])
)


async def main() -> None:
    async with SqliteCheckpointStore("runs.db") as store, Runtime(workers=[shop]) as runtime:
        try:
            results = await runtime.run(refund, "order 17", checkpoint=Checkpoint(store, "order-17"))
        except RunPausedError as pause:
            for question in pause.questions:
                command = f"ditto-trio runs answer runs.db order-17 {question.id} true"
                print(f"{question.content} To approve: {command}")
        else:
            print("refunded" if "pay" in results else "refused")


if __name__ == "__main__":
    anyio.run(main, backend="trio")
