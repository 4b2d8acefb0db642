"""Two branches of which one is skipped, and a step that joins them."""

import anyio

from ditto_trio import START, Graph, NodeType, Runtime, Step, WorkerContext, define_worker, optional

RISK = NodeType("REFUND.RISK", int, str)
SAY = NodeType("REFUND.SAY", str, str)


async def assess(amount: int, ctx: WorkerContext) -> str:
    return "high" if amount > 100 else "low"


async def say(text: str, ctx: WorkerContext) -> str:
    return text


refunds = define_worker("REFUND", nodes={RISK: assess, SAY: say})

risk, pay, review, reply = Step("risk", RISK), Step("pay", SAY), Step("review", SAY), Step("reply", SAY)
refund = (
    Graph[int]("refund")
    .step(risk, START, lambda amount: amount)
    .step(pay, risk, lambda amount, _: f"paid {amount}", when=lambda _, level: level == "low")
    .step(review, risk, lambda amount, _: f"sent {amount} to review", when=lambda _, level: level == "high")
    .step(reply, optional(pay) & optional(review), lambda _, paid, sent: f"We have {paid or sent}.")
)


async def main() -> None:
    async with Runtime(workers=[refunds]) as runtime:
        for amount in (20, 900):
            print((await runtime.run(refund, amount))[reply])


if __name__ == "__main__":
    anyio.run(main, backend="trio")
