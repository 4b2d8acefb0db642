"""An agent that lacks a fact asks for it with a tool. The run waits in the store until the user replies."""

import anyio

from ditto_trio import Agent, ToolCall, ToolContext
from ditto_trio.checkpoints import Checkpoint, RunPausedError, SqliteCheckpointStore
from ditto_trio.testing import ScriptedProvider


async def ask_user(question: str, ctx: ToolContext[None]) -> str:
    """Ask the user for something that their request leaves open."""
    return str(await ctx.ask(question, type=str))


script = ScriptedProvider(  # stands in for a model
    ToolCall(id="a", name="ask_user", arguments={"question": "For how many people?"}),
    lambda request: f"A table for {request.messages[-1].content}, then.",
)
host = Agent(script, instructions="Take bookings. Ask for what is missing; never guess.", tools=[ask_user])


async def main() -> None:
    async with SqliteCheckpointStore(":memory:") as store:  # in a file, the question outlives the process
        checkpoint = Checkpoint(store, "booking-1")
        while True:
            try:
                result = await host.run("Book a table for tonight.", checkpoint=checkpoint)
                break
            except RunPausedError as pause:
                for question in pause.questions:
                    print(question.content)
                    await checkpoint.answer(question.id, "four")
    print(result.output)


if __name__ == "__main__":
    anyio.run(main, backend="trio")
