"""A scheduled job, a job that an event starts, and an approval that may come the next day.

python examples/jobs.py       # starts a refund, runs it up to its question, and prints the next command
ditto-trio runs answer jobs.db refund-17 QUESTION true
python examples/jobs.py       # any time later: the refund goes on, without looking the order up again

A service would keep a worker running instead:

ditto-trio work jobs:JOBS --runtime jobs:runtime --store jobs.db
"""

import anyio

from ditto_trio import Event, NodeType, Plan, Runtime, WorkerContext, define_worker
from ditto_trio.checkpoints import SqliteCheckpointStore
from ditto_trio.jobs import JobQueue

LOOK_UP = NodeType("SHOP.LOOK_UP", int, int, idempotent=True)  # so a failure is simply tried again
PAY = NodeType("SHOP.PAY", int, None)  # so a failure, or a crash in the middle, waits for a person
REPORT = NodeType("SHOP.REPORT", str, None, idempotent=True)


async def look_up(order: int, ctx: WorkerContext) -> int:
    print(f"looked up order {order}")
    return 120


async def pay(amount: int, ctx: WorkerContext) -> None:
    print(f"paid {amount}")


async def report(to: str, ctx: WorkerContext) -> None:
    print(f"sent the report to {to}")


async def refund(plan: Plan, order: int) -> str:
    amount = await plan.invoke(LOOK_UP, order)
    if not await plan.ask(f"Refund {amount}?", type=bool):  # no process has to stay up for this
        return "refused"
    await plan.invoke(PAY, amount)
    return "refunded"


async def daily_report(plan: Plan, to: str) -> None:
    await plan.invoke(REPORT, to)


JOBS = {"refund": refund, "daily report": daily_report}


def runtime() -> Runtime:
    return Runtime(workers=[define_worker("SHOP", nodes={LOOK_UP: look_up, PAY: pay, REPORT: report})])


async def main() -> None:
    async def on_return(event: Event) -> None:
        # The run's id comes from the event, so an event that is delivered twice starts one refund.
        await jobs.start("refund", event.payload, run_id=f"refund-{event.payload}")

    async def until_the_refund_rests() -> None:
        while (await jobs.inspect("refund-17")).info.status in ("queued", "running"):  # noqa: ASYNC110
            await anyio.sleep(0.05)
        shop.request_close()

    async with SqliteCheckpointStore("jobs.db") as store:
        jobs = JobQueue(store)
        await jobs.schedule("daily report", "accounts", cron="0 9 * * mon-fri", timezone="Europe/Paris")
        async with runtime() as shop, anyio.create_task_group() as group:
            shop.subscribe("order.returned", on_return)
            await shop.emit(Event(type="order.returned", payload=17))
            await shop.drain_events()
            group.start_soon(until_the_refund_rests)
            await jobs.work(shop, JOBS)

        if questions := (await jobs.inspect("refund-17")).questions:
            command = f"ditto-trio runs answer jobs.db refund-17 {questions[0].id} true"
            print(f"{questions[0].content} To approve: {command}")
        else:
            print(await jobs.result("refund-17"))


if __name__ == "__main__":
    anyio.run(main, backend="trio")
