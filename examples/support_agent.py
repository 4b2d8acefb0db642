"""A support agent with two tools, memory, an approval, a worker in another process and a deadline.

python examples/support_agent.py ticket-1               # pauses, and prints the next command
ditto-trio runs answer runs.db ticket-1 QUESTION true
python examples/support_agent.py ticket-1               # refunds, answers and remembers

A script stands in for the model. docs/agents.md shows how to use a real one.
"""

import sys

import anyio

from ditto_trio import NodeType, Plan, Runtime, SandboxPolicy, ToolCall, WorkerContext, define_worker
from ditto_trio.checkpoints import Checkpoint, RunPausedError, SqliteCheckpointStore
from ditto_trio.flows import run_react_flow
from ditto_trio.testing import ScriptedProvider
from ditto_trio.transports import open_worker_process
from ditto_trio.workers import infer, interaction, memory

STATUS = NodeType("ORDERS.STATUS", int, str, idempotent=True)


async def status(number: int, ctx: WorkerContext) -> str:
    return f"Order {number} was lost in the post. It cost 40."


workers = {"orders": define_worker("ORDERS", nodes={STATUS: status})}  # these run in the child process


@interaction.tool(idempotent=True)
async def look_up(number: int, ctx: WorkerContext) -> str:
    """Say what became of an order."""
    return await ctx.invoke(STATUS, number)


@interaction.tool(requires_approval=True)
async def refund(amount: int) -> str:
    """Pay an amount back."""
    print(f"paid {amount}")
    return f"Refunded {amount}."


TOOLS = [look_up, refund]


async def support(plan: Plan, customer: str, question: str) -> str:
    found = await plan.invoke(memory.QUERY, memory.QueryInput(filter={"metadata.customer": customer}))
    system = (
        f"You help customers. You told this one before: {[item.content for item in found.unwrap().items]}"
    )
    answer = (await run_react_flow(plan, question, system=system, tools=TOOLS)).unwrap().text
    note = memory.MemoryDraft(content=answer, metadata={"customer": customer})
    (await plan.invoke(memory.WRITE, memory.WriteInput(memories=[note]))).unwrap()
    return answer


def pretend_to_think(request: infer.SampleInput) -> ToolCall | str:
    system, _, *calls_and_results = request.messages
    if "Refunded" in str(system.content):
        return "That order has been refunded already."
    if not calls_and_results:
        return ToolCall(id="a", name="look_up", arguments={"number": 7})
    if len(calls_and_results) == 2:
        return ToolCall(id="b", name="refund", arguments={"amount": 40})
    return " ".join(str(result.content) for result in calls_and_results[1::2])


async def main(ticket: str = "ticket-1") -> None:
    async with (
        memory.SqliteMemoryStore("memories.db") as memories,
        SqliteCheckpointStore("runs.db") as runs,
        Runtime(
            providers={"script": ScriptedProvider(pretend_to_think, repeat=True)},
            sandbox=SandboxPolicy(tools=["look_up", "refund"]),
            workers=[
                infer.create_infer_worker(),
                memory.create_memory_worker(store=memories),
                interaction.create_interaction_worker(tools=TOOLS, approver=interaction.ask_for_approval),
            ],
        ) as runtime,
        open_worker_process(runtime, "support_agent:workers"),
    ):
        try:
            with anyio.fail_after(20):
                checkpoint = Checkpoint(runs, ticket)
                print(await runtime.plan(support, "zoe", "Where is order 7?", checkpoint=checkpoint))
        except RunPausedError as pause:
            for question in pause.questions:
                command = f"ditto-trio runs answer runs.db {ticket} {question.id} true"
                print(f"{question.content['call']} needs approval: {command}")


if __name__ == "__main__":
    anyio.run(main, *sys.argv[1:2], backend="trio")
