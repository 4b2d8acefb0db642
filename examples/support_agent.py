"""A support agent with two tools, memory, an approval, a worker in another process and a deadline.

python examples/support_agent.py ticket-1               # pauses, and prints the next command
ditto-trio runs answer runs.db ticket-1 QUESTION true
python examples/support_agent.py ticket-1               # refunds, answers and remembers

A script stands in for the model. docs/agents.md shows how to use a real one.
"""

import sys

import anyio

from ditto_trio import Agent, NodeType, Plan, Runtime, SandboxPolicy, ToolCall, WorkerContext, define_worker
from ditto_trio.agents import tool
from ditto_trio.checkpoints import Checkpoint, RunPausedError, SqliteCheckpointStore
from ditto_trio.testing import ScriptedProvider
from ditto_trio.transports import open_worker_process
from ditto_trio.workers import infer, memory

STATUS = NodeType("ORDERS.STATUS", int, str, idempotent=True)


async def status(number: int, ctx: WorkerContext) -> str:
    return f"Order {number} was lost in the post. It cost 40."


workers = {"orders": define_worker("ORDERS", nodes={STATUS: status})}  # these run in the child process


@tool(idempotent=True)
async def look_up(number: int, ctx: WorkerContext) -> str:
    """Say what became of an order."""
    return await ctx.invoke(STATUS, number)


@tool(requires_approval=True)
async def refund(amount: int) -> str:
    """Pay an amount back."""
    print(f"paid {amount}")
    return f"Refunded {amount}."


def pretend_to_think(request: infer.SampleInput) -> ToolCall | str:
    if "Refunded" in request.messages[0].content:
        return "That order has been refunded already."
    results = [message.content for message in request.messages if message.role == "tool"]
    if not results:
        return ToolCall(id="a", name="look_up", arguments={"number": 7})
    return " ".join(results) if results[1:] else ToolCall(id="b", name="refund", arguments={"amount": 40})


agent = Agent(
    ScriptedProvider(pretend_to_think, repeat=True),
    instructions=lambda told: f"You help customers. You told this one before: {told}",
    tools=[look_up, refund],
    deps_type=list[str],
    timeout=20,
)


async def support(plan: Plan, customer: str, question: str) -> str:
    found = await plan.invoke(memory.QUERY, memory.QueryInput(filter={"metadata.customer": customer}))
    result = await agent.run(question, deps=[item.content for item in found.unwrap().items], on=plan)
    note = memory.MemoryDraft(content=result.output, metadata={"customer": customer})
    (await plan.invoke(memory.WRITE, memory.WriteInput(memories=[note]))).unwrap()
    return result.output


async def main(ticket: str = "ticket-1") -> None:
    sandbox = SandboxPolicy(tools=["look_up", "refund"])
    async with (
        memory.SqliteMemoryStore("memories.db") as memories,
        SqliteCheckpointStore("runs.db") as runs,
        Runtime(sandbox=sandbox, workers=[memory.create_memory_worker(store=memories)]) as runtime,
        open_worker_process(runtime, "support_agent:workers"),
    ):
        try:
            print(await runtime.plan(support, "zoe", "Where is 7?", checkpoint=Checkpoint(runs, ticket)))
        except RunPausedError as pause:
            for question in pause.questions:
                command = f"ditto-trio runs answer runs.db {ticket} {question.id} true"
                print(f"{question.content['call']} needs approval: {command}")


if __name__ == "__main__":
    anyio.run(main, *sys.argv[1:2], backend="trio")
