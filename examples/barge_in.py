"""The listener cuts in. Speech stops at once, and a booking that is under way is allowed to finish."""

import anyio

from ditto_trio import Graph, RunRecord, Runtime, WorkerContext, define_worker


async def speak(text: str, ctx: WorkerContext) -> None:
    for word in text.split():
        await ctx.report(word)
        await anyio.sleep(0.01)
    await anyio.sleep(60)  # the rest of a long answer


async def book(table: str, ctx: WorkerContext) -> str:
    await anyio.sleep(0.05)
    return f"booked {table}"


turn = (
    Graph[str]("turn")
    .node("book", "AGENT.BOOK", [], lambda table, _: table, cancel_grace=5)
    .node("speak", "AGENT.SPEAK", [], lambda table, _: f"I am booking {table} for you now")
)


async def main() -> None:
    record, heard = RunRecord(), []
    agent = define_worker("AGENT", nodes={"AGENT.SPEAK": speak, "AGENT.BOOK": book})
    async with Runtime(workers=[agent]) as runtime:
        async with runtime.stream(lambda: runtime.run(turn, "table 4", record=record)) as events:
            async for event in events:
                if event.kind == "report":
                    heard.append(event.payload)
                if len(heard) == 3:
                    break  # leaving the stream cancels the turn, and waits for it
        print(f"{' '.join(heard)}...")
        print({id: (step.status, step.output) for id, step in record.steps.items()})


if __name__ == "__main__":
    anyio.run(main, backend="trio")
