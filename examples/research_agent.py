"""A lead agent sends researchers out side by side, under one budget, and outlives being killed.

python examples/research_agent.py --crash   # kills itself during the last search
python examples/research_agent.py           # does only what was left, and prints the whole tree

Scripts stand in for the models. docs/agents.md shows how to use real ones.
"""

import os
import signal
import sys
from dataclasses import dataclass

import anyio

from ditto_trio import Agent, RunRecord, ToolCall, ToolContext, Usage
from ditto_trio.agents import tool
from ditto_trio.checkpoints import Checkpoint, CheckpointError, SqliteCheckpointStore
from ditto_trio.testing import ScriptedProvider
from ditto_trio.workers.infer import SampleInput

LIBRARY = {"wind": "Wind is cheap.", "sun": "Sun is quick to build.", "tides": "Tides are steady."}


@dataclass
class Report:
    findings: list[str]


@tool(idempotent=True)  # so a search that a crash cuts short is simply made again
async def search(topic: str, ctx: ToolContext[bool]) -> str:
    """Look a topic up."""
    print(f"searching for {topic}", flush=True)
    if topic == "tides" and ctx.deps:
        await anyio.sleep(1)
        os.kill(os.getpid(), signal.SIGKILL)
    return LIBRARY[topic]


def pretend_to_research(request: SampleInput) -> ToolCall | str:
    last = request.messages[-1]
    return (
        last.content
        if last.role == "tool"
        else ToolCall(id="s", name="search", arguments={"topic": last.content})
    )


def pretend_to_lead(request: SampleInput) -> list[ToolCall] | Report:
    if findings := [message.content for message in request.messages if message.role == "tool"]:
        return Report(findings)
    return [ToolCall(id=topic, name="researcher", arguments={"task": topic}) for topic in LIBRARY]


researcher = Agent(
    ScriptedProvider(pretend_to_research, usage=Usage(total_tokens=100), repeat=True),
    name="researcher",
    description="Finds out about one topic.",
    tools=[search],
    deps_type=bool,
)
lead = Agent(
    ScriptedProvider(pretend_to_lead, usage=Usage(total_tokens=100), repeat=True),
    name="lead",
    instructions="Give each topic to a researcher, all at once, and report what they find.",
    tools=[researcher],
    deps_type=bool,
    output_type=Report,
    max_total_tokens=1000,  # for the researchers too, and over all attempts
)


async def main(crash: bool) -> None:
    record = RunRecord()
    async with SqliteCheckpointStore("research.db") as store:
        checkpoint = Checkpoint(store, "energy", lease=3)
        while True:
            try:
                result = await lead.run(
                    "Compare wind, sun and tides.", deps=crash, checkpoint=checkpoint, record=record
                )
                break
            except CheckpointError as error:
                if error.code != "RUN_IN_USE":
                    raise
                await anyio.sleep(0.2)  # until the lease of the killed process has run out
    print(result.output, f"{result.usage.total_tokens} tokens", record, sep="\n")


if __name__ == "__main__":
    anyio.run(main, "--crash" in sys.argv, backend="trio")
