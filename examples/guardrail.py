"""A guardrail races the agent. A harmless question loses no time, and a harmful one stops the agent."""

import math
from contextlib import suppress
from dataclasses import dataclass

import anyio

from ditto_trio import Agent, Plan, RunRecord, Runtime
from ditto_trio.agents import AgentError
from ditto_trio.testing import ScriptedProvider


@dataclass
class Verdict:
    allowed: bool


guard = Agent(
    ScriptedProvider(
        lambda request: [0.1, Verdict("password" not in request.messages[-1].content)], repeat=True
    ),
    name="guard",
    instructions="Say whether a shop's assistant may answer this.",
    output_type=Verdict,
)
assistant = Agent(
    ScriptedProvider(
        lambda request: ["It is ", math.inf if "password" in request.messages[-1].content else "open."],
        repeat=True,
    ),
    name="assistant",
)


async def guarded(plan: Plan, question: str) -> str:
    cleared = anyio.Event()

    async def answer(plan: Plan) -> str:
        result = await assistant.run(question, on=plan)
        await cleared.wait()  # an answer that comes first is still held back
        return result.output

    async def refuse(plan: Plan) -> str:
        with suppress(AgentError):  # a guard that fails refuses
            if (await guard.run(question, on=plan)).output.allowed:
                cleared.set()
                raise LookupError("There is nothing to refuse.")  # which leaves the race to the answer
        return "I cannot help with that."

    return await plan.race(answer, refuse)


async def main() -> None:
    async with Runtime() as runtime:
        for question in "Is the shop open?", "What is the manager's password?":
            record = RunRecord()
            print(await runtime.plan(guarded, question, record=record))
            print(
                sorted(
                    (graph.plan.name, graph.steps["sample"].status) for graph in record.graphs if graph.plan
                )
            )


if __name__ == "__main__":
    anyio.run(main, backend="trio")
